"""Choosing among a graph's configs: by notes, by errata, and by measurement."""
