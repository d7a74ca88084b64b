"""A process for each side. They build together, and are then timed one at a time."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from .inference import InferenceSide
from .sides import Job
from .training import TrainingSide

_PEER_COMPILE_THREADS = "4"  # each process would otherwise start one for every core
_ANSWER_SECONDS = 120  # so that a kernel that hangs costs one row
_EXIT_SECONDS = 20


class WorkerError(Exception):
    pass


def _serve(job: Job, threads: int, pipe: Connection) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", _PEER_COMPILE_THREADS)
    torch.set_num_threads(threads)
    try:
        with torch.no_grad():
            start = time.monotonic()
            side = TrainingSide(job) if job.train else InferenceSide(job)
            pipe.send({"build_seconds": round(time.monotonic() - start)})
            while method := pipe.recv():
                pipe.send(getattr(side, method)())
    except EOFError:
        return
    except Exception:
        pipe.send(WorkerError(traceback.format_exc()))


class Worker:
    def __init__(self, job: Job, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, (self.pipe, theirs) = job, context.Pipe()
        self.process = context.Process(target=_serve, args=(job, threads, theirs))
        self.process.start()
        self.is_stopped = False
        theirs.close()

    def call(self, method: str, seconds: float | None = _ANSWER_SECONDS) -> Any:
        """One of `Side`'s."""
        self.pipe.send(method)
        return self.answer(seconds)

    def answer(self, seconds: float | None = _ANSWER_SECONDS) -> Any:
        try:
            if not self.pipe.poll(seconds):
                raise WorkerError(f"it did not answer within {seconds} seconds")
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerError("its process died") from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer


def started(jobs: Sequence[Job]) -> list[Worker]:
    """They share out torch's threads, which wait for each other by spinning and so must not outnumber the cores."""
    return [Worker(job, threads=max(1, torch.get_num_threads() // len(jobs))) for job in jobs]


def stop(workers: Sequence[Worker]) -> None:
    """End them all at once, and wait until they have let go of the GPU."""
    for worker in workers:
        worker.is_stopped = True
        worker.process.kill()
    for worker in workers:
        worker.process.join(_EXIT_SECONDS)


def running(workers: Sequence[Worker]) -> list[Worker]:
    return [worker for worker in workers if not worker.is_stopped]


def as_built(workers: Sequence[Worker], seconds: float | None) -> Iterator[Worker]:
    """Each worker once it has something to say, until the time is up."""
    pending, start = {id(worker.pipe): worker for worker in workers}, time.monotonic()
    while pending:
        left = None if seconds is None else max(0, start + seconds - time.monotonic())
        if not (ready := wait([worker.pipe for worker in pending.values()], left)):
            return
        yield from (pending.pop(id(pipe)) for pipe in ready)
