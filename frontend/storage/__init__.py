"""Graphs, plans and tuned winners as versioned JSON. Loading builds values through the builders, and runs no code."""
