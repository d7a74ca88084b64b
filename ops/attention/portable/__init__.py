"""Attention's kernels for every GPU and for the interpreter."""
