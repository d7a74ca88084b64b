"""Generated hooks, and the device functions that they call."""
