"""Winograd's minimal filtering: a tile of m outputs from r taps takes m + r - 1 products along each axis."""
