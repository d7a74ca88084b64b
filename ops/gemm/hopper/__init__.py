"""The sm_90 kernel for fprop, dgrad and matmul."""
