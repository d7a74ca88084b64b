"""Time the eight forward algorithms on one convolution."""

import argparse
import json

from ...layouts import DataType, fields
from ...layouts.algebra import packed_strides
from ...layouts.errors import BadParamError
from ...ops.convolution.descriptor import ConvolutionMode
from ..classic.algorithms import compare
from ..core.handle import Handle
from ..search.timing import SamplingTechnique
from ..symbolic.graph_builder import GraphBuilder
from ..symbolic.symbol import Symbol
from . import common

_TYPES = {
    "fp16": DataType.HALF,
    "bf16": DataType.BFLOAT16,
    "fp32": DataType.FLOAT,
    "fp64": DataType.DOUBLE,
    "int8": DataType.INT8,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-x", "--input", type=common.integers, required=True, metavar="N,C,H,W", help="1-D to 3-D")
    parser.add_argument("-w", "--filter", type=common.integers, required=True, metavar="K,C/G,R,S")
    for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)):
        parser.add_argument(f"--{name}", type=common.integers, default=[default], help="one number, or one per axis")
    parser.add_argument("--groups", type=int, help="checked against the channel counts, which decide")
    parser.add_argument("--flip", action="store_true", help="convolve, and do not cross-correlate")
    parser.add_argument("--dtype", choices=_TYPES, default="fp16")
    parser.add_argument("--layout", choices=("nhwc", "nchw", "x4", "x32"), default="nhwc")
    parser.add_argument("--tf32", action="store_true", help="let fp32 products use TF32")
    parser.add_argument("--tune", action="store_true", help="search each algorithm's knobs too")
    parser.add_argument("--json", action="store_true", help="print JSON in the place of the table")
    common.add_workspace_limit(parser)
    common.add_device(parser)


def run(options: argparse.Namespace) -> int:
    """Print the algorithms' times. The exit status is 1 if none ran."""
    handle = Handle(options.device)
    data_type = _TYPES[options.dtype]
    g = GraphBuilder(handle)
    x, w = (_declare(g, name, data_type, options) for name in ("input", "filter"))
    geometry = {}
    for name in ("stride", "padding", "dilation"):
        values = getattr(options, name)
        geometry[name] = values[0] if len(values) == 1 else values
    mode = ConvolutionMode.CONVOLUTION if options.flip else ConvolutionMode.CROSS_CORRELATION
    y = x.conv(w, groups=options.groups, mode=mode, **geometry).output(data_type)
    with common.tf32(options.tf32):
        table = compare(g.build(), options.tune, options.workspace_limit, SamplingTechnique.MEDIAN_OF_THREE)
    if options.json:
        names = (
            {"algo": row.algo.name, "status": row.status.name, "config": row.config and row.config.tag} for row in table
        )
        print(json.dumps([row._asdict() | named for row, named in zip(table, names, strict=True)], indent=1))
    else:
        shapes = f"{list(x.shape)} * {list(w.shape)} -> {list(y.shape)}"
        print(f"{options.dtype} {options.layout} {shapes} on {handle.describe()}\n\n{table}")
    return int(table[0].time < 0)


def _declare(g: GraphBuilder, name: str, data_type: DataType, options: argparse.Namespace) -> Symbol:
    """Add the input or the filter to the graph, in the layout that the options ask for."""
    dim = list(fields.integers(getattr(options, name), f"--{name}", least=1))
    if not 3 <= len(dim) <= 5:
        raise BadParamError(f"--{name} has {len(dim)} numbers, expected 3, 4 or 5")
    if options.layout == "nchw":
        return g.input(dim, data_type)
    if options.layout == "nhwc":
        return g.input(dim, data_type, packed_strides(dim, [0, *range(2, len(dim)), 1]))
    lanes = int(options.layout[1:])
    if dim[1] % lanes:
        raise BadParamError(f"--{name} has {dim[1]} channels, expected a multiple of {lanes} for {options.layout}")
    return g.input([dim[0], dim[1] // lanes, *dim[2:]], data_type, lanes=lanes)
