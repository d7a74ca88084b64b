"""The sm_90 kernel for the filter gradient (wgrad)."""
