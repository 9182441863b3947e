"""The settings of a run: composed by Hydra, then validated and frozen."""
