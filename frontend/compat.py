"""The modules and names of tridnn 0.1.0 that have moved. Its pickles name them, and so may users' imports."""

import functools
import pkgutil
import sys
import types
from typing import Any

OLD_NAMES = {
    "frontend.aliasing": "frontend.execution.aliasing",
    "frontend.arrays": "frontend.core.arrays",
    "frontend.binding": "frontend.execution.binding",
    "frontend.engine_config": "frontend.execution.engine_config",
    "frontend.explain": "frontend.execution.explain",
    "frontend.graph": "frontend.planning.graph",
    "frontend.handle": "frontend.core.handle",
    "frontend.heuristics": "frontend.planning.heuristics",
    "frontend.picture": "frontend.execution.picture",
    "frontend.plan": "frontend.execution.plan",
    "frontend.reorder": "frontend.execution.reorder",
    "frontend.search.find": "frontend.planning.find",
    "frontend.search.plan_cache": "frontend.planning.plan_cache",
    "frontend.short": "frontend.symbolic",
    "frontend.short.core": "frontend.symbolic.core",
    "frontend.short.geometry": "frontend.symbolic.geometry",
    "frontend.short.graph_builder": "frontend.symbolic.graph_builder",
    "frontend.short.norms": "frontend.symbolic.norms",
    "frontend.short.pointwise": "frontend.symbolic.pointwise",
    "frontend.short.products": "frontend.symbolic.products",
    "frontend.short.reductions": "frontend.symbolic.reductions",
    "frontend.short.shapes": "frontend.symbolic.views",
    "frontend.short.shapes:ShapeMethods": "frontend.symbolic.symbol:Symbol",
    "frontend.short.symbol": "frontend.symbolic.symbol",
    "frontend.storage.winners": "frontend.storage.tuning_cache",
    "frontend.variant_pack": "frontend.execution.variant_pack",
    "frontend.version": "frontend.core.version",
    "frontend.workspace": "frontend.core.workspace",
    "ops.convolution.data_gradient": "ops.convolution.portable.dgrad",
    "ops.convolution.direct": "ops.convolution.classic.direct",
    "ops.convolution.fft.engines": "ops.convolution.classic.fft.engines",
    "ops.convolution.filter_gradient": "ops.convolution.portable.wgrad",
    "ops.convolution.gemm.exact": "ops.convolution.portable.exact_gemm",
    "ops.convolution.gemm.explicit": "ops.convolution.classic.explicit_gemm",
    "ops.convolution.gemm.implicit": "ops.convolution.portable.implicit_gemm",
    "ops.convolution.gemm.kernel": "ops.convolution.portable.fprop",
    "ops.convolution.gemm.precomputed": "ops.convolution.classic.precomputed_gemm",
    "ops.convolution.hopper.engine": "ops.gemm.hopper.engine",
    "ops.convolution.hopper.gradient_engine": "ops.convolution.hopper_wgrad.engine",
    "ops.convolution.hopper.gradient_engine:Config": "ops.convolution.hopper_wgrad.plan:Config",
    "ops.convolution.hopper.routes": "ops.gemm.hopper.config",
    "ops.convolution.winograd.fused": "ops.convolution.classic.winograd.fused",
    "ops.convolution.winograd.nonfused": "ops.convolution.classic.winograd.nonfused",
    "ops.engine": "ops.engine.protocol",
    "ops.engine:NumericalNote": "ops.engine.notes:NumericalNote",
    "ops.engines": "ops.selection",
    "ops.engines:_NoKnobs": "ops.registry:_NoKnobs",
    "ops.engines:_evaluator_candidates": "ops.registry:_evaluator_candidates",
    "ops.engines:_evaluator_steps": "ops.registry:_evaluator_steps",
    "ops.graph": "ops.ir.graph",
    "ops.group": "ops.passes.group",
    "ops.operation": "ops.ir.operation",
    "ops.pointwise.descriptor": "ops.ir.pointwise_descriptor",
    "ops.pointwise.engine": "ops.fusion.pointwise",
    "ops.pointwise.operation": "ops.ir.pointwise",
    "ops.reduction.fold:Fold": "ops.ir.reduce:Reduce",
    "ops.reduction.fold:FoldKind": "ops.ir.reduce:ReduceKind",
    "ops.reduction.rows": "ops.fusion.rows",
    "ops.reduction.split": "ops.fusion.split_reduction",
    "ops.reshape": "ops.shape.reshape",
    "ops.tensor": "ops.ir.tensor",
    "ops.tiles": "ops.engine.tiles",
}
"""Within `tridnn`: a module, or `module:name`, and where it is now. A row for a name goes before its module's."""


def install_old_names() -> None:
    """Make each old module importable. It looks its names up when they are asked for."""
    for old in {f"tridnn.{row.partition(':')[0]}" for row in OLD_NAMES}:
        _module(old).__getattr__ = functools.partial(_look_up, old)  # type: ignore[method-assign]


def _module(name: str) -> types.ModuleType:
    """The module of this name, or else a new and empty one inside its parent."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = types.ModuleType(name)
        setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]


def _look_up(module: str, name: str) -> Any:
    old = module.removeprefix("tridnn.")
    if new := OLD_NAMES.get(f"{old}:{name}"):
        return pkgutil.resolve_name(f"tridnn.{new}")
    if old in OLD_NAMES and not name.startswith("__"):
        return pkgutil.resolve_name(f"tridnn.{OLD_NAMES[old]}:{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
