"""Reductions, and the kernels that run them together with the pointwise work around them."""
