"""The device functions that generated hooks call, in portable and Gluon kernels alike.

Operands are float32, float64, int32 or int64. Attributes are scalars of the same type.
"""

import triton
import triton.language as tl

from .language import INTERPRETED, capability, cast, is_in_pairs, libdevice

INFINITY = tl.constexpr(float("inf"))

# ptxas turns the two roundings and the packing into one instruction, off the slow conversion unit.
_PACK_INT8 = tl.constexpr("""{
    .reg .s32 a, b, pair;
    cvt.rni.s32.f32 a, $1;
    cvt.rni.s32.f32 b, $2;
    cvt.pack.sat.s8.s32.b32 pair, b, a, 0;
    cvt.u16.u32 $0, pair;
}""")


# A dot product picks each byte and adds it to the bits of 1.5 * 2^23. That spares the integer and conversion units.
_WIDEN_FOUR_BYTES = tl.constexpr("""{
    dp4a.s32.s32 $0, $4, 0x00000001, 0x4B400000;
    dp4a.s32.s32 $1, $4, 0x00000100, 0x4B400000;
    dp4a.s32.s32 $2, $4, 0x00010000, 0x4B400000;
    dp4a.s32.s32 $3, $4, 0x01000000, 0x4B400000;
}""")
_WIDEN_TWO_BYTES = tl.constexpr("""{
    .reg .b32 pair;
    cvt.u32.u16 pair, $2;
    dp4a.s32.s32 $0, pair, 0x0001, 0x4B400000;
    dp4a.s32.s32 $1, pair, 0x0100, 0x4B400000;
}""")

# 1 / (1 + 2^(-x log2 e)). Triton's own exp and division spend seven more instructions on results below 2^-126.
_SIGMOID = tl.constexpr("""{
    .reg .f32 t;
    mul.f32 t, $1, 0fBFB8AA3B;
    ex2.approx.ftz.f32 t, t;
    add.f32 t, t, 0f3F800000;
    rcp.approx.ftz.f32 $0, t;
}""")

_ROUND_TRIP = "{{ .reg .b16 a, b; .reg .b32 pair; {} }}"
_THROUGH_FP8 = (
    "cvt.rn.satfinite.{0}.f32 a, $1, $1; cvt.rn.f16x2.{0} pair, a; mov.b32 {{a, b}}, pair; cvt.f32.f16 $0, a;"
)
_THROUGH_HALF = tl.constexpr(_ROUND_TRIP.format("cvt.rn.f16.f32 a, $1; cvt.f32.f16 $0, a;"))
_THROUGH_BFLOAT16 = tl.constexpr(_ROUND_TRIP.format("cvt.rn.bf16.f32 a, $1; mov.b16 b, 0; mov.b32 $0, {b, a};"))
_THROUGH_E4M3 = tl.constexpr(_ROUND_TRIP.format(_THROUGH_FP8.format("e4m3x2")))
_THROUGH_E5M2 = tl.constexpr(_ROUND_TRIP.format(_THROUGH_FP8.format("e5m2x2")))


@triton.jit
def constant(value: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A scalar of this type. Triton would round a bare float to float32 in comparisons and calls."""
    return tl.cast(1, dtype) * value


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """A float64 whose origin the compiler cannot see. It fails on a float64 product of values loaded in fewer bits."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.f64 $0, $1;", "=d,d", [x], tl.float64, is_pure=False, pack=1)
    return x


@triton.jit
def truth(x: tl.tensor) -> tl.tensor:
    """Whether x is not zero. NaN counts as true."""
    return ~(x == 0)


