"""Would federating help? The federated model against pooled data and each client alone."""
