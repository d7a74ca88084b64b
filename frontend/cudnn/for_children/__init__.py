"""A folder for the path of child processes."""
