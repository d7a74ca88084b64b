"""Spread the jobs over processes, since building plans takes far longer than timing them."""

import argparse
import importlib.util
import multiprocessing
import os
import queue
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from . import saving
from .case import Case
from .report import Row

Jobs = Callable[[], list[list[Case]]]
"""Gives the same jobs in every process."""


def measure(jobs: Jobs, tune: bool, pending: Any, finished: Any, all_built: Any, gpu: Any) -> None:
    """In a process of its own. The processes build together, and then time one at a time.

    Each job's index and rows go to `finished` as soon as they are known. A job that fails sends nothing.
    """
    built, cases = {}, jobs()
    try:
        from .measure import Measurement, warm_up  # needs the optional cuDNN frontend

        warm_up()
        while True:
            index = pending.get_nowait()
            try:
                built[index] = Measurement(cases[index], tune)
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
    jobs: Jobs, groups: Collection[str], tune: bool, processes: int, save: Callable[[list[Row]], None]
) -> tuple[list[Row], list[str]]:
    """The rows, and the names of the cases that failed. `save` is given the rows so far, whenever there are more."""
    cases, context = jobs(), multiprocessing.get_context("spawn")
    processes, found, rows = min(processes, len(cases)), dict[int, list[Row]](), list[Row]()
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        pending, finished = manager.Queue(), manager.Queue()
        for index in range(len(cases)):
            pending.put(index)
        shared = (jobs, tune, pending, finished, manager.Barrier(processes), manager.Lock())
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


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that build plans")
    saving.add_output(parser)


def measure_and_save(
    options: argparse.Namespace, jobs: Jobs, groups: Collection[str], tables: Callable[[Sequence[Row]], str], tune: bool
) -> None:
    """A command's work, given its `add_options`. It ends the process with an error if any case fails."""
    if importlib.util.find_spec("cudnn") is None:
        sys.exit('The benchmark needs nvidia-cudnn-frontend: pip install ".[benchmark]"')
    output = saving.output_path(options)
    print(f"Saving each row to {output}", flush=True)
    rows, failed = measure_all(jobs, groups, tune, max(1, options.jobs), lambda rows: saving.write(output, rows=rows))
    if rows:
        print(tables(rows))
        saving.save(output, rows=rows)
    if failed:
        sys.exit(f"These cases failed: {'; '.join(failed)}")
