"""Convolution as a product of spectra. The transforms themselves are `torch.fft`'s."""
