"""Primitives that mean the same compiled and interpreted.

Triton's interpreter has no libdevice, and gets bfloat16 and FP8 wrong in conversions and products. There, these names
stand for exact equivalents on its arrays.
"""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from ...layouts import DataType
from ...layouts.dtypes import convert
from ..program.device import INTERPRETING

INTERPRETED = tl.constexpr(INTERPRETING)

TRITON_TYPES = {
    DataType.FLOAT: tl.float32,
    DataType.DOUBLE: tl.float64,
    DataType.HALF: tl.float16,
    DataType.BFLOAT16: tl.bfloat16,
    DataType.FP8_E4M3: tl.float8e4nv,
    DataType.FP8_E5M2: tl.float8e5,
    DataType.INT8: tl.int8,
    DataType.UINT8: tl.uint8,
    DataType.INT32: tl.int32,
    DataType.INT64: tl.int64,
    DataType.BOOLEAN: tl.int1,
}
_DATA_TYPES = {triton_type: data_type for data_type, triton_type in TRITON_TYPES.items()}


def interpreted_value(values: torch.Tensor, shape: tuple[int, ...] = ()) -> tl.tensor:
    """A block, or with no shape a scalar, as the interpreter holds it."""
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    dtype = TRITON_TYPES[DataType.of(values.dtype)]
    array = values.contiguous().flatten().view(torch.uint8).numpy().view(_get_np_dtype(dtype)).reshape(shape or (1,))
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(shape)) if shape else dtype)


def _on_host(function: Callable[..., torch.Tensor], *blocks: tl.tensor) -> tl.tensor:
    """Apply a torch function to the interpreter's blocks."""

    def unwrap(block: tl.tensor) -> torch.Tensor:
        raw = np.array(block.handle.data).reshape(-1).view(np.uint8)
        return torch.from_numpy(raw).view(_DATA_TYPES[block.dtype].dtype)

    return interpreted_value(function(*map(unwrap, blocks)), tuple(int(extent) for extent in blocks[0].shape))


def _interpreted(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    return lambda *blocks: _on_host(function, *blocks)


def _interpreted_cast(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    return _on_host(lambda values: convert(values, _DATA_TYPES[dtype]), x)


@triton.jit
def _compiled_cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


cast = _interpreted_cast if INTERPRETING else _compiled_cast
"""Widen a value, or round a float32 to a narrower float."""

_EQUIVALENTS = {name: getattr(torch, name) for name in ("expm1", "fmod", "log1p", "pow", "tan", "tanh")}
_EQUIVALENTS["rint"] = torch.round
_interpreted_libdevice = types.SimpleNamespace(**{name: _interpreted(f) for name, f in _EQUIVALENTS.items()})
libdevice = _interpreted_libdevice if INTERPRETING else cuda.libdevice


@tl.core.builtin
def capability(_semantic: Any = None) -> tl.constexpr:
    """That of the GPU being compiled for, such as 90. Triton's own test asks about the one that is present."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")))


@tl.core.builtin
def is_in_pairs(x: tl.tensor, _semantic: Any = None) -> tl.constexpr:
    """Whether a tile has the layout of wgmma's accumulator, in which a thread holds neighbours two at a time."""
    return tl.constexpr(hasattr(getattr(x.type, "layout", None), "instr_shape"))


@triton.jit
def multiply_add(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr, IN_PARTS: tl.constexpr = False
) -> tl.tensor:
    """acc + a @ b, at the accumulator's full precision unless TF32 is asked for.

    IN_PARTS keeps that precision on the tensor cores, by splitting each float32 into three bfloat16.
    """
    EXACT: tl.constexpr = "bf16x6" if IN_PARTS and not INTERPRETED and a.dtype == tl.float32 else "ieee"
    if INTERPRETED and a.dtype.is_floating() and a.dtype.primitive_bitwidth < 32:
        a = cast(a, tl.float32)
        b = cast(b, tl.float32)
    return tl.dot(a, b, acc, input_precision="tf32" if TF32 else EXACT, out_dtype=acc.dtype)


@triton.jit
def size_of(S: tl.constexpr, args: tl.tuple, WIDE: tl.constexpr = False) -> tl.tensor:
    """The value of the `SizeFormula` S, in 32 bits or with WIDE in 64. The first of `args` is the batch size.

    The factors are constants, so the compiler still knows what the result is a multiple of.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    if S.per_sample == 0:
        size = tl.cast(S.plus, INDEX)
    else:
        size = (tl.cast(args[0], INDEX) * S.per_sample + S.rounding) // S.unit * S.times + S.plus
    return size


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Let the next kernel launch, and wait for the previous one's writes (PDL).

    Every kernel calls this before it touches a tensor, so that it can be launched while the previous one drains.
    """
    if USE_PDL:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()
