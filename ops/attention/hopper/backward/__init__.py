"""Attention's backward kernel for sm_90."""
