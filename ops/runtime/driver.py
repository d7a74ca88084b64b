"""Load and launch cubins through the CUDA driver.

Triton's own launcher encodes every tensor map again at each launch, cannot pass one inside a tuple, and offers neither
strided boxes nor boxes that are not powers of two. It also needs a C compiler. The driver calls are few and stable.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Mapping
from ctypes import byref, c_double, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from ...layouts import DataType
from ...layouts.errors import ExecutionError
from ..ir.tensor import Tensor
from ..program.launch import INTERLEAVED_BYTES, Immediate, Launch, Scalar, Table, TensorMap
from .binaries import Binary

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
_NON_BLOCKING = 1  # CUstream_flags
_RELAXED_CAPTURE = 2  # CUstreamCaptureMode
_L2_PROMOTION_128B = 2
_INTERLEAVE_16B = 1
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # unsigned integers by size: a copy only moves bits
_MAP_TF32 = 11
_SCALARS = {DataType.FLOAT: c_float, DataType.DOUBLE: c_double, DataType.INT32: c_int32, DataType.INT64: c_int64}


class _LaunchAttribute(ctypes.Structure):
    """cuda.h's CUlaunchAttribute."""

    _fields_ = (("id", c_uint32), ("padding", c_uint32), ("value", c_uint32 * 16))


class _LaunchConfig(ctypes.Structure):
    """cuda.h's CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint32),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _failure(status: int, doing: str) -> ExecutionError:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return ExecutionError(f"CUDA error {status} in {doing}: {(text.value or b'unknown').decode()}")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise _failure(status, name)


class Context:
    """Makes a device's primary context current, whichever device and thread torch is on."""

    def __init__(self, index: int) -> None:
        device, self._handle = c_int32(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), device)
        self._push, self._pop = _library().cuCtxPushCurrent_v2, _library().cuCtxPopCurrent_v2
        self._functions: dict[bytes, c_void_p] = {}

    def __enter__(self) -> None:
        if status := self._push(self._handle):
            raise _failure(status, "cuCtxPushCurrent")

    def __exit__(self, *_: object) -> None:
        self._pop(None)

    def load(self, binary: Binary) -> c_void_p:
        """The CUfunction of a binary. Modules stay loaded, since a captured CUDA graph may still launch them."""
        if binary.cubin not in self._functions:
            module, function = c_void_p(), c_void_p()
            with self:
                _call("cuModuleLoadData", byref(module), binary.cubin)
                _call("cuModuleGetFunction", byref(function), module, binary.name.encode())
                _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
            self._functions[binary.cubin] = function
        return self._functions[binary.cubin]


context = functools.cache(Context)


def is_capturing(stream: int) -> bool:
    """Whether a stream's work is going into a CUDA graph."""
    status = c_int32()
    _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)


def captured(launch_all: Callable[[int], None]) -> c_void_p:
    """An executable graph of what a function launches on the stream that it is given. Nothing runs."""
    stream, graph, executable = c_void_p(), c_void_p(), c_void_p()
    with contextlib.ExitStack() as cleanup:
        _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        cleanup.callback(_library().cuStreamDestroy_v2, stream)
        _call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
        try:
            launch_all(stream.value or 0)
        finally:
            _call("cuStreamEndCapture", stream, byref(graph))
            cleanup.callback(_library().cuGraphDestroy, graph)
        _call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
    return executable


def launch_graph(executable: c_void_p, stream: int) -> None:
    _call("cuGraphLaunch", executable, c_void_p(stream))


def destroy_graph(executable: c_void_p) -> None:
    """A launch that is under way still finishes."""
    _call("cuGraphExecDestroy", executable)


def _plain(description: TensorMap) -> list[tuple[int, ...]]:
    """The shape, strides, box and steps to encode for a tensor map that is not interleaved."""
    return [description.shape, description.strides, description.box, description.steps]


def _interleaved(description: TensorMap) -> list[tuple[int, ...]]:
    """The shape, strides, box and steps to encode for an interleaved tensor map.

    In this mode, a box is one element deep along the second axis, so a spare one is put there.

    The last axis counts units whatever the element type, but the driver checks its length as if it counted elements.
    With the widest type, any even length passes.
    """
    vectors, *pixels, columns, _ = description.shape
    units = description.swizzle_bytes // INTERLEAVED_BYTES
    strides, box, steps = description.strides, description.box, description.steps
    return [
        (vectors, 1, *pixels, columns * units),
        (strides[0], *strides[:-2], 1),
        (box[0], 1, *box[1:-2], box[-2] * units),
        (1, *steps[:-2], 1),
    ]