@triton.jit
def both(x: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, b = tl.broadcast(x, b)  # first, because the interpreter cannot broadcast the result of comparing scalars
    return truth(x) & truth(b)


@triton.jit
def either(x: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, b = tl.broadcast(x, b)
    return truth(x) | truth(b)


@triton.jit
def widened_bytes(x: tl.tensor) -> tl.tensor:
    """An int8 tile in float32. Its bytes are taken as they lie in the registers, or they would be packed anew."""
    if is_in_pairs(x):
        bits = tl.inline_asm_elementwise(_WIDEN_TWO_BYTES, "=r,=r,h", [x], tl.int32, is_pure=True, pack=2)
    else:
        bits = tl.inline_asm_elementwise(_WIDEN_FOUR_BYTES, "=&r,=&r,=&r,=&r,r", [x], tl.int32, is_pure=True, pack=4)
    return bits.to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The device's side of `layouts.dtypes.convert`."""
    WIDENS_BYTES: tl.constexpr = not INTERPRETED and x.dtype == tl.int8 and dtype == tl.float32 and x.numel >= 4
    if x.dtype.primitive_bitwidth < 32 and not WIDENS_BYTES:
        x = cast(x, tl.float32 if x.dtype.is_floating() else tl.int32)
    if WIDENS_BYTES:
        result = widened_bytes(x)
    elif dtype == tl.int1:
        result = truth(x)
    elif dtype.is_floating():
        result = cast(x.to(tl.float64 if dtype == tl.float64 else tl.float32), dtype)
    else:
        result = saturate(x, dtype)
    return result


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A float32 that has been through a narrower float type, in one piece that the compilers leave alone.

    Left to themselves, LLVM fuses 16-bit operations across the rounding, and ptxas can lose an FP8 value that is both
    stored and widened.
    """
    if INTERPRETED:
        result = cast(cast(x, dtype), tl.float32)
    elif dtype == tl.float16:
        result = tl.inline_asm_elementwise(_THROUGH_HALF, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    elif dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(_THROUGH_BFLOAT16, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    elif dtype == tl.float8e4nv:
        result = tl.inline_asm_elementwise(_THROUGH_E4M3, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    elif capability() >= 89:
        result = tl.inline_asm_elementwise(_THROUGH_E5M2, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = cast(cast(x, dtype), tl.float32)
    return result


@triton.jit
def saturate(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x as an integer type: rounded to nearest even, clamped to the type's range, and 0 for NaN."""
    BITS: tl.constexpr = dtype.primitive_bitwidth
    LOW: tl.constexpr = -(1 << BITS - 1) if dtype.is_int_signed() else 0
    HIGH: tl.constexpr = LOW + (1 << BITS) - 1
    if not INTERPRETED and x.dtype == tl.float32 and dtype == tl.int8 and x.numel > 1:
        result = tl.inline_asm_elementwise(_PACK_INT8, "=h,f,f", [x], tl.int8, is_pure=True, pack=2)
    elif x.dtype.is_floating():
        whole = tl.maximum(libdevice.rint(tl.where(x == x, x, 0)), constant(LOW * 1.0, x.dtype))
        too_large = whole >= constant(HIGH + 1.0, x.dtype)
        result = tl.where(too_large, HIGH, tl.where(too_large, 0, whole).to(dtype)).to(dtype)
    elif x.dtype.primitive_bitwidth > BITS:
        result = tl.minimum(tl.maximum(x, LOW), HIGH).to(dtype)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def divide(x: tl.tensor, b: tl.tensor) -> tl.tensor:
    """x / b, correctly rounded for floats. Integers truncate, and give 0 for a divisor of 0."""
    if x.dtype == tl.float32:
        result = tl.div_rn(x, b)
    elif x.dtype == tl.float64:
        result = x / b
    else:  # on magnitudes, since Triton miscompiles the division of a negative index range
        UNSIGNED: tl.constexpr = tl.uint32 if x.dtype == tl.int32 else tl.uint64  # holds the least integer's too
        quotient = (tl.abs(x).to(UNSIGNED) // tl.abs(tl.where(b == 0, 1, b)).to(UNSIGNED)).to(x.dtype)
        result = tl.where(b == 0, 0, tl.where((x < 0) == (b < 0), quotient, -quotient))
    return result


@triton.jit
def remainder(x: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, b = tl.broadcast(x, b)
    return libdevice.fmod(x, b) if x.dtype.is_floating() else x - divide(x, b) * b


@triton.jit
def power(x: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, b = tl.broadcast(x, b)
    return libdevice.pow(x, b)


@triton.jit
def smaller(x: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The minimum, dropping a NaN operand. The GPU's own does so, and the interpreter's does not."""
    x, b = tl.broadcast(x, b)
    return tl.where((b < x) | ~(x == x), b, x) if INTERPRETED else tl.minimum(x, b)


@triton.jit
def larger(x: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The maximum, dropping a NaN operand."""
    x, b = tl.broadcast(x, b)
    return tl.where((b > x) | ~(x == x), b, x) if INTERPRETED else tl.maximum(x, b)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def relu(x: tl.tensor, low: tl.tensor, high: tl.tensor, slope: tl.tensor, KEEP_NAN: tl.constexpr) -> tl.tensor:
    """x clipped to [low, high], with a slope below `low`. The upper clip and the slope may be None."""
    y = tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL) if KEEP_NAN else larger(x, low)
    if high is not None:
        y = tl.minimum(y, high, propagate_nan=tl.PropagateNan.ALL)
    if slope is not None:
        y = tl.where(x < low, low + (x - low) * slope, y)
    return y


@triton.jit
def relu_backward(
    x: tl.tensor, dy: tl.tensor, low: tl.tensor, high: tl.tensor, slope: tl.tensor, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    inside = dy if high is None else tl.where(x >= high, 0, dy)
    return tl.where(x <= low if KEEP_NAN else ~(x > low), 0 if slope is None else dy * slope, inside)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if not INTERPRETED and x.dtype == tl.float32:
        result = tl.inline_asm_elementwise(_SIGMOID, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = 1 / (1 + tl.exp(-x))
    return result


@triton.jit
def sigmoid_slope(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # s * (1 - s) would cancel to nothing for large x
    return small / ((1 + small) * (1 + small))


@triton.jit
def swish_slope(x: tl.tensor) -> tl.tensor:
    return sigmoid(x) + x * sigmoid_slope(x)


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, libdevice.expm1(x) * alpha)


@triton.jit
def elu_slope(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1, tl.exp(x) * alpha)


@triton.jit
def softplus(x: tl.tensor, beta: tl.tensor) -> tl.tensor:
    z = x * beta
    return (tl.maximum(z, 0.0) + libdevice.log1p(tl.exp(-tl.abs(z)))) * divide(constant(1, x.dtype), beta)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """The standard normal distribution function.

    In float32 it comes from a minimax fit to the logarithm of the tail, within 1e-7 and at half the cost of erf.
    """
    if x.dtype == tl.float32:
        t = tl.abs(x)
        high = -3.1747192e-4 + t * (-1.05497568e-4 + t * (2.13338522e-5 + t * -1.25222265e-6))
        low = -1.15110829 + t * (-0.459172876 + t * (-5.26254894e-2 + t * (7.27697302e-3 + t * high)))
        tail = tl.exp2(t * low - 1)
        result = tl.where(x < 0, tail, 1 - tail)
    else:
        result = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return result


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:  # one power of 2, with the density's constant factor in its exponent
        density = tl.exp2(x * x * -0.7213475204444817 - 1.3257480647361592)
    else:
        density = tl.exp(x * x * -0.5) * 0.3989422804014327
    return normal_cdf(x) + x * density


@triton.jit
def gelu_tanh_argument(x: tl.tensor) -> tl.tensor:
    """2u, for u = sqrt(2/pi) * (x + 0.044715 x^3). The gate (1 + tanh u) / 2 is sigmoid(2u)."""
    return x * (1 + x * x * 0.044715) * 1.5957691216057308


@triton.jit
def gelu_tanh_gate(x: tl.tensor) -> tl.tensor:
    return sigmoid(gelu_tanh_argument(x))


@triton.jit
def gelu_tanh_slope(x: tl.tensor) -> tl.tensor:
    z = gelu_tanh_argument(x)
    return sigmoid(z) + x * sigmoid_slope(z) * (1 + x * x * 0.134145) * 1.5957691216057308
