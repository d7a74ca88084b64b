"""Load and launch cubins through the CUDA driver.

Triton's own launcher encodes every tensor map again at each launch, cannot pass one inside a tuple, and offers neither
strided boxes nor boxes that are not powers of two. It also needs a C compiler. The driver calls are few and stable.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from ...layouts import DataType
from ...layouts.errors import ExecutionError
from ..program.launch import INTERLEAVED_BYTES, Launch, Leaf, TensorMap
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
_SCALARS: dict[DataType, Any] = {
    DataType.FLOAT: c_float,
    DataType.DOUBLE: c_double,
    DataType.INT32: c_int32,
    DataType.INT64: c_int64,
}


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
        self._get_current = _library().cuCtxGetCurrent
        self._functions: dict[bytes, c_void_p] = {}

    def __enter__(self) -> None:
        if status := self._push(self._handle):
            raise _failure(status, "cuCtxPushCurrent")

    def __exit__(self, *_: object) -> None:
        self._pop(None)

    def test(self) -> Callable[[], bool]:
        """A function that tells whether it is current, in half the time that entering takes. Calls must not overlap."""
        current, own, get_current = c_void_p(), self._handle.value, self._get_current
        answer = byref(current)
        return lambda: not get_current(answer) and current.value == own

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


class _Number:
    """A by-value tensor's parameter."""

    def __init__(self, data_type: DataType) -> None:
        self.number = _SCALARS[data_type]()
        self.pointer = ctypes.addressof(self.number)


class _Pointer:
    """A pointer parameter."""

    def __init__(self) -> None:
        self.address = c_uint64()
        self.pointer = ctypes.addressof(self.address)
        self.update: Callable[[], int] | None = None
        """Takes in a new `address`, and gives the driver's status."""


class _EncodedMap(_Pointer):
    """A CUtensorMap. It is encoded once, and after that only its address is replaced."""

    def __init__(self, description: TensorMap) -> None:
        super().__init__()
        self._memory = ctypes.create_string_buffer(256)
        self.pointer = -(-ctypes.addressof(self._memory) // 128) * 128
        size, rank = description.tensor.data_type.size, len(description.shape)
        shape, strides, box, steps = _interleaved(description) if description.interleaved else _plain(description)
        reach = [(count - 1) * step + 1 for count, step in zip(box, steps, strict=True)]
        self._encode = functools.partial(
            _library().cuTensorMapEncodeTiled,
            c_void_p(self.pointer),
            _MAP_TF32 if description.rounds_to_tf32 else _MAP_TYPES[8 if description.interleaved else size],
            rank,
            self.address,
            (c_uint64 * rank)(*reversed(shape)),
            (c_uint64 * rank)(*(stride * size for stride in reversed(strides[:-1]))),
            (c_uint32 * rank)(*reversed(reach)),
            (c_uint32 * rank)(*reversed(steps)),
            _INTERLEAVE_16B if description.interleaved else 0,
            _SWIZZLES[description.swizzle_bytes],
            _L2_PROMOTION_128B,
            0,  # zeros outside the tensor
        )
        self.update = self._first_update

    def _first_update(self) -> int:
        if not (status := self._encode()):
            self.update = functools.partial(_library().cuTensorMapReplaceAddress, c_void_p(self.pointer), self.address)
            del self._encode
        return status


Place = tuple[int, int]
"""Where a tensor starts: the number of one of a call's addresses, and the bytes after that."""


class Parameters:
    """The values in the parameters of some kernels that a call may change: addresses, and by-value tensors.

    Kernels share one slot for each place, so that moving a buffer costs the same however many of them use it.
    """

    def __init__(self, address_count: int) -> None:
        self._shared: dict[Place, _Pointer] = {}
        self._targets: list[tuple[int, int, _Pointer]] = []
        self._scalars: dict[int, _Number] = {}
        self._unknown = (None,) * address_count
        self._addresses: Sequence[int | None] = self._unknown

    def pointer(self, place: Place, description: TensorMap | None = None) -> _Pointer:
        """A plain pointer to a place, or a tensor map that starts there."""
        if description is None and place in self._shared:
            return self._shared[place]
        target = _EncodedMap(description) if description else self._shared.setdefault(place, _Pointer())
        self._targets.append((*place, target))
        return target

    def scalar(self, number: int, data_type: DataType) -> _Number:
        return self._scalars.setdefault(number, _Number(data_type))

    def set_addresses(self, addresses: Sequence[int]) -> None:
        """It needs the device's context current."""
        before = self._addresses
        if addresses == before:
            return
        self._addresses = self._unknown  # a failure leaves nothing to rely on
        for number, shift, target in self._targets:
            if (address := addresses[number]) != before[number]:
                target.address.value = address + shift
                if target.update and (status := target.update()):
                    raise _failure(status, "encoding a tensor map")
        self._addresses = addresses

    def set_scalars(self, values: Sequence[float]) -> None:
        for number, slot in self._scalars.items():
            slot.number.value = values[number]


def immediate(value: float, data_type: DataType = DataType.INT64) -> bytes:
    """A parameter that never changes."""
    return bytes(_SCALARS[data_type](value)).ljust(8, b"\0")


class BoundKernel:
    """A loaded kernel with its parameters laid out. Calls must not overlap, and need the device's context current."""

    def __init__(self, launch: Launch, binary: Binary, function: c_void_p, parameter: Callable[[Leaf], Any]) -> None:
        """`parameter` gives a leaf's value, from `immediate` or from `Parameters` that outlive this kernel."""
        self._name = binary.name
        values = []
        for leaf in launch.leaves:
            values.append(parameter(leaf))
            if isinstance(leaf, TensorMap):  # Triton follows each map with its shape and strides
                values += map(immediate, (*leaf.shape, *leaf.strides))
        values += [immediate(0)] * (binary.parameter_count - len(values))
        # Those that never change lie in one buffer, eight bytes apart.
        self._fixed = ctypes.create_string_buffer(b"".join(value for value in values if isinstance(value, bytes)))
        fixed = itertools.count(ctypes.addressof(self._fixed), 8)
        pointers = (next(fixed) if isinstance(value, bytes) else value.pointer for value in values)
        self._parameters = (c_void_p * len(values))(*pointers)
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

    def launch(self, stream: int) -> None:
        self._config.stream = stream
        if status := self._launch():
            raise _failure(status, f"the launch of {self._name}")
