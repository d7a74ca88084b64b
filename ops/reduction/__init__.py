"""cuDNN's reductions and softmax, spelled as formulas. The engines in `fusion` run them."""
