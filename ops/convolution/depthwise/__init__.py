"""Convolutions in which each channel has a filter of its own."""
