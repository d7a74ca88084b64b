"""Run the default plans with kernels from several Tritons, on a machine that has only one.

`compile` needs no GPU, and saves the kernels that the installed Triton makes for an H100. `run` checks the values of
each file's kernels, and times them in turns against the first file's.
"""

import argparse
import contextlib
import io
import json
import os
import re
import statistics
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

import tridnn.frontend as fe
from tridnn.frontend.commands import demo
from tridnn.frontend.search.timing import microseconds
from tridnn.ops.program.launch import Launch
from tridnn.ops.runtime import compiler, store
from tridnn.ops.runtime.binaries import Binary

from . import saving
from .case import BUFFER_SETS, Case, Data
from .cases import GROUPS, cases_of
from .ours import Ours

_GROUPS = ("fp16", "int8", "x32", "gradients", "fusions")
_CALLS, _REPLAYS = 3 * BUFFER_SETS, 15


def _name(case: Case) -> str:
    return f"{case.group}: {case.name}"


def _fingerprint(launches: Sequence[Launch]) -> str:
    """Changes if the launches no longer want the kernels that were compiled for them."""
    constants = [[getattr(value, "__qualname__", value) for value in launch.constants.values()] for launch in launches]
    return store.digest(repr((constants, [launch.describe() for launch in launches])))


def _cpu_seconds() -> float:
    """Of this process and of ptxas."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def compile_all(path: Path, groups: Sequence[str]) -> None:
    handle, plans = fe.Handle.for_target("h100"), {}
    configs = {"demo": demo.build(handle).config()}
    for case in cases_of(groups):
        configs[_name(case)] = Ours(case, handle).default_config()
    with tempfile.TemporaryDirectory() as cold, zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        os.environ.update(TRITON_CACHE_DIR=cold, TRIDNN_CACHE_DIR=cold)
        for name, config in configs.items():
            launches, start = config.program.launches, _cpu_seconds()
            binaries = [compiler.compile_launch(launch, handle.description) for launch in launches]
            seconds = round(_cpu_seconds() - start, 2)
            kernels = [_stored(binary, archive) for binary in binaries]
            plans[name] = {
                "tag": config.tag,
                "launches": _fingerprint(launches),
                "seconds": seconds,
                "kernels": kernels,
            }
            print(f"{seconds:6.2f} s  {name}", flush=True)
        archive.writestr("plans.json", json.dumps({"triton": triton.__version__, "groups": groups, "plans": plans}))


def _stored(binary: Binary, archive: zipfile.ZipFile) -> dict[str, Any]:
    """The launcher reads only the list of parameters from the PTX."""
    if (member := store.digest(binary.cubin)) not in archive.namelist():
        archive.writestr(member, binary.cubin)
    (header,) = re.findall(r"\.entry \w+\(.*?\)", binary.ptx, re.DOTALL)
    return asdict(replace(binary, ptx=header)) | {"cubin": member}


class Kernels:
    """A file that `compile_all` wrote."""

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        content = json.loads(self._archive.read("plans.json"))
        self.path, self.triton, self.groups, self.plans = path, content["triton"], content["groups"], content["plans"]

    def config(self, name: str, graph: fe.OperationGraph) -> fe.EngineConfig:
        return graph.config_from_tag(self.plans[name]["tag"])

    def in_place_of_the_compiler(self, name: str, config: fe.EngineConfig) -> contextlib.AbstractContextManager[Any]:
        launches, saved = config.program.launches, self.plans[name]
        if _fingerprint(launches) != saved["launches"]:
            sys.exit(f"{self.path} was made from other source, or for another GPU; compile it again")
        binaries = [Binary(**kernel | {"cubin": self._archive.read(kernel["cubin"])}) for kernel in saved["kernels"]]
        found = dict(zip(launches, binaries, strict=True))
        return mock.patch.object(compiler, "compile_launch", lambda launch, _: found[launch])


def _demo_is_right(kernels: Kernels) -> bool:
    config = kernels.config("demo", demo.build(fe.Handle()))
    with kernels.in_place_of_the_compiler("demo", config), contextlib.redirect_stdout(io.StringIO()):
        return demo.check(fe.ExecutionPlan(config))


def _measure(case: Case, files: Sequence[Kernels]) -> dict[str, Any]:
    ours, data, runs = Ours(case), Data(case), []
    for kernels in files:
        config = kernels.config(_name(case), ours.graph)
        with kernels.in_place_of_the_compiler(_name(case), config):
            runs.append(ours.runner(fe.ExecutionPlan(config), data)[0])
    return {
        "group": case.group,
        "case": case.name,
        "right": [data.is_right(run) for run in runs],
        "us": [round(taken, 2) for taken in microseconds(runs, torch.device("cuda"), _REPLAYS, _CALLS)],
        "compile_seconds": [kernels.plans[_name(case)]["seconds"] for kernels in files],
    }


def summary(tritons: Sequence[str], rows: Sequence[dict[str, Any]]) -> str:
    """Each Triton's speed as a share of the first one's, and its compile time as a multiple."""
    lines = [f"| Group | {' | '.join(f'Triton {version}' for version in tritons)} |", "|---|" + "--:|" * len(tritons)]
    for group in dict.fromkeys(row["group"] for row in rows):
        speeds = zip(*([row["us"][0] / us for us in row["us"]] for row in rows if row["group"] == group), strict=True)
        cells = [f"{statistics.geometric_mean(each):.3f} ({min(each):.2f})" for each in speeds]
        lines.append(f"| {GROUPS[group].split(',')[0]} | {' | '.join(cells)} |")
    totals = [sum(each) for each in zip(*(row["compile_seconds"] for row in rows), strict=True)]
    lines.append(f"| Compile time | {' | '.join(f'{total / totals[0]:.2f}' for total in totals)} |")
    return "\n".join(lines)


def run_all(paths: Sequence[Path], output: Path) -> None:
    files, rows = [Kernels(path) for path in paths], []
    if any(kernels.plans.keys() != files[0].plans.keys() for kernels in files):
        sys.exit("The files hold different cases; compile them with the same --groups.")
    tritons, demos = [kernels.triton for kernels in files], [_demo_is_right(kernels) for kernels in files]
    print(f"demo: {demos}")
    for case in cases_of(files[0].groups):
        rows.append(row := _measure(case, files))
        print(f"{_name(case)}: {row['us']}{'' if all(row['right']) else ', WRONG'}", flush=True)
        saving.write(output, kernels_from=tritons, demo_right=demos, rows=rows)
    print(f"\n{summary(tritons, rows)}\nSaved to {output}")
    if not all(demos) or not all(all(row["right"]) for row in rows):
        sys.exit("Some values were wrong.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tritons", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    compiling, running = commands.add_parser("compile"), commands.add_parser("run")
    compiling.add_argument("file", type=Path, help="a new .zip")
    compiling.add_argument("--groups", nargs="+", choices=GROUPS, default=list(_GROUPS))
    running.add_argument("files", type=Path, nargs="+")
    saving.add_output(running)
    options = parser.parse_args()
    if options.command == "run":
        run_all(options.files, saving.output_path(options))
    elif options.file.exists():
        sys.exit(f"{options.file} exists; remove it, or name another.")
    else:
        compile_all(options.file, options.groups)


if __name__ == "__main__":
    main()
