"""Make a bundle, which runs with no compiling, of a graph's or a plan's JSON or of a torch.export file."""

import argparse
import zipfile
from pathlib import Path

import torch

from ...layouts.errors import BadParamError
from ...ops.program.device import TARGETS
from .. import pytorch
from ..core.handle import Handle
from ..execution.plan import ExecutionPlan, ExecutionPlanBuilder
from ..planning.graph import OperationGraphBuilder
from ..storage import document
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="JSON, or a .pt2 file that you trust, since torch unpickles it")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", required=True, help="where to save the bundle")
    common.add_force(parser)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--target", choices=TARGETS, help="a GPU that need not be present")
    common.add_device(place)
    parser.add_argument("--batch", type=common.integers, metavar="LOW,HIGH", help="the batch sizes of a model")
    parser.add_argument("--tune", action="store_true", help="time the candidates, which needs the device")
    parser.add_argument("--no-tf32", action="store_true", help="keep fp32 products exact")


def run(options: argparse.Namespace) -> int:
    common.check_output(options.output, options.force)
    handle = Handle.for_target(options.target) if options.target else Handle(options.device)
    with common.tf32(not options.no_tf32):
        if options.file.suffix == ".pt2" or zipfile.is_zipfile(options.file):
            _compile_model(options, handle)
        elif options.batch:
            raise BadParamError(
                f"--batch is for a torch.export file, and {options.file} is none; a graph's JSON has fixed sizes"
            )
        else:
            plan = document.load(options.file, lambda text: _plan_of(text, handle, options.tune))
            plan.save(options.output, options.force)
    print(f"Wrote {options.output}, for {handle.description.name}")
    return 0


def _plan_of(text: bytes, handle: Handle, tune: bool) -> ExecutionPlan:
    """A plan's JSON keeps its choices, unless they are to be tuned."""
    content = document.content_of(document.parse(text, "the graph"), "the graph", "graph", "plan")
    if content["format"] == "tridnn.plan" and not tune:
        return ExecutionPlanBuilder().set_handle(handle).load_from_json(text)
    return OperationGraphBuilder().set_handle(handle).load_from_json(text).plan(tune)


def _compile_model(options: argparse.Namespace, handle: Handle) -> None:
    from torch.export.passes import move_to_device_pass  # it takes seconds to import

    try:
        program = torch.export.load(options.file)
    except Exception as error:  # its readers raise many kinds
        raise BadParamError(f"{options.file}: torch.export cannot load it: {str(error).splitlines()[0]}") from None
    if not program.example_inputs:
        raise BadParamError(f"{options.file}: it has no example inputs, from which a bundle takes its shapes")
    args, kwargs = program.example_inputs
    device = torch.device("cpu") if handle.target else handle.device
    args, kwargs = torch.fx.node.map_aggregate((args, kwargs), lambda x: x.to("meta") if torch.is_tensor(x) else x)
    model = move_to_device_pass(program, device).module()
    pytorch.export(
        model, args, options.output, handle.target, options.batch, options.tune, options.force, kwargs=kwargs
    )
