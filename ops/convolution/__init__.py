"""Convolution: its geometry, its meaning and its engines."""
