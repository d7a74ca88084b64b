"""Convolutions with too few channels for the tensor cores, restated as wider ones."""
