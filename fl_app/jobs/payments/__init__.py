"""Card payments: what a card and a counterparty did before each payment."""
