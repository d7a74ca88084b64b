"""cuDNN's operations. Each function has the signature of a method of `pygraph`, and is run by `validate`."""
