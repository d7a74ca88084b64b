"""The portable engines of attention's two passes."""

import math
from collections.abc import Mapping
from typing import Any

from ...codegen.names import kernel_name
from ...engine.protocol import Engine
from ...ir.size import cdiv
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch
from ..constants import constants_of
from ..hooks import Hooks, epilogue_results, rows_space
from ..operations import SdpaForward, SdpaGradients
from ..problem import Attention
from .backward import bias_gradient_kernel, key_value_gradient_kernel, query_gradient_kernel
from .forward import attention_kernel
from .tiles import KNOBS, Config, candidates, packed_heads


class _Lowering:
    """One launch in the making, with the hooks that all kernels of its pass take."""

    def __init__(self, group: Group, config: Config, device: Device) -> None:
        self.group, self.config, self.device, self.hooks = group, config, device, Hooks(group)
        self.attention = Attention.of(group)
        block_k, block_v = (config.head_block(x.shape[3]) for x in (self.attention.q, self.attention.v))
        self.G = constants_of(self.attention, config.block_m, config.block_n, block_k, block_v, bool(config.tf32))
        self._shared: dict[str, object] = {"G": self.G, "USE_PDL": device.has_pdl}
        self._shared |= {"SAMPLE": self.hooks.sample(), "SCORE": self.hooks.score()}
        self._shared |= {f"LOAD_{port.upper()}": self.hooks.load_rows(port) for port in "qkv"}
        if isinstance(self.attention, SdpaGradients):
            self._shared["LOAD_DO"] = self.hooks.load_rows("do")
            self._shared |= {f"LOAD_{port.upper()}": self.hooks.load_column(port) for port in ("stats", "delta")}

    def launch(self, kernel: Any, method: str, programs: int, constants: Mapping[str, object]) -> Launch:
        config, arguments = self.config, (self.hooks.arguments.collected(),)
        name = kernel_name(method, self.group, (config.block_m, config.block_n), self.G.tf32)
        return Launch(
            kernel, programs, arguments, {**self._shared, **constants}, config.warps, config.stages, name=name
        )


def _tile_count(tensor: Tensor, block_rows: int, block_columns: int) -> int:
    batch, heads, rows, columns = tensor.shape
    return batch * (heads * cdiv(rows, block_rows) * cdiv(columns, block_columns))


def _with_epilogue(
    lowering: _Lowering, kernel: Any, method: str, constants: Mapping[str, object], scratch: Scratch
) -> list[Launch]:
    """The launch that makes the anchor's first result, and those that finish its epilogue's reductions."""
    result, config = lowering.attention.output_tensor, lowering.config
    tiles = cdiv(result.shape[2], config.block_m), config.head_parts(result.shape[3])
    epilogue = lowering.hooks.epilogue(tiles, lowering.device, scratch)
    batch, heads, _, _ = result.shape
    programs = batch * (heads // packed_heads(lowering.group, config) * math.prod(tiles))
    return [lowering.launch(kernel, method, programs, {**constants, "EPILOGUE": epilogue.hook}), *epilogue.finishing]


def lower_forward(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    lowering = _Lowering(group, config, device)
    constants: dict[str, object] = {"PACKED": packed_heads(group, config)}
    constants |= {"LOAD_SINK": lowering.hooks.load_column("sink"), "STORE_STATS": lowering.hooks.store_stats()}
    return _with_epilogue(lowering, attention_kernel, "attention", constants, scratch)


def lower_backward(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    """The launches of the gradients that are stored. dk and dv share one if their tiles go together."""
    backward, launches = group.anchor_as(SdpaGradients), []
    wanted = [port for port in ("dk", "dv") if backward.ports.get(port) in group.stored]
    tilings = {(backward.ports[port].shape[1], config.head_parts(backward.ports[port].shape[3])) for port in wanted}
    for ports in [wanted] if len(tilings) == 1 else [[port] for port in wanted]:
        launches.append(_key_value_gradients(_Lowering(group, config, device), ports))
    if backward.d_bias and backward.d_bias in group.stored:
        launches.append(_bias_gradient(_Lowering(group, config, device), backward.d_bias))
    if epilogue_results(group):
        launches += _with_epilogue(_Lowering(group, config, device), query_gradient_kernel, "attention_dq", {}, scratch)
    return launches


def _key_value_gradients(lowering: _Lowering, ports: list[str]) -> Launch:
    config, first = lowering.config, lowering.attention.ports[ports[0]]
    constants: dict[str, object] = {
        "GROUP": lowering.G.heads // first.shape[1],
        "PARTS": config.head_parts(first.shape[3]),
    }
    constants |= {"STORE_DK": None, "STORE_DV": None}
    for port in ports:
        tensor = lowering.attention.ports[port]
        constants[f"STORE_{port.upper()}"] = lowering.hooks.store(tensor, rows_space(tensor.shape))
    programs = _tile_count(first, config.block_m, config.head_block(first.shape[3]))
    return lowering.launch(key_value_gradient_kernel, "_".join(["attention", *ports]), programs, constants)


def _bias_gradient(lowering: _Lowering, d_bias: Tensor) -> Launch:
    constants = {
        "SUMMED": tuple(extent == 1 for extent in d_bias.shape),
        "STORE": lowering.hooks.store(d_bias, rows_space(lowering.attention.scores_shape)),
    }
    programs = _tile_count(d_bias, lowering.config.block_m, lowering.config.block_n)
    return lowering.launch(bias_gradient_kernel, "attention_dbias", programs, constants)


ATTENTION = Engine("attention", (SdpaForward,), Config, candidates, lower_forward, KNOBS)
ATTENTION_GRADIENTS = Engine("attention_gradients", (SdpaGradients,), Config, candidates, lower_backward, KNOBS)
