"""Random numbers that depend only on a seed, an offset and each element's position."""
