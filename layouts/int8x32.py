"""The orders in which cuDNN's int8x32 kernels keep a filter and a bias. Neither is its own inverse."""

import math
from collections.abc import Sequence

import torch

from . import fields
from .algebra import Layout, packed_strides
from .errors import BadParamError

LANES = 32


def filter_layout(shape: Sequence[int], what: str = "the filter") -> Layout:
    """The reordered layout of a logical `[K, C, ...]` filter, whose C is a multiple of 32."""
    K, C, *window = shape
    _require_multiple(K, 8, what, "filters")
    tap_strides = [stride * LANES * K for stride in packed_strides(window)]
    return Layout.of(
        [(K // 8, 256), (4, 4), (2, 128)],
        [(C // LANES, math.prod(window) * LANES * K), (8, 16), (4, 1)],
        *([factor] for factor in zip(window, tap_strides, strict=True)),
    )


def bias_layout(K: int, what: str = "the bias") -> Layout:
    """The reordered layout of K bias values."""
    _require_multiple(K, LANES, what, "values")
    return Layout.of([(K // LANES, LANES), (4, 4), (2, 16), (4, 1)])


def reorder_filter_int8x32(w: torch.Tensor) -> torch.Tensor:
    """An int8 `[K, C/32, ..., 32]` filter in cuDNN's order, as a new tensor of the same shape."""
    plain, reordered = _filter_layouts(w)
    return _rearrange(w, plain, reordered)


def unreorder_filter_int8x32(w: torch.Tensor) -> torch.Tensor:
    """The inverse of `reorder_filter_int8x32`."""
    plain, reordered = _filter_layouts(w)
    return _rearrange(w, reordered, plain)


def reorder_bias_int8x32(b: torch.Tensor) -> torch.Tensor:
    """K float32 values in cuDNN's order, as a new tensor of the same shape."""
    plain, reordered = _bias_layouts(b)
    return _rearrange(b, plain, reordered)


def unreorder_bias_int8x32(b: torch.Tensor) -> torch.Tensor:
    """The inverse of `reorder_bias_int8x32`."""
    plain, reordered = _bias_layouts(b)
    return _rearrange(b, reordered, plain)


def _require_multiple(K: int, multiple: int, what: str, things: str) -> None:
    if K % multiple:
        padding = -K % multiple
        raise BadParamError(
            f"{what} has K = {K}, but the int8x32 order needs a multiple of {multiple}; "
            f"append {padding} {things} of zeros to make K = {K + padding}, and ignore the extra output channels"
        )


def _filter_layouts(w: torch.Tensor) -> tuple[Layout, Layout]:
    """A filter's plain layout and its reordered one. Raises unless it is int8 in vectors of 32."""
    fields.instance(w, torch.Tensor, "the filter")
    if w.dtype != torch.int8:
        raise BadParamError(f"the filter's dtype is {w.dtype}, expected torch.int8")
    if w.ndim < 3 or w.shape[-1] != LANES or not w.numel():
        raise BadParamError(
            f"the filter's shape is {list(w.shape)}, expected [K, C/32, ..., 32], as to_vect_c(w, 32) gives"
        )
    vectors = w.shape[:-1]
    plain = Layout.strided(vectors, packed_strides(vectors)).vectorize(1, LANES)
    return plain, filter_layout(plain.shape)


def _bias_layouts(b: torch.Tensor) -> tuple[Layout, Layout]:
    """A bias's plain layout and its reordered one. Raises unless it is float32."""
    fields.instance(b, torch.Tensor, "the bias")
    if b.dtype != torch.float32:
        raise BadParamError(f"the bias's dtype is {b.dtype}, expected torch.float32")
    if not b.numel():
        raise BadParamError(f"the bias's shape is {list(b.shape)}, expected at least 32 values")
    return Layout.strided([b.numel()], [1]), bias_layout(b.numel())


def _rearrange(tensor: torch.Tensor, source: Layout, destination: Layout) -> torch.Tensor:
    result = tensor.new_empty(tensor.shape)
    destination.write(result, source.read(tensor.detach().contiguous()))
    return result
