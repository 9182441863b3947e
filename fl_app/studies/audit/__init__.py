"""Attacks on a simulated run, with and without each protection."""
