"""Elementwise operations: their 50 modes, their device functions and the kernel that runs them on their own."""
