"""tridnn beside cuDNN on one GPU. Run `python -m benchmarks` from the repository's root."""
