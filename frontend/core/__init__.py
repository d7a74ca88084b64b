"""What the rest of the frontend stands on: handles, workspaces and other libraries' arrays."""
