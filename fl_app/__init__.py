"""Federated learning for text, tables and event logs."""
