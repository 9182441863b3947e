"""How a node answers the server."""
