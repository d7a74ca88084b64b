"""Compile a launch to a cubin for a described device. No GPU or driver is involved."""

import contextlib
import copy
import functools
import linecache
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.errors import TritonError

from ...layouts.errors import ExecutionError, NotSupportedError
from ..codegen import pointwise_functions, reduce_functions
from ..codegen.language import TRITON_TYPES, pdl_wait
from ..hopper.amendments import amended
from ..ir.size import Size
from ..ir.tensor import VECTOR_BYTES
from ..program import tritons
from ..program.device import A100, INTERPRETING, Backend, Device
from ..program.launch import Argument, Hook, Immediate, Launch, Leaf, Pointer, Scalar, Table, TensorMap
from ..program.schedule import Schedule
from . import binaries, store
from .binaries import Binary
from .compile_server import CompileServer, worker_count
from .progress import progress

_FEWEST_FOR_SERVER = 4  # kernels
_MOST_IN_MEMORY = 1024


class KernelTooLarge(NotSupportedError):
    """A kernel compiled, and needs more shared memory than the device has."""


class CompileFailed(NotSupportedError):
    """Triton failed on a kernel."""


@functools.lru_cache(maxsize=1024)
def hook_function(hook: Hook) -> Any:
    """A hook as a jit function, with the device functions in scope."""
    filename = f"<tridnn {hook.name}>"
    linecache.cache[filename] = (len(hook.source), None, hook.source.splitlines(keepends=True), filename)
    scope = vars(pointwise_functions) | vars(reduce_functions)
    exec(compile(hook.source, filename, "exec"), scope)
    function = triton.jit(scope[hook.name])
    weakref.finalize(function, _forget_source, filename, linecache.cache[filename])
    return function


def _forget_source(filename: str, entry: object) -> None:
    if linecache.cache.get(filename) is entry:  # and not that of a later function with the same text
        del linecache.cache[filename]


