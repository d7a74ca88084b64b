"""Show how a saved graph or plan would run: as text, with its generated source, or as a picture."""

import argparse
import re
import shutil
import subprocess
from pathlib import Path

from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.program.device import TARGETS
from ..core.handle import Handle, is_available
from ..execution.engine_config import EngineConfig, parse_config
from ..execution.explain import explain
from ..execution.picture import picture
from ..planning.graph import OperationGraph
from ..storage import document
from ..storage.files import parse_graph
from . import common

_PICTURE_FORMATS = (".dot", ".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the JSON of a graph or a plan")
    parser.add_argument("--source", action="store_true", help="add the generated code")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw it: .dot, or with Graphviz .svg, .png, .pdf")
    common.add_force(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", help="cuda, cuda:N or cpu")
    where.add_argument("--target", choices=TARGETS, help="a GPU that need not be here")


def run(options: argparse.Namespace) -> int:
    asked = None
    if options.device:
        asked = Handle(options.device)
    elif options.target:
        asked = Handle.for_target(options.target)
    config = document.load(options.file, lambda text: _config(text, asked))
    if options.picture:
        common.check_output(options.picture, options.force)
        common.write_output(options.picture, _rendered(picture(config), options.picture))
    else:
        print(explain(config, source=options.source))
    return 0


def _config(text: bytes, asked: Handle | None) -> EngineConfig:
    """A saved plan's config, or a saved graph's best one."""
    content = document.content_of(document.parse(text, "the file"), "the file", "graph", "plan")
    handle = asked or _likeliest(str(content.get("device")))
    return parse_config(text, handle) if "choices" in content else OperationGraph(handle, parse_graph(text)).config()


def _likeliest(made_for: str) -> Handle:
    """The device that a plan names if it is known, or else the GPU that is here, or else an H100."""
    here = Handle("cuda") if is_available() else Handle.for_target("h100")
    known = (here, Handle("cpu"), *map(Handle.for_target, TARGETS))
    return next((handle for handle in known if re.match(rf"{re.escape(handle.description.name)}\b", made_for)), here)


def _rendered(dot: str, path: Path) -> bytes:
    """The bytes of a picture in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    if suffix not in _PICTURE_FORMATS:
        raise BadParamError(f"the picture is named {path}, expected it to end in {', '.join(_PICTURE_FORMATS)}")
    if suffix == ".dot":
        return dot.encode()
    program = shutil.which("dot")
    if not program:
        raise NotSupportedError(f"drawing {suffix} needs Graphviz's dot program; install it, or ask for a .dot file")
    done = subprocess.run([program, f"-T{suffix[1:]}"], input=dot.encode(), capture_output=True)
    if done.returncode:
        raise NotSupportedError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
