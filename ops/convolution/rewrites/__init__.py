"""Convolutions with too few channels for the tensor cores, rewritten as wider ones."""
