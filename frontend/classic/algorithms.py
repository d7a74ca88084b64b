"""The eight forward algorithms, the engines behind them, and the table that compares them."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...layouts.errors import BadParamError, Error, NotSupportedError, Status
from ...ops.engine.notes import NumericalNote
from ...ops.selection import survey
from ..execution.engine_config import EngineConfig
from ..execution.plan import ExecutionPlan
from ..planning.graph import OperationGraph
from ..search.timing import SamplingTechnique
from ..search.trial import Outcome, deadline_after, try_choices


class ConvolutionFwdAlgo(enum.Enum):
    """cuDNN's eight algorithms for forward convolution, with its numbers."""

    IMPLICIT_GEMM = 0
    IMPLICIT_PRECOMP_GEMM = 1
    GEMM = 2
    DIRECT = 3
    FFT = 4
    FFT_TILING = 5
    WINOGRAD = 6
    WINOGRAD_NONFUSED = 7

    @property
    def engine_names(self) -> tuple[str, ...]:
        """The engines that implement this algorithm, the most general first."""
        return _ENGINE_NAMES.get(self, (self.name.lower(),))


_ENGINE_NAMES = {
    ConvolutionFwdAlgo.IMPLICIT_GEMM: ("implicit_gemm", "hopper_conv", "folded_pixels", "merged_groups", "exact_gemm"),
    ConvolutionFwdAlgo.IMPLICIT_PRECOMP_GEMM: ("precomputed_gemm",),
    ConvolutionFwdAlgo.GEMM: ("explicit_gemm",),
    ConvolutionFwdAlgo.DIRECT: ("direct", "depthwise"),
}


class AlgoPerf(NamedTuple):
    """One algorithm's result in a search: its time in milliseconds, its memory in bytes, and its status."""

    algo: ConvolutionFwdAlgo
    time: float
    """In milliseconds. As in cuDNN, -1 unless the status is SUCCESS."""
    memory: int
    status: Status
    reason: str = ""
    config: EngineConfig | None = None


class AlgoTable(list[AlgoPerf]):
    """A list of `AlgoPerf` that prints as a table."""

    def __repr__(self) -> str:
        lines = [f"{'algo':<22}{'time (ms)':>11}{'memory (bytes)':>16}  status"]
        for row in self:
            figures = f"{row.time:>11.4f}{row.memory:>16}" if row.status is Status.SUCCESS else f"{'-':>11}{'-':>16}"
            reason = f": {row.reason}" if row.reason else ""
            lines.append(f"{row.algo.name:<22}{figures}  {row.status.name}{reason}")
        return "\n".join(lines)


def config_for(graph: OperationGraph, algo: ConvolutionFwdAlgo | None, tune: bool, limit: int | None) -> EngineConfig:
    """A convolution's best config with this algorithm, or with any if None, within `limit` bytes."""
    return graph.config(tune, workspace_limit=limit, **_keeping_to(algo, graph))


def plan_for(graph: OperationGraph, algo: ConvolutionFwdAlgo | None, tune: bool, limit: int | None) -> ExecutionPlan:
    """A convolution's best plan with this algorithm, or with any if None, within `limit` bytes."""
    return graph.plan(tune, workspace_limit=limit, **_keeping_to(algo, graph))


def _keeping_to(algo: ConvolutionFwdAlgo | None, graph: OperationGraph) -> dict[str, Any]:
    """The arguments of `plan` that admit only this algorithm, for a graph of one convolution and its epilogue."""
    if algo is None:
        return {}
    (group,) = graph.groups
    found = survey(group, graph.handle.description)
    names = algo.engine_names
    if not any(choice.engine.name in names for choice in found.choices):
        raise NotSupportedError(found.declined[names[0]])
    return {"allow": (NumericalNote.WINOGRAD, NumericalNote.FFT), "reject": lambda c: c.engine_names[0] not in names}


def compare(graph: OperationGraph, tune: bool, limit: int | None, technique: SamplingTechnique) -> AlgoTable:
    """Time every algorithm on a graph of one convolution. Usable ones come first, fastest first."""
    configs, refused = {}, []
    for algo in ConvolutionFwdAlgo:
        try:
            configs[algo] = config_for(graph, algo, tune, limit)
        except BadParamError:
            raise
        except Error as reason:
            refused.append(AlgoPerf(algo, -1.0, 0, reason.status, str(reason)))
    choices = [config.choices[0] for config in configs.values()]
    outcome = try_choices(graph.groups[0], choices, graph.handle, technique, deadline_after(None))
    return _sorted([*(_row(algo, config, outcome) for algo, config in configs.items()), *refused])


def _row(algo: ConvolutionFwdAlgo, config: EngineConfig, outcome: Outcome) -> AlgoPerf:
    (choice,) = config.choices
    if choice in outcome.dropped:
        status, reason, _ = outcome.dropped[choice]
        return AlgoPerf(algo, -1.0, config.memory, status, reason, config)
    return AlgoPerf(algo, outcome.microseconds[choice] / 1000, config.memory, Status.SUCCESS, "", config)


def _sorted(rows: Iterable[AlgoPerf]) -> AlgoTable:
    return AlgoTable(sorted(rows, key=lambda row: (row.status is not Status.SUCCESS, row.time, row.algo.value)))
