"""A stand-in for libcuda that records launches, and refuses what cuda.h or the kernel's own PTX forbids.

Its functions are real C function pointers without declared argument types, as those of a loaded library are. So a value
that ctypes would cut short, or a structure that is laid out wrongly, arrives here as it would at the driver.
"""

import contextlib
import ctypes
import itertools
import re
import types
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import NamedTuple
from unittest import mock

import torch

import tridnn.frontend as fe
from support.compiling import parameter_sizes
from tridnn.frontend.core import handle
from tridnn.ops.runtime import compiler, driver, executor, replay

STREAM = 0x7F12_3456_789A  # it does not fit 32 bits
_INVALID_VALUE = 1
_CONTEXT = 0x7F00_0000_0C00
_OWN_STREAM = 0x7F00_0000_5000
_GRAPH_HANDLES = itertools.count(0x7F00_0001_0000)
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType
_SWIZZLE_BYTES = (None, 32, 64, 128)
_DEFAULT_SHARED_BYTES = 48 * 1024


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled, with the innermost axis first."""

    data_type: int
    address: int
    dim: list[int]
    strides: list[int]
    box: list[int]
    steps: list[int]
    interleave: int
    swizzle: int


class Recorded(NamedTuple):
    name: str
    grid: list[int]
    threads: int
    stream: int
    overlaps: bool
    parameters: list
    """An integer with each one's bits, or its TensorMap."""


class _Config(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared")),
        ("stream", c_void_p),
        ("attributes", POINTER(c_uint32 * 18)),
        ("attribute_count", c_uint32),
    )


def check_tensor_map(given):
    size, is_interleaved = _ELEMENT_BYTES[given.data_type], given.interleave > 0
    alignment = 32 if given.interleave == 2 else 16
    assert (3 if is_interleaved else 1) <= len(given.dim) <= 5, "the rank"
    assert given.address, "the address"
    assert given.address % alignment == 0, "the address's alignment"
    assert all(0 < extent <= 2**32 for extent in given.dim), "globalDim"
    assert all(stride % alignment == 0 and stride < 2**40 for stride in given.strides), "globalStrides"
    assert all(0 < extent <= 256 for extent in given.box), "boxDim"
    assert all(0 < step <= 8 for step in given.steps), "elementStrides"
    assert given.box[0] * size % 16 == 0, "the box's inner bytes"
    assert is_interleaved or given.box[0] * size <= (_SWIZZLE_BYTES[given.swizzle] or 256 * size), "the swizzle"
    assert given.interleave < 2 or given.swizzle == 1, "the swizzle of 32-byte interleaving"


def last_byte(given):
    """The highest address that a copy can touch. The first axis of an interleaved map counts units of 16 bytes."""
    inner = given.dim[0] * (16 if given.interleave else _ELEMENT_BYTES[given.data_type])
    return given.address + inner - 1 + sum((n - 1) * s for n, s in zip(given.dim[1:], given.strides, strict=True))


def _c_function(*argument_types):
    def mark(method):
        method.argument_types = argument_types
        return method

    return mark


