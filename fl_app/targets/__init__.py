"""What a model predicts, with the loss and the metrics that go with it."""
