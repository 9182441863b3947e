"""From normalised rows to a model's input, by way of counts that add up."""
