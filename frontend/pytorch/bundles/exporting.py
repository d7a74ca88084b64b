"""Trace and plan a model for a range of batch sizes, and write all that it needs to run as a bundle."""

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....layouts import fields
from ....layouts.errors import BadParamError, NotSupportedError
from ....ops.program.device import Backend
from ....ops.runtime.torch_private import uncompiled, vendor_libraries_off
from ...core.handle import Handle
from ...planning.batch_plans import NeedsOneBatchSize
from ...storage import bundles
from ...storage.container import PathLike
from ..importer import Imported, Policy
from ..programs import architecture_json
from ..programs.architecture import EXPORTING, Architecture, eval_copy
from ..programs.calls import CPU, CallSpec, Spec
from ..programs.trace import Trace
from ..programs.values_json import written_nest
from . import regions
from .script import Script

_MOST_VARIANTS = 8


class Source(NamedTuple):
    """A model, taken apart."""

    architecture: Architecture
    tensors: Mapping[str, Tensor]
    policy: Policy
    device: torch.device


class Exportable(abc.ABC):
    """A module that torch cannot trace, and that knows its own graphs."""

    @abc.abstractmethod
    def export_source(self) -> Source: ...


class _Variant(NamedTuple):
    """One graph of the model, and the batch sizes that it serves."""

    batches: range
    trace: Trace
    imported: Imported
    script: Script

    @property
    def has_free_batch(self) -> bool:
        return self.trace.conditions is not None


def export(
    model: nn.Module,
    args: Tensor | Sequence[Any],
    path: PathLike,
    target: str | None = None,
    batch: tuple[int, int] | None = None,
    tune: bool = False,
    overwrite: bool = False,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Write a float or int8 model as a bundle for `load`. The model is read in eval mode, and is left as it is.

    `args` and `kwargs` are a call of it, whose tensors may be on the meta device. `target` names a GPU that need not be
    present, as in `Handle.for_target`; the default is the arguments' device. `batch=(low, high)` covers those sizes,
    both included, along the first axis of each tensor that starts with the first one's batch size.
    """
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    source = _source_of(model)
    key = _example(source, args, kwargs or {})
    handle = Handle(key.device) if target is None else Handle.for_target(target)
    if fields.instance(tune, bool, "tune"):
        handle.require_device("tuning")
    batches = _batch_sizes(batch, key)
    writer = bundles.Writer(path, overwrite, handle.description)
    source = source._replace(policy=replace(source.policy, tune=tune, target=handle if target else None))
    is_moved = key.device == CPU and handle.description.backend is Backend.CUDA

    with torch.inference_mode(False), torch.no_grad(), torch.autocast(key.device.type, enabled=False):
        with vendor_libraries_off() if is_moved else contextlib.nullcontext():
            variants = list(_variants(source, key, batches, is_moved))
        if obstacles := dict.fromkeys(text for variant in variants for text in variant.script.obstacles(is_moved)):
            raise NotSupportedError(f"a bundle cannot hold {', '.join(obstacles)}")
        content = {
            **architecture_json.written_call(source.architecture.binder, key),
            "layouts": [[s.order, s.device == key.device, s.shape[:1] == (key.batch_size,)] for s in key.specs],
            "buffers": {name: writer.tensor(source.tensors[name]) for each in variants for name in each.trace.buffers},
            "variants": [_written(variant, writer, key.device) for variant in variants],
        }
    writer.finish("model", content)


def _source_of(model: nn.Module) -> Source:
    if isinstance(model, nn.Module):
        model = uncompiled(model)
    if isinstance(model, Exportable):
        return model.export_source()
    architecture, tensors = Architecture.of(eval_copy(model))
    device = next((tensor.device for tensor in tensors.values() if tensor.device != CPU), CPU)
    if device.type == "meta":
        raise BadParamError("the model's weights are on the meta device, and so have no values to save")
    return Source(replace(architecture, advice=EXPORTING), tensors, Policy(), device)


def _example(source: Source, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallSpec:
    """The call's spec, with dense tensors. Those on the meta device are taken to be where the model is."""
    key = source.architecture.call(args, kwargs).key
    if key.device.type == "meta":
        key = key.on(source.device)
    if source.tensors and key.device != source.device:
        raise BadParamError(f"the arguments are on {key.device}, expected {source.device}, where the model is")
    return key._replace(specs=tuple(Spec.resized(spec, spec.shape) for spec in key.specs))


def _batch_sizes(batch: object, key: CallSpec) -> range:
    if batch is None:
        size = 1 if key.batch_size is None else key.batch_size
        return range(size, size + 1)
    ends = fields.integers(batch, "batch", least=1, most=2**20)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise BadParamError(f"batch is {batch}, expected the lowest size and the highest, as in (1, 64)")
    if key.batch_size is None:
        raise BadParamError(f"batch is {batch}, but no tensor of the call {key} has an axis")
    return range(ends[0], ends[1] + 1)


def _variants(source: Source, key: CallSpec, batches: range, is_moved: bool) -> Iterator[_Variant]:
    """As few graphs as cover the sizes. torch takes a free size to be above 1, so a batch of 1 has its own."""
    left = batches
    for _ in range(_MOST_VARIANTS):
        call = key.with_batch_size(left.start).stand_in("meta")
        is_free = left.start > 1 and len(left) > 1
        try:
            trace = source.architecture.traced(call, source.tensors, is_free)
        except BadParamError as error:
            if left.start == key.batch_size:
                raise
            hint = f"each tensor whose first size is {key.batch_size} in the example is taken to have the batch"
            raise BadParamError(f"at batch size {left.start}, {error}; {hint}") from None
        covered = left[:1]
        if trace.conditions is not None:
            covered = range(left.start, next((size for size in left[1:] if not trace.serves(size)), left.stop))
        try:
            imported = Imported(
                trace.module, trace.inputs(call, source.tensors), source.policy, trace.conditions is not None
            )
        except NeedsOneBatchSize as reason:
            raise NotSupportedError(f"a bundle cannot hold a range of batch sizes, since {reason}") from None
        if trace.conditions is None:
            imported.foresee({})
        yield _Variant(covered, trace, imported, Script.of(imported.program, imported.regions, key.device))
        if not (left := left[len(covered) :]):
            return
    raise NotSupportedError(
        f"the model's code treats the batch sizes from {batches.start} to {left.start} in more than {_MOST_VARIANTS} "
        "ways, or needs the size as a plain number; export fewer sizes"
    )


def _written(variant: _Variant, writer: bundles.Writer, device: torch.device) -> dict[str, Any]:
    ending, batches = variant.trace.ending, variant.batches
    free = batches if variant.has_free_batch else None
    return {
        "batches": [batches[0], batches[-1]],
        "has_free_batch": variant.has_free_batch,
        "regions": [regions.written(region, free, writer) for region in variant.imported.regions],
        "script": variant.script.written(writer, device),
        "buffers": variant.trace.buffers,
        "ending": [ending.output_count, written_nest(ending.result), ending.written],
    }
