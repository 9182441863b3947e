"""Event logs: what follows an event, how its case ends, and when."""
