"""Fit the rates to saved timings, and judge the first choices by them. Neither needs a GPU."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import softmax

import tridnn.frontend as fe
from tridnn.ops.convolution.depthwise import cost as depthwise_cost
from tridnn.ops.convolution.depthwise import plan as depthwise_plan
from tridnn.ops.convolution.hopper_wgrad import cost as wgrad_cost
from tridnn.ops.convolution.hopper_wgrad import plan as wgrad_plan
from tridnn.ops.gemm.hopper import config, cost, plan
from tridnn.ops.passes.group import Group
from tridnn.ops.program.device import Device

from ..report import Row, spread_table
from .layers import cases, is_held_out
from .timings import FITTED, choices_of, group_of, title

_COMMON_ERROR = 0.7  # the share that is forgiven of an error in all of a layer's configs, which changes no ranking
_SMALL_ERROR = 0.05  # beyond which an error counts in proportion, and not by its square
_NEAR_TIE = 0.015  # within which two estimates both have a chance to be chosen
_REGRET_WEIGHT = 1.5  # of the time that a layer's first choice loses, beside the errors of its estimates
_STIFFNESS = 0.1  # with which a rate keeps its value, so that one which these layers do not show stays as it is

Estimate = Callable[[], float]
"""Gives one config's time at the rates of the moment."""


class Model(NamedTuple):
    """One engine's cost model: the module with its `RATES`, and the estimate for a group, some knobs and a GPU."""

    module: ModuleType
    estimate: Callable[[Group, list[int], Device], Estimate]


def _hopper(group: Group, knobs: list[int], device: Device) -> Estimate:
    planned = plan.plan_kernel(group, config.Config(*knobs), device)
    return lambda: cost.microseconds(planned)[-1]


def _wgrad(group: Group, knobs: list[int], device: Device) -> Estimate:
    planned = wgrad_plan.plan_kernel(group, wgrad_plan.Config(*knobs), device)
    return functools.partial(wgrad_cost.microseconds, planned)


def _depthwise(group: Group, knobs: list[int], device: Device) -> Estimate:
    return functools.partial(depthwise_cost.microseconds, group, depthwise_plan.Config(*knobs), device)


_MODELS = (Model(cost, _hopper), Model(wgrad_cost, _wgrad), Model(depthwise_cost, _depthwise))
MODELS = dict(zip(FITTED, _MODELS, strict=True))


def _timed(rows: Sequence[Row], engine: str) -> list[tuple[list[Estimate], NDArray[np.float64]]]:
    """For each layer of the fit, the estimates of an engine's configs and the logarithms of their times.

    The best config of an engine that is not fitted is among them, since the two engines' estimates are compared.
    """
    known, found = cases(), []
    for row in (row for position, row in enumerate(rows) if not is_held_out(position)):
        handle, estimates = fe.Handle.for_target(row["target"]), dict[str, Estimate]()
        group = group_of(known[row["case"]], handle)
        for name in row["us"]:
            if name.split()[0] == engine:
                knobs = list(map(int, name.split()[1:]))
                estimates[name] = MODELS[engine].estimate(group.for_bucket, knobs, handle.description)
        for choice in choices_of(group, handle) if estimates else ():
            if choice.engine.name not in FITTED and title(choice) in row["us"]:
                estimates[title(choice)] = functools.partial(float, choice.microseconds)
        if estimates:
            found.append((list(estimates.values()), np.log([row["us"][name] for name in estimates])))
    return found


def fitted(rows: Sequence[Row], engine: str, names: Sequence[str]) -> Any:
    """The rates with those values for these names that explain the timings best, from the present ones on.

    Configs near a layer's best count most.
    """
    layers, module = _timed(rows, engine), MODELS[engine].module
    start = module.RATES

    def rates_at(steps: NDArray[np.float64]) -> Any:
        pairs = zip(names, np.exp(steps), strict=True)
        return start._replace(**{name: float(factor) * getattr(start, name) for name, factor in pairs})

    def errors(steps: NDArray[np.float64]) -> NDArray[np.float64]:
        found = [_STIFFNESS * steps]
        with mock.patch.object(module, "RATES", rates_at(steps)):
            for estimates, measured in layers:
                estimated = np.log([estimate() for estimate in estimates])
                error = estimated - measured
                weights = np.exp(2 * (measured.min() - measured))
                found.append(weights * (error - _COMMON_ERROR * np.average(error, weights=weights)))
                regret = softmax(-estimated / _NEAR_TIE) @ (measured - measured.min())
                found.append(np.array([_REGRET_WEIGHT * regret]))
        return np.concatenate(found)

    best = least_squares(errors, np.zeros(len(names)), loss="soft_l1", f_scale=_SMALL_ERROR, ftol=1e-3)
    return start._make(float(f"{rate:.3g}") for rate in rates_at(best.x))


def all_fitted(rows: Sequence[Row], only: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Each engine with its rates, which hold for the engines after it. The wgrad model builds on the first one.

    If `only` names some rates, the others keep their values.
    """
    with contextlib.ExitStack() as stack:
        for engine, model in MODELS.items():
            if names := [name for name in model.module.RATES._fields if name in only or not only]:
                yield engine, stack.enter_context(mock.patch.object(model.module, "RATES", fitted(rows, engine, names)))


def shares(rows: Sequence[Row]) -> list[float]:
    """For each layer, its best time over that of the first choice. One that was not timed gives way to the next."""
    known, found = cases(), []
    for row in rows:
        handle = fe.Handle.for_target(row["target"])
        titles = map(title, choices_of(group_of(known[row["case"]], handle), handle))
        found.append(min(row["us"].values()) / next(row["us"][name] for name in titles if name in row["us"]))
    return found


def table(rows: Sequence[Row]) -> str:
    sides: dict[str, list[float]] = {"In the fit": [], "Kept out of it": []}
    for position, share in enumerate(shares(rows)):
        sides["Kept out of it" if is_held_out(position) else "In the fit"].append(share)
    return spread_table(sides, digits=3)
