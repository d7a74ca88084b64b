"""NCHW_VECT_C: channels in vectors of a few lanes, with the lanes innermost."""

import torch

from . import fields
from .errors import BadParamError


def to_vect_c(tensor: torch.Tensor, lanes: int) -> torch.Tensor:
    """`[N, C, ...]` as a new contiguous `[N, C/lanes, ..., lanes]`, with C padded by zeros to a whole vector."""
    fields.instance(tensor, torch.Tensor, "to_vect_c: the tensor")
    lanes = fields.integer(lanes, "to_vect_c: lanes", least=1)
    if tensor.ndim < 2:
        raise BadParamError(f"to_vect_c: the shape is {list(tensor.shape)}, expected [N, C, ...]")
    batch, channels, *spatial = tensor.shape
    vectors = -(-channels // lanes)
    padded = tensor.new_zeros(batch, vectors * lanes, *spatial)
    padded[:, :channels] = tensor
    return padded.unflatten(1, (vectors, lanes)).movedim(2, -1).clone(memory_format=torch.contiguous_format)


def from_vect_c(tensor: torch.Tensor, channels: int | None = None) -> torch.Tensor:
    """`[N, C/lanes, ..., lanes]` as a new contiguous `[N, C, ...]`. `channels` drops the padding."""
    fields.instance(tensor, torch.Tensor, "from_vect_c: the tensor")
    if tensor.ndim < 3:
        raise BadParamError(f"from_vect_c: the shape is {list(tensor.shape)}, expected [N, C/lanes, ..., lanes]")
    plain = tensor.movedim(-1, 2).flatten(1, 2)
    if channels is not None:
        plain = plain[:, : fields.integer(channels, "from_vect_c: channels", least=0, most=plain.shape[1])]
    return plain.clone(memory_format=torch.contiguous_format)
