"""The built-in networks, trained for many clients in each call."""
