"""Tables, and payments: what a card and a counterparty did before each one."""
