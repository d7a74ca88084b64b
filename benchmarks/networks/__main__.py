"""Check and time whole networks on tridnn, called and replayed, beside torch.compile with freezing."""

import argparse
import contextlib
import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

import tridnn.frontend as fe

from .. import saving
from .agreement import PRETRAINED, agreement, photographs_in
from .catalog import NETWORKS, TRAINED, network
from .report import tables
from .sides import INT8_SIDES, OURS, PEER, Job
from .workers import Worker, WorkerError, as_built, running, started, stop

SIDES = {OURS: [OURS], PEER: [PEER], "int8": list(INT8_SIDES)}
_ROUNDS = 3
_FAILURE_CHARACTERS = 3000


class Results:
    """Each is printed and saved as soon as it is known."""

    def __init__(self, path: Path, machine: dict[str, Any], jobs: Sequence[Job]) -> None:
        self.path, self._document, self._start = path, dict(machine), time.monotonic()
        self.rows: dict[Job, dict[str, Any]] = {j: {"model": j.model, "batch": j.batch, "side": j.side} for j in jobs}
        self.has_failures = False

    def add(self, key: Job | str, line: str, **facts: Any) -> None:
        print(f"{time.monotonic() - self._start:4.0f} s  {key}: {line}", flush=True)
        if isinstance(key, Job):
            self.rows[key].update(facts)
        else:
            self._document[key] = facts
        saving.replace(self.path, {**self._document, "rows": list(self.rows.values())})

    def check(self, job: Job, facts: dict[str, Any]) -> None:
        line = f"error {facts['error']:.2g}, where its yardstick has {facts['yardstick_error']:.2g}"
        if "left_to_torch" in facts:
            line += f"; {facts['plans']} plan(s), {len(facts['left_to_torch'])} operator(s) left to torch"
        if "peak_mib" in facts:
            line += f"; a peak of {facts['peak_mib']:,} MiB"
        if "dense_convolutions" in facts:
            line += f"; {facts['plans']} plan(s), {len(facts['left_in_float'])} layer(s) left in float"
            line += (
                f", {facts['dense_convolutions_in_int8']} of {facts['dense_convolutions']} dense convolutions in int8"
            )
        self.add(job, ("right, " if facts["is_right"] else "WRONG, ") + line, **facts)
        self.has_failures |= not facts["is_right"]

    def fail(self, job: Job, reason: str) -> None:
        self.add(job, f"FAILED: {reason}", failure=reason.strip()[-_FAILURE_CHARACTERS:])
        self.has_failures = True

    @contextlib.contextmanager
    def failures_of(self, worker: Worker) -> Iterator[None]:
        try:
            yield
        except (WorkerError, OSError) as error:
            stop([worker])
            self.fail(worker.job, str(error))


def network_and_batches(text: str) -> list[tuple[str, int]]:
    name, _, batch = text.partition(":")
    if batch and not (batch.isdecimal() and int(batch) > 0):
        raise argparse.ArgumentTypeError(f"the batch of {name} is {batch!r}, expected a positive integer")
    return [(name, size) for size in ([int(batch)] if batch else network(name).batches)]


def photographs(folder: str) -> list[Path]:
    if not (paths := photographs_in(Path(folder))):
        raise argparse.ArgumentTypeError(f"{folder} is not a folder with JPEG or PNG files")
    return paths


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    add, names = parser.add_argument, f"by default {', '.join(NETWORKS)}; other names are torchvision's"
    add("--networks", nargs="+", type=network_and_batches, metavar="NAME[:BATCH]", help=names)
    add("--sides", nargs="+", choices=SIDES, default=[OURS, PEER], help="int8 is a side for each layout")
    add("--train", action="store_true", help=f"both passes under bf16 autocast, by default of {', '.join(TRAINED)}")
    add("--profile", action="store_true", help="save tridnn's kernels and their times, in fp16 and in int8")
    add("--size", type=int, help="the images' height and width, in the place of each network's own")
    add("--tune", action="store_true", help="after the untuned plans, tune and time again")
    add("--peer-mode", choices=["default", "max-autotune-no-cudagraphs"], default="default")
    add("--build-limit", type=float, default=600, metavar="SECONDS", help="then time those that are built")
    add("--agreement", choices=PRETRAINED, help="time nothing, and compare this network in int8x32 with float")
    add("--weights", type=Path, help="the agreement's, as safetensors with torchvision's names")
    add("--calibration", type=photographs, metavar="FOLDER", help="the photographs that the agreement calibrates on")
    add("--photographs", type=photographs, metavar="FOLDER", help="the photographs that the agreement compares on")
    add("--device", default="cuda", help="on cpu, tridnn runs its evaluator, whose times mean nothing")
    saving.add_output(parser)
    options = parser.parse_args()
    options.networks = options.networks or list(map(network_and_batches, TRAINED if options.train else NETWORKS))
    if options.train and (options.tune or "int8" in options.sides):
        parser.error("--train goes with neither --tune nor the int8 sides")
    if options.agreement:
        if not (options.weights and options.weights.is_file()):
            parser.error("the agreement needs --weights, naming a file")
        if not (options.calibration and options.photographs):
            parser.error("the agreement needs --calibration and --photographs, each naming a folder")
        seen = {path.read_bytes() for path in options.calibration}
        if shared := [path.name for path in options.photographs if path.read_bytes() in seen]:
            parser.error(f"both folders hold {', '.join(shared)}, expected no photograph in common")
    return options


