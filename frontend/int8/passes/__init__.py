"""The edits that turn a float model's graph into one that computes on int8."""
