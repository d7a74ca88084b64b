"""Attention's kernels for sm_90. All are persistent and warp-specialised."""
