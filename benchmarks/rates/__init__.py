"""The rates of the Hopper kernel's cost model: the timings that they come from, and their fit."""
