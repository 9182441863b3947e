"""Logistic regression from summed gradients, on n-grams, sentence embeddings or a table."""
