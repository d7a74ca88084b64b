"""A toolkit for warp-specialised sm_90 kernels in Gluon. It knows no operation."""