class FakeCuda:
    def __init__(self, gpu):
        self.gpu, self.launches, self.faults, self.maps = gpu, [], [], []
        self.binaries, self._modules, self._shared_limits, self._contexts, self._callbacks = [], [], {}, [], []
        self.graphs, self.replays, self.captures = {}, [], {}  # a capture is a list of launches, by its stream
        self.can_capture = True
        self.library = types.SimpleNamespace(
            **{name: self._exported(getattr(self, name)) for name in dir(self) if name.startswith("cu")}
        )

    def _exported(self, method):
        def call(*arguments):
            try:
                method(*arguments)
            except Exception as fault:  # it cannot pass through C
                self.faults.append(f"{method.__name__}: {fault!r}")
                return _INVALID_VALUE
            return 0

        self._callbacks.append(ctypes.CFUNCTYPE(c_int, *method.argument_types)(call))
        return ctypes.CDLL(None)._FuncPtr(ctypes.cast(self._callbacks[-1], c_void_p).value)

    @_c_function(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, status, text):
        self._message = self.faults[-1].encode()
        text[0] = self._message

    @_c_function(c_uint32)
    def cuInit(self, flags):
        assert flags == 0

    @_c_function(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, index):
        device[0] = index

    @_c_function(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = _CONTEXT

    @_c_function(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        assert context == _CONTEXT
        self._contexts.append(context)

    @_c_function(c_void_p)
    def cuCtxPopCurrent_v2(self, _):
        self._contexts.pop()

    @_c_function(POINTER(c_void_p))
    def cuCtxGetCurrent(self, context):
        context[0] = self._contexts[-1] if self._contexts else None

    @property
    def has_context(self):
        return bool(self._contexts)

    @_c_function(POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(self, module, image):
        assert self.has_context
        found = (b for b in self.binaries if ctypes.string_at(image, 64) == b.cubin[:64])  # the header has the size
        self._modules.append(next(b for b in found if ctypes.string_at(image, len(b.cubin)) == b.cubin))
        module[0] = _CONTEXT + len(self._modules)

    def _binary(self, loaded):
        return self._modules[loaded - _CONTEXT - 1]

    @_c_function(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        assert f".entry {name.decode()}(" in self._binary(module).ptx
        function[0] = module

    @_c_function(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8, "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        assert value <= self.gpu.shared_bytes
        self._shared_limits[function] = value

    @_c_function(c_void_p, c_int, c_uint32, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, encoded, data_type, rank, address, dim, strides, box, steps, *modes):
        interleave, swizzle, promotion, fill = modes
        assert self.has_context
        assert self.gpu.capability >= 90
        assert encoded % 64 == 0, "the map's own alignment"
        assert promotion in range(4)
        assert fill == 0, "the kernels count on zeros outside a tensor"
        given = TensorMap(
            data_type, address, dim[:rank], strides[: rank - 1], box[:rank], steps[:rank], interleave, swizzle
        )
        check_tensor_map(given)
        self.maps.append(given)
        ctypes.memmove(encoded, len(self.maps).to_bytes(128, "little"), 128)

    @_c_function(c_void_p, c_void_p)
    def cuTensorMapReplaceAddress(self, encoded, address):
        assert self.has_context
        moved = self.maps[int.from_bytes(ctypes.string_at(encoded, 128), "little") - 1]._replace(address=address)
        check_tensor_map(moved)
        self.maps.append(moved)
        ctypes.memmove(encoded, len(self.maps).to_bytes(128, "little"), 128)

    @_c_function(POINTER(_Config), c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config, binary = config[0], self._binary(function)
        assert self.has_context
        assert extra is None
        assert 0 < config.grid_x < 2**31
        (threads,) = re.findall(r"\.reqntid (\d+)", binary.ptx)
        assert (config.block_x, config.block_y, config.block_z) == (int(threads), 1, 1), "the block"
        assert binary.shared_bytes <= config.shared <= self._shared_limits.get(function, _DEFAULT_SHARED_BYTES)
        attributes = {each[0]: each[2] for each in config.attributes[: config.attribute_count]}
        overlaps = attributes.pop(6, 0) == 1  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        assert not attributes
        assert not overlaps or "griddepcontrol.wait" in binary.ptx, "it may start early, and never waits"
        values = []
        for index, size in enumerate(parameter_sizes(binary.ptx)):
            bits = int.from_bytes(ctypes.string_at(parameters[index], size), "little")
            assert size < 128 or 0 < bits <= len(self.maps), f"parameter {index} is no tensor map"
            values.append(self.maps[bits - 1] if size == 128 else bits)
        grid = [config.grid_x, config.grid_y, config.grid_z]
        recorded = Recorded(binary.name, grid, config.block_x, config.stream, overlaps, values)
        assert self.can_capture or config.stream not in self.captures, "a capture of a dependent launch"
        self.captures.get(config.stream, self.launches).append(recorded)

    @_c_function(c_void_p, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        status[0] = stream in self.captures

    @_c_function(POINTER(c_void_p), c_uint32)
    def cuStreamCreate(self, stream, flags):
        assert flags == 1, "CU_STREAM_NON_BLOCKING, or the default stream would join the capture"
        stream[0] = _OWN_STREAM

    @_c_function(c_void_p)
    def cuStreamDestroy_v2(self, stream):
        assert stream == _OWN_STREAM
        assert stream not in self.captures

    @_c_function(c_void_p, c_int)
    def cuStreamBeginCapture_v2(self, stream, mode):
        assert mode == 2, "CU_STREAM_CAPTURE_MODE_RELAXED"
        self.captures[stream] = []

    @_c_function(c_void_p, POINTER(c_void_p))
    def cuStreamEndCapture(self, stream, graph):
        graph[0] = self._new_graph(self.captures.pop(stream))

    @_c_function(POINTER(c_void_p), c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        executable[0] = self._new_graph(self.graphs[graph])

    @_c_function(c_void_p, c_void_p)
    def cuGraphLaunch(self, executable, stream):
        assert stream not in self.captures
        self.replays.append(executable)
        self.launches += [recorded._replace(stream=stream) for recorded in self.graphs[executable]]

    @_c_function(c_void_p)
    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    @_c_function(c_void_p)
    def cuGraphExecDestroy(self, executable):
        self.graphs.pop(executable, None)  # the collector may retire one from an earlier stand-in

    def _new_graph(self, launches):
        graph = next(_GRAPH_HANDLES)
        self.graphs[graph] = launches
        return graph


@contextlib.contextmanager
def faked(target):
    """Gives the stand-in and a handle. Its plans take CPU tensors, and run the real launcher against the stand-in."""
    gpu = fe.Handle.for_target(target).description
    cuda, compile_launch = FakeCuda(gpu), compiler.compile_launch

    def noted(launch, device):
        cuda.binaries.append(binary := compile_launch(launch, device))
        return binary

    with contextlib.ExitStack() as patches:
        for owner, name, value in [
            (driver, "_library", lambda: cuda.library),
            (driver, "context", lambda _: driver.Context(0)),
            (compiler, "compile_launch", noted),
            (handle, "describe_device", lambda _: gpu),
            (executor, "describe_device", lambda _: gpu),
            (replay, "_retired", []),
            (executor, "current_raw_stream", lambda _: STREAM),
            (torch.cuda, "current_stream", lambda _: None),
            (torch.Tensor, "record_stream", lambda *_: None),
        ]:
            patches.enter_context(mock.patch.object(owner, name, value))
        yield cuda, fe.Handle("cpu")
