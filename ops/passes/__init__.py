"""From a valid graph to fusion groups."""
