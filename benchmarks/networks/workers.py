"""A process for each side. They build together, and are then timed one at a time."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from .sides import Job, Side

_PEER_COMPILE_THREADS = "4"  # each process would otherwise start one for every core


class WorkerError(Exception):
    pass


def _serve(job: Job, pipe: Connection) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", _PEER_COMPILE_THREADS)
    torch.set_num_threads(2)
    try:
        with torch.no_grad():
            side = Side(job)
            pipe.send(side.facts)
            while method := pipe.recv():
                pipe.send(getattr(side, method)())
    except Exception:
        pipe.send(WorkerError(traceback.format_exc()))


class Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, (self.pipe, theirs) = job, context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs))
        self._process.start()
        theirs.close()

    def call(self, method: str) -> Any:
        """One of `Side`'s."""
        self.pipe.send(method)
        return self.answer()

    def answer(self) -> Any:
        try:
            answer = self.pipe.recv()
        except EOFError:
            raise WorkerError("its process died") from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def stop(self) -> None:
        self._process.terminate()
        self._process.join()


def as_built(workers: Sequence[Worker], seconds: float | None) -> Iterator[Worker]:
    """Each worker once it has something to say, until the time is up."""
    pending, start = {id(worker.pipe): worker for worker in workers}, time.monotonic()
    while pending:
        left = None if seconds is None else max(0, start + seconds - time.monotonic())
        if not (ready := wait([worker.pipe for worker in pending.values()], left)):
            return
        yield from (pending.pop(id(pipe)) for pipe in ready)
