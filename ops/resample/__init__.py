"""Pooling and interpolation, forward and backward."""
