"""A graph once it is built: its plans, and the variants of them that calls ask for."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ...layouts import DataType
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.runtime.compiler import precompile
from ..core.handle import Handle
from ..core.shape_cache import ShapeCache
from ..execution.engine_config import EngineConfig
from ..planning.graph import OperationGraph
from . import bit_masks
from .buffers import has_byte_per_element
from .candidates import Bar, Candidates
from .enums import heur_mode
from .kernel_caches import kernel_cache
from .lowering import Lowering
from .nodes import Node
from .running import Runner
from .tensors import tensor

Overrides = tuple[tuple[int, Sequence[int], Sequence[int]], ...]
"""Uids, each with a dim and a stride."""


class BuiltGraph:
    """A graph as it stood at `build_operation_graph`. Later changes to its tensors do not reach it."""

    def __init__(
        self, nodes: Sequence[Node], lowering: Lowering, handle: Handle, cache: kernel_cache, bars: list[Bar]
    ) -> None:
        """All the tensors must have their uids."""
        self.nodes, self.cache, self._handle, self._bars = tuple(nodes), cache, handle, bars
        self.types, self.given, self.inferred = lowering.types, lowering.given, lowering.inferred
        self._inferable = lowering.inferable
        self.uids = {each: each.get_uid() for each in lowering.inferred}
        self.bound_uids = sorted(self.uids[each] for each in lowering.bound)
        masks = {each: t for each, t in lowering.bound.items() if t.data_type is DataType.BOOLEAN and not t.is_by_value}
        self.mask_bytes = {each: mask.nbytes for each, mask in masks.items()}
        # Only a call's buffers say which masks are bits. Those of a norm nearly always are.
        has_norm = any("norm" in node.method for node in nodes)
        self._packed = frozenset(each for each, mask in masks.items() if has_norm and bit_masks.can_pack(mask))
        self._lowering = self._lowered(self._packed, ()) if self._packed else lowering
        self.graph = OperationGraph(handle, self._lowering.graph())
        self.written = {each for each, t in self._lowering.bound.items() if t.id in self.graph.graph.writers}
        self.candidates = Candidates(self.graph, bars)
        self.runners: dict[int, Runner] = {}
        self._variants: ShapeCache[Runner] = ShapeCache("a cudnn graph")

    def add_heuristics(self, modes: Sequence[heur_mode]) -> None:
        if modes:
            self.candidates.add(self.cache.reusable(self.graph))
        for mode in modes:
            self.candidates.add_heuristic(mode)

    def runner(self, index: int) -> Runner:
        """That of the plan at an index, which is built if it has not been."""
        if index not in self.runners:
            config = self.candidates.at(index)
            if reason := self.candidates.objection(config):
                raise NotSupportedError(f"execution plan {index} is barred, since {reason}")
            self.runners[index] = self._new_runner(config, self._lowering)
        return self.runners[index]

    def build(self, every_plan: bool) -> int:
        """Build the first plan that works, or all that do. Gives the first one's index."""
        if every_plan:
            configs = map(self.candidates.at, self.candidates.allowed())
            precompile([launch for config in configs for launch in config.program.launches], self._handle.description)
        built, refusals = [], []
        for index in self.candidates.allowed():
            try:
                self.runner(index)
            except NotSupportedError as refusal:  # its kernels do not compile, or do not fit
                refusals.append(refusal)
                continue
            built.append(index)
            if not every_plan:
                break
        if not built:
            raise refusals[0]
        return built[0]

    def variant(self, index: int, data: Mapping[Any, Any] | None, overrides: Overrides) -> Runner:
        """The plan at an index, or its like for other sizes and for masks that `data` holds in the other way."""
        packed = self._packed
        if self.mask_bytes and data is not None:
            buffers = {self.uid_of(key): buffer for key, buffer in data.items()}
            counts = self.mask_bytes.items()
            packed = frozenset(
                each
                for each, count in counts
                if not has_byte_per_element(buffers.get(self.uids[each]), 1 if overrides else count)
            )
        if packed == self._packed and not overrides:
            return self.runner(index)
        return self._variants.get((packed, overrides), lambda: self._new_variant(packed, overrides))

    def uid_of(self, key: Any) -> int | None:
        """The uid for a key of a variant pack, which is a tensor, a uid or a name. None for one that is ignored."""
        if isinstance(key, tensor):
            return self.uids.get(key, key.uid)
        if isinstance(key, str):
            found = [uid for each, uid in self.uids.items() if self.given[each].name == key]
            if len(found) > 1:
                raise ValueError(f"several tensors are named {key!r}; use a tensor or its uid as the key")
            return found[0] if found else None
        if key is not None and not hasattr(key, "__index__"):
            raise TypeError(f"a key of the variant pack is a {type(key).__name__}, expected a tensor, a uid or a name")
        return None if key is None else operator.index(key)

    def tensor_of(self, uid: int) -> tensor:
        for each, own in self.uids.items():
            if own == uid:
                return each
        raise BadParamError(f"the graph has no tensor with the uid {uid}")

    def _lowered(self, packed: frozenset[tensor], overrides: Overrides) -> Lowering:
        given = dict(self.given)
        if overrides:
            given |= {each: given[each]._replace(dim=(), stride=()) for each in self._inferable}
        for uid, dim, stride in overrides:
            each = self.tensor_of(uid)
            given[each] = given[each]._replace(dim=dim, stride=stride)
        lowering = Lowering(self.types, given, packed)
        lowering.run(self.nodes)
        return lowering

    def _new_variant(self, packed: frozenset[tensor], overrides: Overrides) -> Runner:
        lowering = self._lowered(packed, overrides)
        graph = OperationGraph(self._handle, lowering.graph())
        candidates = Candidates(graph, self._bars)
        candidates.add(self.cache.reusable(graph))
        candidates.add_heuristic(heur_mode.A)
        return self._new_runner(candidates.at(next(candidates.allowed())), lowering)

    def _new_runner(self, config: EngineConfig, lowering: Lowering) -> Runner:
        uids = {descriptor.id: self.uids[each] for each, descriptor in lowering.bound.items()}
        return Runner(self.cache.plan(config), uids, self.uid_of)
