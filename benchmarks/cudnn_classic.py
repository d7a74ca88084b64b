"""An int8 case through cudnnConvolutionBiasActivationForward, which no Python package exposes."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_size_t, c_void_p

import torch

from .case import BUFFER_SETS, Run, Tensors
from .layers import Fused

_NCHW, _NHWC, _NCHW_VECT_C = 0, 1, 2
_FLOAT, _INT8, _INT32, _INT8X32 = 0, 3, 4, 8
_CROSS_CORRELATION = _TENSOR_OP_MATH = _RELU = _IMPLICIT_PRECOMP_GEMM = _ALREADY_REORDERED = 1


@functools.cache
def _library() -> ctypes.CDLL:
    torch.backends.cudnn.version()  # loads the copy that torch ships, so that the name below finds it
    return ctypes.CDLL("libcudnn.so.9")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cudnn{name}")(*arguments):
        raise RuntimeError(f"cudnn{name} returned status {status}")


def _descriptor(kind: str, setter: str, *arguments: object) -> c_void_p:
    _call(f"Create{kind}Descriptor", byref(made := c_void_p()))
    _call(f"Set{setter}Descriptor", made, *arguments)
    return made


def classic_run(case: Fused, sets: Sequence[Tensors], reordered: bool = False) -> Run:
    """The tensors are channels-last, or NCHW_VECT_C with 32 lanes."""
    layer, w, bias = case.layer, sets[0]["w"], sets[0]["bias"]
    layout, data_type = (_NCHW_VECT_C, _INT8X32) if w.ndim == 5 else (_NHWC, _INT8)
    _call("Create", byref(handle := c_void_p()))
    x_desc = _descriptor("Tensor", "Tensor4d", layout, data_type, *case.activations["x"].shape)
    y_desc = _descriptor("Tensor", "Tensor4d", layout, data_type, *case.outputs["y"].shape)
    bias_desc = _descriptor("Tensor", "Tensor4d", _NCHW if w.ndim == 5 else _NHWC, _FLOAT, *bias.shape)
    w_desc = _descriptor("Filter", "Filter4d", data_type, layout, *case.weights["w"].shape)
    relu = _descriptor("Activation", "Activation", _RELU, 0, c_double(0))
    geometry = (layer.R // 2, layer.R // 2, layer.stride, layer.stride, 1, 1)
    conv = _descriptor("Convolution", "Convolution2d", *geometry, _CROSS_CORRELATION, _INT32)
    _call("SetConvolutionMathType", conv, _TENSOR_OP_MATH)
    if reordered:
        _call("SetConvolutionReorderType", conv, _ALREADY_REORDERED)
    size = c_size_t()
    _call(
        "GetConvolutionForwardWorkspaceSize", handle, x_desc, w_desc, conv, y_desc, _IMPLICIT_PRECOMP_GEMM, byref(size)
    )
    workspace = torch.empty(size.value + 1, dtype=torch.uint8, device="cuda")

    def at(tensor: torch.Tensor) -> c_void_p:
        return c_void_p(tensor.data_ptr())

    def run(call: int) -> Tensors:
        x, y, z = (sets[call % BUFFER_SETS][name] for name in ("x", "y", "z" if layer.residual else "y"))
        _call("SetStream", handle, c_void_p(torch.cuda.current_stream().cuda_stream))
        _call(
            "ConvolutionBiasActivationForward",
            *(handle, byref(c_float(case.alpha)), x_desc, at(x), w_desc, at(w)),
            *(conv, _IMPLICIT_PRECOMP_GEMM, at(workspace), size),
            *(byref(c_float(layer.residual)), y_desc, at(z), bias_desc, at(bias), relu, y_desc, at(y)),
        )
        return {"y": y}

    return run
