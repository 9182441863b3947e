"""What a node with its own data adds: its policy, its ledger and its records."""
