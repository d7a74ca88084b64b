"""Fit the rates to saved timings, and judge the first choices by them. Neither needs a GPU."""

import statistics
from collections.abc import Sequence
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

import tridnn.frontend as fe
from tridnn.ops.gemm.hopper import cost
from tridnn.ops.gemm.hopper.engine import HOPPER_CONV, kernel_plans
from tridnn.ops.gemm.hopper.plan import KernelPlan
from tridnn.ops.selection import Choice, survey

from ..report import Row, table_line
from .layers import cases, is_held_out
from .timings import group_of, title

_H100 = fe.Handle.for_target("h100")
_SHARED = ("product_bytes", "shared_bytes", "launch_microseconds", "overlap")  # with wgrad, which is not timed here
_FREE = [name for name in cost.Rates._fields if name not in _SHARED]
_COMMON_ERROR = 0.7  # the share that is forgiven of an error in all of a layer's configs, which changes no ranking
_SMALL_ERROR = 0.05  # beyond which an error counts in proportion, and not by its square
_STIFFNESS = 0.2  # with which a rate keeps its value, so that one which these layers do not show stays as it is


def _timed_plans(rows: Sequence[Row]) -> list[tuple[list[KernelPlan], NDArray[np.float64]]]:
    """For each layer of the fit, the kernel's plans and the logarithms of their times."""
    known, found = cases(), []
    for row in (row for position, row in enumerate(rows) if not is_held_out(position)):
        plans = kernel_plans(group_of(known[row["case"]], _H100).for_bucket, _H100.description)
        titled = {title(Choice(HOPPER_CONV, plan.config)): plan for plan in plans}
        if timed := [name for name in row["us"] if name in titled]:
            found.append(([titled[name] for name in timed], np.log([row["us"][name] for name in timed])))
    return found


def fitted(rows: Sequence[Row]) -> cost.Rates:
    """The rates that explain the timings best, from the present ones on. Configs near a layer's best count most."""
    layers, start = _timed_plans(rows), cost.RATES

    def rates_at(steps: NDArray[np.float64]) -> cost.Rates:
        values = np.exp(steps) * [getattr(start, name) for name in _FREE]
        return start._replace(**dict(zip(_FREE, map(float, values), strict=True)))

    def errors(steps: NDArray[np.float64]) -> NDArray[np.float64]:
        found = [_STIFFNESS * steps]
        with mock.patch.object(cost, "RATES", rates_at(steps)):
            for plans, measured in layers:
                error = np.log([cost.microseconds(plan)[-1] for plan in plans]) - measured
                weights = np.exp(2 * (measured.min() - measured))
                found.append(weights * (error - _COMMON_ERROR * np.average(error, weights=weights)))
        return np.concatenate(found)

    best = least_squares(errors, np.zeros(len(_FREE)), loss="soft_l1", f_scale=_SMALL_ERROR, ftol=1e-3)
    return cost.Rates(*(float(f"{rate:.3g}") for rate in rates_at(best.x)))


def shares(rows: Sequence[Row]) -> list[float]:
    """For each layer, its best time over that of the first choice. One that was not timed gives way to the next."""
    known, found = cases(), []
    for row in rows:
        titles = map(title, survey(group_of(known[row["case"]], _H100), _H100.description).choices)
        found.append(min(row["us"].values()) / next(row["us"][name] for name in titles if name in row["us"]))
    return found


def table(rows: Sequence[Row]) -> str:
    lines = [table_line(["Layers", "Count", "Geometric mean", "Worst case", "Under 0.9"]), "|---|--:|--:|--:|--:|"]
    found = shares(rows)
    for name, side in (("In the fit", False), ("Kept out of it", True)):
        own = [share for position, share in enumerate(found) if is_held_out(position) is side]
        figures = f"{statistics.geometric_mean(own):.3f}", f"{min(own):.2f}", sum(share < 0.9 for share in own)
        lines.append(table_line([name, len(own), *figures]))
    return "\n".join(lines)