def jobs_for(options: argparse.Namespace) -> Iterator[Job]:
    cases = dict.fromkeys(itertools.chain.from_iterable(options.networks))
    sides = [side for name in SIDES if name in options.sides for side in SIDES[name]]
    for (model, batch), side in itertools.product(cases, sides):
        yield Job(model, batch, side, options.size, options.device, options.tune, options.peer_mode, options.train)


def build(workers: Sequence[Worker], seconds: float, results: Results) -> None:
    """Those that are not built in time are stopped, so that they disturb no timing."""
    late = list(workers)
    for worker in as_built(workers, seconds):
        late.remove(worker)
        with results.failures_of(worker):
            results.add(worker.job, "built", **worker.answer())
    stop(late)
    for worker in late:
        results.fail(worker.job, f"it was not built within {seconds:g} seconds")


def in_turns(workers: Sequence[Worker], method: str, results: Results) -> dict[Job, Any]:
    """The answers of those that come through a call of one of `Side`'s methods."""
    answers = {}
    for worker in running(workers):
        with results.failures_of(worker):
            answers[worker.job] = worker.call(method)
    return answers


def time_in_turns(workers: Sequence[Worker], results: Results, tuned: bool) -> None:
    """The sides of one network and batch. fp16 is compared with the peer, and int8 with fp16."""
    rounds = [in_turns(workers, "time", results) for _ in range(_ROUNDS)]
    times = {
        job.side: {key: round(statistics.median(found[job][key] for found in rounds), 1) for key in last}
        for job, last in rounds[-1].items()
    }
    for job in rounds[-1]:
        facts = dict(times[job.side])
        line = f"{facts['called_us']} us called, {facts['us']} us replayed{', tuned' * tuned}"
        if job.side != PEER and (other := PEER if job.side == OURS else OURS) in times:
            facts["called_ratio"] = round(times[other]["called_us"] / facts["called_us"], 3)
            facts["ratio"] = round(times[other]["us"] / facts["us"], 3)
            line += f": {facts['called_ratio']:.2f} and {facts['ratio']:.2f} times as fast as {other}"
        if job.side in INT8_SIDES:
            facts["images_per_second"] = round(job.batch * 1e6 / facts["us"])
            line += f"; {facts['images_per_second']:,} images a second"
        results.add(job, line, **{f"tuned_{name}" if tuned else name: value for name, value in facts.items()})
    in_turns(workers, "release", results)


def tune(workers: Sequence[Worker], results: Results) -> None:
    for worker in running(workers):
        if worker.job.side != PEER:
            with results.failures_of(worker):
                results.check(worker.job, worker.call("tune", seconds=None))


def profile(workers: Sequence[Worker], results: Results) -> None:
    """It comes after all timing, since a profiler that has once run slows its process's launches."""
    # The profiler is slow to start, so all take a first profile together, which is thrown away.
    for worker in running(workers):
        with results.failures_of(worker):
            worker.pipe.send("profile")
    for worker in running(workers):
        with results.failures_of(worker):
            worker.answer()
    for worker in running(workers):
        job = worker.job
        path = results.path.with_name(f"{results.path.stem}-{job.model}-{job.batch}-{job.side.replace(' ', '-')}.txt")
        with results.failures_of(worker):
            kernels = worker.call("profile")
            with path.open("x") as file:
                file.write(kernels)
            results.add(job, f"profile in {path.name}", profile=path.name)


def measure(jobs: Sequence[Job], options: argparse.Namespace, results: Results) -> None:
    workers = started(jobs)
    try:
        build(workers, options.build_limit, results)
        cases = [list(sides) for _, sides in itertools.groupby(workers, lambda w: (w.job.model, w.job.batch))]
        for sides in cases:
            for job, facts in in_turns(sides, "check", results).items():
                results.check(job, facts)
            time_in_turns(sides, results, tuned=False)
        for sides in cases * options.tune:
            tune(sides, results)
            time_in_turns(sides, results, tuned=True)
        if options.profile:
            profile([worker for worker in workers if worker.job.side != PEER], results)
    finally:
        stop(workers)


def main() -> None:
    options = parse_options()
    if importlib.util.find_spec("torchvision") is None:
        sys.exit('The benchmark needs torchvision: pip install ".[benchmark]"')
    try:
        machine = {"device": fe.Handle(options.device).describe(), "cudnn": torch.backends.cudnn.version()}
    except fe.Error as error:
        sys.exit(f"The benchmark cannot run: {error}")
    machine |= {"torch": torch.__version__, "triton": triton.__version__, "peer_mode": options.peer_mode}
    jobs = [] if options.agreement else list(jobs_for(options))
    output = saving.new_file(options.output, "networks-")
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)

    results = Results(output, machine | {"size": options.size, "train": options.train}, jobs)
    if options.agreement:
        found = agreement(options.agreement, options.weights, options.calibration, options.photographs, options.device)
        results.add("agreement", f"{found['agreeing']} of {found['crops']} crops keep their top class", **found)
    else:
        measure(jobs, options, results)
        print(f"\n{tables(list(results.rows.values()))}\n")
    print(f"Saved to {output}")
    sys.exit(int(results.has_failures))


if __name__ == "__main__":
    main()