class _EncodedMap:
    """A CUtensorMap, encoded again only when its tensor has moved."""

    def __init__(self, description: TensorMap) -> None:
        self._memory = ctypes.create_string_buffer(256)
        self.pointer = c_void_p(-(-ctypes.addressof(self._memory) // 128) * 128)
        self._address = c_void_p()
        size, rank = description.tensor.data_type.size, len(description.shape)
        shape, strides, box, steps = _interleaved(description) if description.interleaved else _plain(description)
        reach = [(count - 1) * step + 1 for count, step in zip(box, steps, strict=True)]
        self._encode = functools.partial(
            _library().cuTensorMapEncodeTiled,
            self.pointer,
            _MAP_TF32 if description.rounds_to_tf32 else _MAP_TYPES[8 if description.interleaved else size],
            rank,
            self._address,
            (c_uint64 * rank)(*reversed(shape)),
            (c_uint64 * rank)(*(stride * size for stride in reversed(strides[:-1]))),
            (c_uint32 * rank)(*reversed(reach)),
            (c_uint32 * rank)(*reversed(steps)),
            _INTERLEAVE_16B if description.interleaved else 0,
            _SWIZZLES[description.swizzle_bytes],
            _L2_PROMOTION_128B,
            0,  # zeros outside the tensor
        )

    def move_to(self, address: int) -> None:
        if address != self._address.value:
            self._address.value = address
            if status := self._encode():
                self._address.value = None
                raise _failure(status, "cuTensorMapEncodeTiled")


def _place(tensor: Tensor) -> tuple[int, int]:
    """The id of a tensor's buffer, and the bytes from that one's start to its own."""
    return tensor.storage.id, tensor.offset * tensor.data_type.size


class BoundKernel:
    """A loaded kernel with its parameters laid out. Calls must not overlap, and need the device's context current."""

    def __init__(self, launch: Launch, binary: Binary, function: c_void_p, tables: Mapping[Table, int]) -> None:
        self._name, self._function = binary.name, function
        self._slots: list[tuple[int, int, Any]] = []
        self._maps: list[tuple[int, int, _EncodedMap]] = []
        self._values: list[Any] = []
        for leaf in launch.leaves:
            if isinstance(leaf, Table):
                self._values.append(c_uint64(tables[leaf]))
            elif isinstance(leaf, Immediate):
                self._values.append(c_int32(leaf.value))
            elif isinstance(leaf, TensorMap):  # Triton follows each map with its shape and strides
                encoded = _EncodedMap(leaf)
                self._maps.append((*_place(leaf.tensor), encoded))
                self._values += [encoded, *map(c_int32, leaf.shape), *map(c_int64, leaf.strides)]
            else:
                slot = _SCALARS[leaf.tensor.data_type.register_type]() if isinstance(leaf, Scalar) else c_uint64()
                self._slots.append((*_place(leaf.tensor), slot))
                self._values.append(slot)
        self._values += [c_uint64() for _ in range(binary.parameter_count - len(self._values))]
        self._parameters = (c_void_p * len(self._values))(
            *(value.pointer if isinstance(value, _EncodedMap) else ctypes.addressof(value) for value in self._values)
        )
        pdl = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
        self._config = _LaunchConfig(
            (launch.programs, 1, 1),
            (binary.threads, 1, 1),
            binary.shared_bytes,
            None,
            ctypes.pointer(pdl),
            1 if launch.constants.get("USE_PDL") else 0,
        )
        self._launch = functools.partial(
            _library().cuLaunchKernelEx, byref(self._config), function, self._parameters, None
        )

    def bind(self, values: Mapping[int, Any]) -> None:
        """Fill in the parameters. `values` holds an address per buffer's id, or the number for a by-value tensor."""
        for uid, shift, slot in self._slots:
            slot.value = values[uid] + shift if shift else values[uid]
        for uid, shift, encoded in self._maps:
            encoded.move_to(values[uid] + shift)

    def launch(self, stream: int) -> None:
        self._config.stream = stream
        if status := self._launch():
            raise _failure(status, f"the launch of {self._name}")
