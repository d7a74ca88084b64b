"""The causal convolution of state-space models, on torch tensors and with autograd."""

import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS = {"identity": "none", "silu": "silu"}


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "identity") -> Tensor:
    """Convolve each channel of `[batch, channels, length]` with its row of `[channels, taps]`, looking only back."""
    from ...pytorch import conv  # it registers torch operators, which `import cudnn` alone should not

    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation is {activation!r}, expected {' or '.join(map(repr, _ACTIVATIONS))}")
    padded = F.pad(x, (weight.shape[-1] - 1, 0))
    return conv(padded, weight[:, None], bias, groups=len(weight), activation=_ACTIVATIONS[activation])
