"""From a module or a stored program, and a call, to a functional graph of ATen operators."""
