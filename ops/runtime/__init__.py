"""From a program to running kernels. Triton's undocumented interfaces and the CUDA driver are touched only here."""
