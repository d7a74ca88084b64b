"""Fused pointwise operations and reductions: as an anchor's epilogue, or as a group of their own."""
