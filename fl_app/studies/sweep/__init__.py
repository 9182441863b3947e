"""Hydra multirun: its points, its runs and their ranking."""
