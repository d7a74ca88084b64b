"""A plan in a bundle. For a GPU it is stored with its steps. For the CPU there is nothing to compile."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...ops.program.device import Backend
from ...ops.program.program import Program
from ...ops.selection import Choice, fusion_groups
from ..core.handle import Handle
from ..storage import bundles
from ..storage.container import PathLike
from ..storage.files import parse_graph
from .engine_config import EngineConfig, dump_config, parse_config


class SavedPlan(NamedTuple):
    """What a bundle holds of a plan."""

    config: EngineConfig
    program: Program
    """It may still have the steps that pack what is held."""
    prepared: frozenset[int]
    """The ids of the inputs that are no longer bound."""
    held: Mapping[int, Any]
    explanation: str


def write(path: PathLike, plan: SavedPlan, overwrite: bool) -> None:
    config, device = plan.config, plan.config.handle.description
    writer = bundles.Writer(path, overwrite, device)
    content = {
        "plan": dump_config(config),
        "choices": [choice.values for choice in config.choices],
        "groups": [group.describe() for group in config.groups],
        "program": writer.program(plan.program) if device.backend is Backend.CUDA else None,
        "prepared": sorted(plan.prepared),
        "held": writer.held(plan.held),
        "explanation": plan.explanation,
    }
    writer.finish("plan", content)


def read(path: PathLike, handle: Handle) -> SavedPlan:
    with bundles.naming_errors(path):
        reader = bundles.Reader(path, "plan", handle.description)
        content, prepared = reader.content, frozenset(reader.content["prepared"])
        held = reader.held(content["held"], torch.device("cpu") if handle.target else handle.device)
        if content["program"] is None:
            config = parse_config(content["plan"], handle)
            return SavedPlan(config, config.program.hoist(prepared)[1], prepared, held, content["explanation"])
        graph = parse_graph(content["plan"])
        groups = fusion_groups(graph)
        if [group.describe() for group in groups] != content["groups"]:  # this release would cut it elsewhere
            groups = ()
        config = EngineConfig(handle, graph, tuple(Choice.from_values(*each) for each in content["choices"]), groups)
        vars(config)["program"] = reader.program(content["program"])
        return SavedPlan(config, config.program, prepared, held, content["explanation"])
