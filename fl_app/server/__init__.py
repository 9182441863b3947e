"""A run as the server sees it: the handshake, the schema, the rounds and the checkpoints."""
