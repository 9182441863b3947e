"""Every use of Flower's internals, which may change with any release of it."""
