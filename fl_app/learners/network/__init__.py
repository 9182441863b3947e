"""PyTorch networks, trained at the clients and averaged by a strategy."""
