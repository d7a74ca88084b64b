"""Scaled dot-product attention and its gradients, which never hold all the scores in memory."""
