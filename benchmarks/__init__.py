"""Measurements of speed, scale and memory. docs/performance.md gives the method."""
