"""Normalisation and its statistics, spelled as formulas. The engines for reductions run them."""
