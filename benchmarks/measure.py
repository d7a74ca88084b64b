"""Measure the cases of one job."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch

from tridnn import layouts
from tridnn.frontend.search.timing import microseconds

from .case import BUFFER_SETS, Case, Data, Run
from .cudnn_classic import classic_run
from .layers import Fused, Layer
from .ours import Ours
from .peers import Peers, fastest, working
from .report import Row

_CALLS, _REPLAYS = 3 * BUFFER_SETS, 9


class Measurement:
    """Making one builds and compiles. `rows` does the timing, and needs the GPU to itself.

    A job's first case brings the peers. A second is its x32 form, or its bf16 form, whose peer is tridnn's fp16 plan.
    """

    def __init__(self, cases: Sequence[Case], tune: bool) -> None:
        _configure_torch(cases[0])
        self._peers, self._ours, self._tune = Peers(cases[0]), [Ours(case) for case in cases], tune
        for ours in self._ours:
            if tune:
                ours.compile_candidates()
            else:
                ours.graph.plan(False, allow=ours.allow)

    def rows(self) -> list[Row]:
        first = self._ours[0].case
        _configure_torch(first)
        data, runs = Data(first), dict[tuple[int, str], Run]()
        peers, tried = self._peers.finalists(data)
        rows: list[Row] = [{"group": ours.case.group, "case": ours.case.name} for ours in self._ours]
        for number, (row, ours) in enumerate(zip(rows, self._ours, strict=True)):
            own = data if ours.case.dtype == first.dtype else Data(ours.case)
            if self._tune:
                runs[number, "tridnn_us"], row["workspace"], row["config"] = _checked(ours, own, tune=True)
            runs[number, "untuned_us"], _, row["untuned_config"] = _checked(ours, own, tune=False)

        times = microseconds([*runs.values(), *peers.values()], torch.device("cuda"), _REPLAYS, _CALLS)
        for (number, figure), time in zip(runs, times, strict=False):
            rows[number][figure] = round(time, 2)
        best = min(zip(times[len(runs) :], peers, strict=True))
        for row, ours in zip(rows, self._ours, strict=True):
            peer_time, way = (times[0], "tridnn in fp16") if row["group"] == "bf16" else best
            row |= {"peer_us": round(peer_time, 2), "floor_us": round(ours.case.floor, 2)}
            row |= {"peer_way": way, "peer_ways_right": tried}
            if row["group"] == "x32" and self._tune:  # a column of the full tables alone
                row["cudnn_x32_us"] = _cudnn_x32_microseconds(ours, data)
        return rows


def _checked(ours: Ours, data: Data, tune: bool) -> tuple[Run, int, str]:
    """A plan's run, its workspace size and its config, once its output is known to be right."""
    plan = ours.graph.plan(tune, allow=ours.allow)
    run, workspace = ours.runner(plan, data)
    if not data.is_right(run):
        raise AssertionError(f"{ours.case.group} {ours.case.name}: tridnn's output is wrong")
    return run, workspace, plan.engine_config.describe()


def warm_up() -> None:
    """Load what timing needs, which takes seconds, while no other process waits for its turn."""
    case = Fused("fp16", Layer(1, 8, 8, 8, 3), torch.float16)
    data, (call,) = Data(case), case.torch_calls().values()
    fastest(working(data, {"torch": lambda number: call(SimpleNamespace(**data[number]))}), 1)


def _configure_torch(case: Case) -> None:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, case.tf32


def _cudnn_x32_microseconds(ours: Ours, data: Data) -> float | None:
    assert isinstance(ours.case, Fused)
    reordered = list(map(ours.packed, data.sets))
    as_given = {"w": layouts.to_vect_c(data.weights["w"], 32), "bias": data.weights["bias"]}
    runs = {
        "classic x32": classic_run(ours.case, [tensors | as_given for tensors in reordered]),
        "classic x32, reordered": classic_run(ours.case, reordered, reordered=True),
    }
    best = list(fastest(working(data, runs), 1, calls=1).values())
    return round(microseconds(best, torch.device("cuda"), 3, BUFFER_SETS)[0], 1) if best else None
