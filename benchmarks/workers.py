"""Spread the jobs over processes, since building plans takes far longer than timing them."""

import multiprocessing
import queue
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from .cases import jobs
from .report import Row


def measure(groups: tuple[str, ...], pending: Any, finished: Any, all_built: Any, gpu: Any) -> None:
    """In a process of its own. The processes build together, and then time one at a time.

    Each job's index and rows go to `finished` as soon as they are known. A job that fails sends nothing.
    """
    built, cases = {}, jobs(groups)
    try:
        from .measure import Measurement, warm_up  # needs the optional cuDNN frontend

        warm_up()
        while True:
            index = pending.get_nowait()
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
                finished.put((index, measurement.rows()))
            except Exception:
                traceback.print_exc()
            torch.cuda.empty_cache()


def measure_all(
    groups: tuple[str, ...], processes: int, save: Callable[[list[Row]], None]
) -> tuple[list[Row], list[str]]:
    """The rows, and the names of the cases that failed. `save` is given the rows so far, whenever there are more."""
    cases, context = jobs(groups), multiprocessing.get_context("spawn")
    processes, found, rows = min(processes, len(cases)), dict[int, list[Row]](), list[Row]()
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        pending, finished = manager.Queue(), manager.Queue()
        for index in range(len(cases)):
            pending.put(index)
        shared = (groups, pending, finished, manager.Barrier(processes), manager.Lock())
        futures = [pool.submit(measure, *shared) for _ in range(processes)]
        for future in futures:
            future.add_done_callback(lambda _: finished.put(None))
        for _ in futures:
            for index, new_rows in iter(finished.get, None):
                found[index] = new_rows
                rows = [row for job in sorted(found) for row in found[job] if row["group"] in groups]
                save(rows)
        for future in futures:
            future.result()
    return rows, [f"{job[0].group} {job[0].name}" for index, job in enumerate(cases) if index not in found]
