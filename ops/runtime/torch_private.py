"""torch's private names, which any release may move. No other module uses one, apart from ATen's operators.

Those that only save time have a public stand-in. The others are looked up when they are needed.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves as tree_leaves


def _public_raw_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)
"""The handle of a device's current stream. torch's own function takes a tenth of the time of making a Stream."""


def tensor_guard(tensors: Iterable[torch.Tensor]) -> Callable[..., bool] | None:
    """A fast test that its arguments have these tensors' types, devices, shapes and strides, if torch has one."""
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None


def keep_gpu_busy(cycles: int) -> None:
    """Queue about this many cycles of idle work on the current stream."""
    if hasattr(torch.cuda, "_sleep"):
        torch.cuda._sleep(cycles)
    else:
        scratch = torch.empty(1 << 26, dtype=torch.uint8, device="cuda")  # which takes some 2**15 cycles to fill
        for _ in range(cycles >> 15):
            scratch.zero_()


def aot_autograd(decomposed: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """A `torch.compile` backend that traces to ATen, decomposes these operators and calls the compilers given."""
    from torch._decomp import get_decompositions  # these take seconds to import, and only the backend needs them
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(decompositions=get_decompositions(decomposed), **options)


def min_cut_partition(joint: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """The forward and the backward graph of a joint one, cut so that the first saves the fewest bytes."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **options)


@contextlib.contextmanager
def traced_as(substitutes: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Set aside the decompositions that torch's tracer has for these operators, for a function or for none."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    originals = {operator: dict(operator.py_kernels) for operator in substitutes}

    def install(operator: Any, kernels: Mapping[Any, Any]) -> None:
        operator.py_kernels.clear()
        operator.py_kernels.update(kernels)
        operator._dispatch_cache.clear()

    try:
        for operator, function in substitutes.items():
            others = {key: kernel for key, kernel in originals[operator].items() if key not in keys}
            install(operator, others | (dict.fromkeys(keys, function) if function else {}))
        yield
    finally:
        for operator, kernels in originals.items():
            install(operator, kernels)


@contextlib.contextmanager
def shaped_by(function: Callable[..., Any], operators: Iterable[Any]) -> Iterator[None]:
    """Give torch's tracer this function for the results of those operators that have no such function in Python."""
    meta = torch._C.DispatchKey.Meta
    lacking = [operator for operator in operators if meta not in operator.py_kernels]
    try:
        for operator in lacking:
            operator.py_impl(meta)(function)
        yield
    finally:
        for operator in lacking:
            operator.py_kernels.pop(meta, None)
            operator._dispatch_cache.clear()


def static_input_positions() -> Sequence[int]:
    """Which inputs of the graph that is being compiled are parameters and buffers, if torch says."""
    try:
        return torch._guards.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return ()


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """torch watches every operator of a compiled graph's first call, which makes planning's meta tensors slow."""
    return getattr(torch._C, "_DisableTorchDispatch", contextlib.nullcontext)()


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Queue a kernel that stops the device's work unless the one element of `condition` is true."""
    torch._assert_async(condition, message)


COMPILED_CALL = "_compiled_call_impl"
"""The attribute in which `Module.compile` keeps its function."""


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or any other module itself."""
    inner = dict(module._modules.items()).get("_orig_mod")
    return module if inner is None else uncompiled(inner)


def fake_tensor_mode() -> contextlib.AbstractContextManager[Any]:
    """A context whose new tensors have no values. Sizes that depend on those values become symbols."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def free_size(mode: Any, value: int) -> Any:
    """A symbolic size of a `fake_tensor_mode`, for which tracing takes the branches that this value does."""
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    context: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
    return mode.from_tensor(torch.empty(value, device="meta"), static_shapes=False, symbolic_context=context).shape[0]


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def argument_names(operator: Any) -> list[str]:
    """Of one of `torch.ops`. Other functions have none."""
    return [argument.name for argument in operator._schema.arguments] if hasattr(operator, "_schema") else []


def mutates_arguments(operator: Any) -> bool:
    return hasattr(operator, "_schema") and operator._schema.is_mutable


def is_dispatched(operator: Any) -> bool:
    """Whether it is an operator of torch's dispatcher. `torch.ops` also has packets, and TorchScript's builtins."""
    return isinstance(operator, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(operator.name())


def size_assumptions(size: torch.SymInt) -> list[Any]:
    """All that the tracer of this size has assumed of its inputs' sizes, as sympy relations."""
    import sympy

    shapes = size.node.shape_env
    found = [guard.expr for guard in shapes.guards]
    found += [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    found += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in shapes.replacements.items()]
    for symbol, bounds in shapes.var_to_range.items():
        found += [sympy.Ge(symbol, bounds.lower, evaluate=False)] if bounds.lower.is_Integer else []
        found += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
    return [
        fact for fact in found if fact is not sympy.true and not any(map(shapes.is_unbacked_symint, fact.free_symbols))
    ]


@contextlib.contextmanager
def cudnn_flags_left_alone() -> Iterator[None]:
    """`torch.export` saves all of cuDNN's flags to turn one off, which raises under some `fp32_precision` switches."""

    def set_enabled(is_enabled: bool, *others: object) -> tuple[bool]:
        was_enabled = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(is_enabled)
        return (was_enabled,)

    cudnn: Any = torch.backends.cudnn
    original, cudnn.set_flags = cudnn.set_flags, set_enabled
    try:
        yield
    finally:
        cudnn.set_flags = original


@contextlib.contextmanager
def vendor_libraries_off() -> Iterator[None]:
    """For tracing that must suit any batch size or device: torch would record its choice of library, and why."""
    switches = [
        (getattr(torch._C, f"_get_{name}_enabled"), getattr(torch._C, f"_set_{name}_enabled"))
        for name in ("cudnn", "mkldnn", "nnpack")
    ]
    with contextlib.ExitStack() as restoring:
        for is_enabled, set_enabled in switches:
            restoring.callback(set_enabled, is_enabled())
            set_enabled(False)
        yield


@contextlib.contextmanager
def fake_tensors_quiet() -> Iterator[None]:
    """They log the traceback of each error that they raise, even if the caller has another way to go."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