def constexpr(value: Any) -> Any:
    """A launch's constant as a kernel takes it. The compiler wants the numbers inside records wrapped as well."""
    if isinstance(value, Hook):
        return hook_function(value)
    assert not isinstance(value, Size), "a kernel takes a size as its formula"
    if not isinstance(value, tuple):
        return value
    items = [constexpr(item) if INTERPRETING else tl.constexpr(constexpr(item)) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


class KernelKey(NamedTuple):
    """All of a launch that goes into its binary. The rest is passed at run time."""

    kernel: Any
    name: str
    types: tuple[str | tuple[str, ...], ...]
    aligned: tuple[tuple[int, ...], ...]
    constants: tuple[tuple[str, object], ...]
    options: tuple[tuple[str, int | None], ...]
    capability: int

    @classmethod
    def of(cls, launch: Launch, device: Device) -> "KernelKey":
        return cls(
            launch.kernel,
            launch.name or launch.kernel.__name__,
            tuple(map(_type_of, launch.arguments)),
            tuple(_aligned_paths(launch.arguments)),
            tuple(launch.constants.items()),
            (("num_warps", launch.warps), ("num_stages", launch.stages), ("maxnreg", launch.registers)),
            device.capability,
        )

    @property
    def text(self) -> str:
        """It is the same in every process."""
        named = tuple((name, getattr(value, "__qualname__", value)) for name, value in self.constants)
        return repr(self._replace(kernel=(self.kernel.__module__, self.kernel.__name__), constants=named))


_server = CompileServer(warm_up=f"{__name__}:_warm_up")
_binaries: OrderedDict[KernelKey, Binary] = OrderedDict()


def compile_launch(launch: Launch, device: Device) -> Binary:
    """The binary of a launch. Raises KernelTooLarge or CompileFailed where another config might serve."""
    if isinstance(launch.kernel, Binary):
        return launch.kernel
    key = KernelKey.of(launch, device)
    binary = _cached(key) or _compile(key, device)
    if binary.shared_bytes > device.shared_bytes:
        raise KernelTooLarge(
            f"{binary.name} needs {binary.shared_bytes} bytes of shared memory, "
            f"and {device.name} has {device.shared_bytes}"
        )
    return binary


def expect_kernels(count: int, device: Device) -> None:
    """Start the compile server if this many new kernels are worth its start, which then overlaps the caller's work."""
    if count >= _FEWEST_FOR_SERVER and device.backend is Backend.CUDA and not INTERPRETING:
        _server.start()


@contextlib.contextmanager
def compiling(device: Device) -> Iterator[Callable[[Iterable[Launch]], list[Future[Binary]]]]:
    """Gives a function that starts to fill the caches on all cores. What has not begun by the end is dropped.

    A failure is left for `compile_launch` to raise when its launch is needed.
    """
    pool = ThreadPoolExecutor(worker_count())
    started: dict[KernelKey, Future[Binary]] = {}

    def start(launches: Iterable[Launch]) -> list[Future[Binary]]:
        if device.backend is not Backend.CUDA or INTERPRETING:
            return []
        keys = (KernelKey.of(launch, device) for launch in launches if not isinstance(launch.kernel, Binary))
        missing = [key for key in dict.fromkeys(keys) if key in started or not _cached(key)]
        expect_kernels(len({*started, *missing}), device)
        for key in missing:
            if key not in started:  # the first is compiled here, since the server may still be starting
                started[key] = pool.submit(_compile, key, device, on_server=bool(started))
        return [started[key] for key in missing]

    try:
        yield start
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def precompile(launches: Iterable[Launch], device: Device) -> None:
    """Fill the caches with these launches' binaries, on all cores."""
    with compiling(device) as start:
        if futures := start(launches):
            list(progress(as_completed(futures), "Compiling", "kernel", len(futures)))


def compile_launches(launches: Sequence[Launch], device: Device) -> list[Binary]:
    if len(launches) > 1:
        precompile(launches, device)
    return [compile_launch(launch, device) for launch in launches]


def _cached(key: KernelKey) -> Binary | None:
    """A binary from memory or from disk. Looking in Triton's own cache takes most of a second the first time."""
    binary = _binaries.get(key)
    if binary is None and (binary := binaries.load(key.text)):
        _remember(key, binary)
    return binary


def _remember(key: KernelKey, binary: Binary) -> None:
    _binaries[key] = binary
    if len(_binaries) > _MOST_IN_MEMORY:
        _binaries.popitem(last=False)


def _compile(key: KernelKey, device: Device, on_server: bool = False) -> Binary:
    """A new binary, which is added to the caches. What fails on the server is tried again here, for its error."""
    binary = _server.call(_built, key, device) if on_server else None
    binary = binary or _built(key, device)
    binaries.save(key.text, binary)
    _remember(key, binary)
    return binary


def _built(key: KernelKey, device: Device) -> Binary:
    tritons.require_architecture(device.name, key.capability)
    signature = dict(zip(key.kernel.arg_names, key.types, strict=False))
    signature |= {name: "constexpr" for name, _ in key.constants}
    source_type = ASTSource
    if key.kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_type  # type: ignore[no-redef]
    source = source_type(
        _renamed(key.kernel, key.name),
        signature,
        {name: constexpr(value) for name, value in key.constants},
        {path: [["tt.divisibility", VECTOR_BYTES]] for path in key.aligned},
    )
    target = GPUTarget("cuda", key.capability, 32)
    options = {"enable_fp_fusion": True, **dict(key.options)}
    try:
        compiled = _run_compiler(source, target, options)
        ptx, cubin = amended(compiled.asm["ptx"]), compiled.asm["cubin"]
        if ptx != compiled.asm["ptx"]:
            backend = make_backend(target)
            cubin = backend.make_cubin(ptx, {}, backend.parse_options(options), key.capability)
    except (TritonError, RuntimeError) as error:  # its passes raise the latter
        raise CompileFailed(
            f"Triton {triton.__version__} failed on {key.name} for {device.name}: {_root_cause(error)}"
        ) from error
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise NotSupportedError(f"Triton gave {metadata.name} scratch memory, as its profiler does; turn that off")
    return Binary(metadata.name, cubin, ptx, 32 * metadata.num_warps, metadata.shared)


def _warm_up() -> None:
    """Compile an empty kernel. The first compile of a process takes a second longer, mostly to hash Triton itself."""
    _built(KernelKey(pdl_wait, "empty", (), (), (("USE_PDL", False),), (), A100.capability), A100)


def _renamed(kernel: Any, name: str) -> Any:
    """A copy of a jit function that compiles under another name. Triton's own cache must tell the two apart."""
    source_hash = kernel.cache_key
    renamed = copy.copy(kernel)
    renamed._repr, renamed.hash = lambda _: name, source_hash + name
    return renamed


def _root_cause(error: BaseException) -> str:
    """The message of the innermost error.

    Triton wraps an error once for each call that it passes through, each time with an excerpt of the source.
    """
    while error.__cause__:
        error = error.__cause__
    return (getattr(error, "error_message", None) or str(error)).strip()[:500]


def _run_compiler(source: ASTSource, target: GPUTarget, options: Mapping[str, object]) -> Any:
    """Compile with Triton, which is given a temporary cache folder if its own is read-only or full."""
    try:
        return triton.compile(source, target, options)
    except OSError as error:
        store.warn_once(f"Triton cannot write to its cache folder ({error.strerror}), and will use a temporary one")
    try:
        triton.knobs.cache.dir = _temporary_folder().name
        return triton.compile(source, target, options)
    except OSError as error:
        raise ExecutionError(f"Triton can write neither to its cache folder nor to a temporary one: {error}") from None


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tridnn-")


def _type_of(argument: Argument) -> Any:
    """An argument's type, as a Triton signature spells it."""
    match argument:
        case tuple():
            return tuple(map(_type_of, argument))
        case Table() | Schedule():
            return "*i32"
        case Immediate():
            return _type_name(TRITON_TYPES[argument.data_type])
        case Scalar(tensor):
            return _type_name(TRITON_TYPES[tensor.data_type.register_type])
        case Pointer(tensor):
            return "*" + _type_name(TRITON_TYPES[tensor.data_type])
        case TensorMap(tensor):
            from triton.experimental.gluon.language import NVMMASharedLayout

            layout = NVMMASharedLayout(argument.swizzle_bytes, 8 * tensor.data_type.size, len(argument.block))
            return f"tensordesc<{_type_name(TRITON_TYPES[tensor.data_type])}{list(argument.block)},{layout!r}>"


def _type_name(dtype: tl.dtype) -> str:
    return dtype.name.replace("uint", "u").replace("int", "i")


def _aligned_paths(arguments: tuple[Argument, ...]) -> Iterator[tuple[int, ...]]:
    """The positions, within the nested arguments, of the pointers that are aligned to 16 bytes."""

    def is_aligned(leaf: Leaf) -> bool:
        return isinstance(leaf, Table | Schedule) or (isinstance(leaf, Pointer) and leaf.tensor.is_aligned)

    for index, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from ((index, position) for position, leaf in enumerate(argument) if is_aligned(leaf))
        elif is_aligned(argument):
            yield (index,)
