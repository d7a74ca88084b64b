"""A region in a bundle: its ports, its constants, and for a GPU its program for each bucket of batch sizes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ....ops.ir.buckets import buckets_over
from ....ops.program.device import Backend
from ....ops.program.program import Program
from ...classic.call import TensorSpec
from ...core.handle import Handle
from ...planning.batch_plans import Plans
from ...planning.graph import OperationGraph
from ...storage import bundles
from ...storage.files import parse_graph
from ..programs.values_json import read_value, written_value
from ..region import Region
from ..runner import Lowered, Ports, Runner


def written(region: Region, batches: range | None, writer: bundles.Writer) -> dict[str, Any]:
    """A region whose layouts have been foreseen, as a JSON value. `batches` is None if its sizes are fixed."""
    lowered = region.foreseen
    assert lowered is not None
    ports, plans = lowered.ports, lowered.programs
    assert isinstance(plans, Plans)
    record = {
        "inputs": list(map(_written_spec, ports.inputs)),
        "positions": list(ports.positions.items()),
        "outputs": [[uid, _written_spec(spec)] for uid, spec in ports.outputs.items()],
        "requirements": list(ports.requirements.items()),
        "constants": writer.held(region.constants(lowered, ())),
    }
    if plans.graph.handle.description.backend is not Backend.CUDA:
        return record | {"graph": plans.graph.json_representation}
    largest = [None] if batches is None else [bucket[-1] for bucket in buckets_over(batches)]
    return record | {"programs": [[batch, writer.program(plans.program(batch))] for batch in largest]}


def _written_spec(spec: TensorSpec) -> list[Any]:
    return [spec.shape, spec.stride, written_value(spec.dtype), spec.is_aligned]


def _read_spec(shape: list[int], stride: list[int], dtype: Any, is_aligned: bool) -> TensorSpec:
    return TensorSpec(tuple(shape), tuple(stride), read_value(dtype), is_aligned)


class _StoredPrograms:
    """Each bucket's program, which is decoded when it is first needed. The file says where the buckets end."""

    def __init__(self, listed: Sequence[Any], reader: bundles.Reader) -> None:
        self._largest = [largest for largest, _ in listed]
        self._decoded = functools.cache(lambda index: reader.program(listed[index][1]))

    def program(self, batch: int | None) -> Program:
        return self._decoded(next(i for i, largest in enumerate(self._largest) if batch is None or batch <= largest))

    def config(self, batch: int | None) -> None:
        return None


class StoredRegion(Runner):
    """A region that was read from a bundle. Its constants stay on the host, to be packed for each bucket."""

    def __init__(self, record: Any, reader: bundles.Reader, handle: Handle, has_free_batch: bool) -> None:
        super().__init__(handle.device)
        self._reader, self._constants = reader, record["constants"]
        ports = Ports(
            tuple(_read_spec(*spec) for spec in record["inputs"]),
            dict(record["positions"]),
            frozenset(uid for uid, _ in self._constants),
            {uid: _read_spec(*spec) for uid, spec in record["outputs"]},
            dict(record["requirements"]),
        )
        if "graph" in record:
            graph = OperationGraph(handle, parse_graph(record["graph"]))
            self._lowered = Lowered(ports, Plans(graph, False, has_free_batch))
        else:
            self._lowered = Lowered(ports, _StoredPrograms(record["programs"], reader))

    def lowered_for(self, specs: tuple[TensorSpec, ...]) -> Lowered:
        return self._lowered

    def constants(self, lowered: Lowered, held: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        return self._reader.held(self._constants, self.device)
