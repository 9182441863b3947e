"""From a table's columns to a model's input, for each kind of data."""
