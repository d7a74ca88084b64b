"""The operation graph, and cuDNN's ways from it to a plan."""
