"""What matmul and convolution share, seen as implicit GEMM."""
