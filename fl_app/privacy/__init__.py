"""Masking, clipping, noise and accounting."""
