"""Find a saved graph's fastest plan, remember it in the cache folder, and save it if asked."""

import argparse
from pathlib import Path

from ...ops.engine.notes import NumericalNote
from ..core.handle import Handle
from ..planning.find import time_sorted_plan
from ..planning.graph import OperationGraphBuilder
from ..search.errata import load_errata
from ..storage import document
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the JSON of a graph or a plan")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to save the plan")
    common.add_force(parser)
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="stop searching after this long")
    parser.add_argument("--allow", action="append", choices=("winograd", "fft"), default=[], help="try it too")
    parser.add_argument("--no-tf32", action="store_true", help="keep fp32 products exact")
    parser.add_argument("--errata", type=Path, metavar="FILE", help="rules that block engines")
    common.add_workspace_limit(parser)
    common.add_device(parser)


def run(options: argparse.Namespace) -> int:
    graph = document.load(options.file, OperationGraphBuilder().set_handle(Handle(options.device)).load_from_json)
    if options.output:
        common.check_output(options.output, options.force)
    allow = [NumericalNote[name.upper()] for name in options.allow]
    errata = load_errata(options.errata)
    with common.tf32(not options.no_tf32):
        limit, budget = options.workspace_limit, options.budget
        config = graph.config(tune=True, allow=allow, reject=errata, workspace_limit=limit, budget=budget)
    (plan,) = time_sorted_plan([config])
    print(f"{config.describe()}\n{plan.execution_time:.4f} ms, workspace {plan.workspace_size} bytes")
    print(f"on {graph.handle.describe()}")
    if options.output:
        common.write_output(options.output, plan.json_representation.encode())
    return 0
