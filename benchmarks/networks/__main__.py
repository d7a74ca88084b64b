"""Check and time torchvision's networks on tridnn, beside torch.compile with freezing and channels-last."""

import argparse
import contextlib
import datetime
import importlib.util
import itertools
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

import tridnn.frontend as fe

from .agreement import agreement, photographs_in
from .sides import INT8_SIDES, OURS, PEER, Job
from .workers import Worker, WorkerError, as_built

PARTS = {
    "fp16": "tridnn's backend",
    "peer": "torch.compile's own",
    "int8": "ResNet-50 in int8, at the largest batch",
    "agreement": "pretrained ResNet-18 in int8x32, which needs --weights and --photographs",
}
INT8_MODEL = "resnet50"
_ROUNDS = 3


class Results:
    """Each is printed and saved as soon as it is known."""

    def __init__(self, path: Path, machine: dict[str, Any]) -> None:
        self._path, self._rows = path, dict[Job, dict[str, Any]]()
        self._document = dict(machine)
        self.has_failures = False

    def add(self, key: Job | str, line: str, **facts: Any) -> None:
        print(f"{key}: {line}", flush=True)
        if isinstance(key, Job):
            self._rows.setdefault(key, {"model": key.model, "batch": key.batch, "side": key.side}).update(facts)
        else:
            self._document[key] = facts
        self._path.write_text(json.dumps({**self._document, "rows": list(self._rows.values())}, indent=1) + "\n")

    def check(self, job: Job, facts: dict[str, Any]) -> None:
        line = f"error {facts['error']:.2g} against float32, where its yardstick has {facts['yardstick_error']:.2g}"
        if "convolutions" in facts:
            line += f"; {facts['convolutions_on_tridnn']} of {facts['convolutions']} convolutions on tridnn"
        self.add(job, ("right, " if facts["is_right"] else "WRONG, ") + line, **facts)
        self.has_failures |= not facts["is_right"]

    def fail(self, job: Job, reason: str) -> None:
        self.add(job, f"FAILED: {reason}", failure=reason.strip().splitlines()[-1])
        self.has_failures = True

    @contextlib.contextmanager
    def failures_of(self, worker: Worker) -> Iterator[None]:
        try:
            yield
        except (WorkerError, BrokenPipeError) as error:
            self.fail(worker.job, str(error))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    add, parts = parser.add_argument, "; ".join(f"{name}: {meaning}" for name, meaning in PARTS.items())
    add("--parts", nargs="+", choices=PARTS, default=["fp16", "peer", "int8"], help=parts)
    add("--models", nargs="+", default=[INT8_MODEL, "mobilenet_v2", "convnext_tiny"], help="torchvision's names")
    add("--batches", nargs="+", type=int, default=[128, 1])
    add("--size", type=int, default=224, help="the images' height and width")
    add("--tune", action="store_true", help="after the untuned plans, tune and time again")
    add("--peer-mode", choices=["default", "max-autotune-no-cudagraphs"], default="default")
    add("--build-limit", type=float, metavar="SECONDS", help="then give up on the unfinished, and time the others")
    add("--weights", type=Path, help="ResNet-18's, as safetensors with torchvision's names")
    add("--photographs", type=Path, metavar="FOLDER")
    add("--device", default="cuda", help="on cpu, tridnn runs its evaluator, whose times mean nothing")
    add("--output", type=Path, help="where to save (default: a new file in benchmarks/results)")
    options = parser.parse_args()
    if "agreement" in options.parts:
        if not (options.weights and options.weights.is_file()):
            parser.error("the agreement needs --weights, naming a file")
        if not (options.photographs and len(photographs_in(options.photographs)) > 1):
            parser.error("the agreement needs --photographs, naming a folder with two or more")
    if min(options.batches) < 1:
        parser.error("--batches must be positive")
    if options.output and options.output.exists():
        parser.error(f"{options.output} exists")
    return options


