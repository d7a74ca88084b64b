"""cuDNN's builders of descriptors and operations."""
