"""Attention's forward kernel for sm_90."""