def jobs_for(options: argparse.Namespace) -> Iterator[Job]:
    for model, batch in itertools.product(dict.fromkeys(options.models), dict.fromkeys(options.batches)):
        sides = [OURS] * ("fp16" in options.parts) + [PEER] * ("peer" in options.parts)
        if "int8" in options.parts and (model, batch) == (INT8_MODEL, max(options.batches)):
            sides += INT8_SIDES
        yield from (Job(model, batch, s, options.size, options.device, options.tune, options.peer_mode) for s in sides)


def build(workers: Sequence[Worker], seconds: float | None, results: Results) -> list[Worker]:
    """Those that are built in time. The others are stopped, so that they disturb no timing."""
    heard, built = set(), set()
    for worker in as_built(workers, seconds):
        heard.add(worker)
        with results.failures_of(worker):
            results.check(worker.job, worker.answer())
            built.add(worker)
    for worker in set(workers) - built:
        worker.stop()
        if worker not in heard:
            results.fail(worker.job, f"it was not built within {seconds} seconds")
    return [worker for worker in workers if worker in built]


def time_in_turns(workers: Sequence[Worker], results: Results, tuned: bool) -> None:
    """The sides of one network and batch. fp16 is compared with the peer, and int8 with fp16."""
    rounds: dict[str, list[float]] = {}
    for worker in [*workers] * _ROUNDS:
        with results.failures_of(worker):
            taken = worker.call("time")
            rounds.setdefault(worker.job.side, []).append(taken)
    times = {side: statistics.median(found) for side, found in rounds.items()}
    for job in (worker.job for worker in workers if worker.job.side in times):
        line, facts = f"{times[job.side]:.1f} us", {"us": round(times[job.side], 1)}
        if job.side != PEER and (other := PEER if job.side == OURS else OURS) in times:
            facts["ratio"] = round(times[other] / times[job.side], 3)
            line += f"{', tuned' * tuned}, {facts['ratio']:.2f} times as fast as {other}"
        results.add(job, line, **{f"tuned_{name}" if tuned else name: value for name, value in facts.items()})


def tune(workers: Sequence[Worker], results: Results) -> list[Worker]:
    """Those that come through it."""
    tuned = []
    for worker in workers:
        with results.failures_of(worker):
            if worker.job.side != PEER:
                results.check(worker.job, worker.call("tune"))
            tuned.append(worker)
    return tuned


def measure(options: argparse.Namespace, results: Results) -> None:
    workers = [Worker(job) for job in jobs_for(options)]
    try:
        ready = build(workers, options.build_limit, results)
        cases = [list(sides) for _, sides in itertools.groupby(ready, lambda w: (w.job.model, w.job.batch))]
        for sides in cases:
            time_in_turns(sides, results, tuned=False)
        for sides in cases * options.tune:
            time_in_turns(tune(sides, results), results, tuned=True)
    finally:
        for worker in workers:
            worker.stop()


def main() -> None:
    options = parse_options()
    if importlib.util.find_spec("torchvision") is None:
        sys.exit('The benchmark needs torchvision: pip install ".[benchmark]"')
    try:
        machine = {"device": fe.Handle(options.device).describe(), "cudnn": torch.backends.cudnn.version()}
    except fe.Error as error:
        sys.exit(f"The benchmark cannot run: {error}")
    machine |= {"torch": torch.__version__, "triton": triton.__version__, "peer_mode": options.peer_mode}
    name = f"networks-{datetime.datetime.now():%Y%m%d-%H%M%S}.json"
    output = options.output or Path(__file__).parents[1] / "results" / name
    output.parent.mkdir(parents=True, exist_ok=True)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)

    results = Results(output, machine | {"size": options.size})
    measure(options, results)
    if "agreement" in options.parts:
        found = agreement(options.weights, options.photographs, options.device)
        results.add("agreement", f"{found['agreeing']} of {found['crops']} crops keep their top class", **found)
    print(f"Saved to {output}")
    sys.exit(int(results.has_failures))


if __name__ == "__main__":
    main()
