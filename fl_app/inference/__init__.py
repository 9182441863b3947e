"""The saved model, and scoring new rows with it. Imports no Hydra, Flower or trainer."""
