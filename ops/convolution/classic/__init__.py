"""The other forward algorithms of cuDNN's enum."""
