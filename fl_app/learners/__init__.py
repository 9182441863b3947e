"""The ways to train a model from sums."""
