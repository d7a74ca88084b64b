"""The implicit-GEMM kernels that run on every GPU and in the interpreter."""
