"""The rates of the cost models: the timings that they come from, and their fit."""
