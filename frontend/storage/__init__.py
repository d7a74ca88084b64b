"""Graphs, plans and the tuning cache as versioned JSON. Loading goes through the builders, and runs no code."""
