"""Spread the jobs over processes, since building plans takes far longer than timing them."""

import multiprocessing
import queue
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from .cases import jobs
from .report import Row


def measure(groups: tuple[str, ...], pending: Any, all_built: Any, gpu: Any) -> dict[int, list[Row] | None]:
    """In a process of its own. The processes build together, and then time one at a time. A failure gives None."""
    built, rows, cases = {}, dict[int, list[Row] | None](), jobs(groups)
    try:
        from .measure import Measurement, warm_up  # needs the optional cuDNN frontend

        warm_up()
        while True:
            rows[index := pending.get_nowait()] = None
            try:
                built[index] = Measurement(cases[index])
            except Exception:
                traceback.print_exc()
    except queue.Empty:
        torch.cuda.empty_cache()
    finally:
        all_built.wait()
    for index, measurement in built.items():
        with gpu:
            try:
                rows[index] = measurement.rows()
            except Exception:
                traceback.print_exc()
            torch.cuda.empty_cache()
    return rows


def measure_all(groups: tuple[str, ...], processes: int) -> tuple[list[Row], list[str]]:
    """The rows, and the names of the cases that failed."""
    cases, context = jobs(groups), multiprocessing.get_context("spawn")
    processes = min(processes, len(cases))
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        pending = manager.Queue()
        for index in range(len(cases)):
            pending.put(index)
        shared = (groups, pending, manager.Barrier(processes), manager.Lock())
        futures = [pool.submit(measure, *shared) for _ in range(processes)]
        found = dict(sorted(item for future in futures for item in future.result().items()))
    rows = [row for index in found for row in found[index] or () if row["group"] in groups]
    return rows, [f"{cases[index][0].group} {cases[index][0].name}" for index in found if found[index] is None]
