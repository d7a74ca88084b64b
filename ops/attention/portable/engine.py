"""The portable engines of attention's two passes."""

from collections.abc import Sequence
from typing import Any

import triton

from ...codegen.hooks import HookWriter, fetch_hook
from ...codegen.names import kernel_name
from ...engine.protocol import Engine
from ...ir.size import cdiv
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Argument, Hook, Immediate, Launch
from ..constants import constants_of
from ..hooks import Hooks, epilogue_results, rows_space, scores_space
from ..operations import SdpaForward, SdpaGradients
from ..problem import Attention
from .backward import bias_gradient_kernel, delta_kernel, key_value_gradient_kernel, query_gradient_kernel
from .forward import attention_kernel, merge_kernel, rng_dump_kernel
from .tiles import KNOBS, SPLITS, Config, candidates, check, packed_heads

_DELTA_ELEMENTS = 4096  # of one program
_MERGED_COLUMNS = 64
_DUMP_CONFIG = Config(32, 64, 16, warps=4, stages=1)


class _Lowering:
    """One launch in the making."""

    def __init__(self, group: Group, config: Config, device: Device, keys_down: bool = False) -> None:
        self.group, self.config, self.device, self.hooks = group, config, device, Hooks(group)
        self.attention = Attention.of(group)
        block_k, block_v = (config.head_block(x.shape[3]) for x in (self.attention.q, self.attention.v))
        self.G = constants_of(
            self.attention, config.block_m, config.block_n, block_k, block_v, bool(config.tf32), keys_down
        )
        self.constants: dict[str, object] = {"G": self.G, "USE_PDL": device.has_pdl, "SAMPLE": self.hooks.sample()}

    def add_scores(self, with_slope: bool = False) -> None:
        """Add the hooks by which a kernel makes the scores."""
        self.constants["SCORE"] = self.hooks.score(with_slope)
        self.constants |= {f"LOAD_{port.upper()}": self.hooks.load_rows(port) for port in "qkv"}

    def add_score_gradients(self, delta: Tensor, with_slope: bool = True) -> None:
        """Add the hooks by which a kernel makes the scores and their gradient."""
        self.add_scores(with_slope)
        self.constants |= {"LOAD_DO": self.hooks.load_rows("do"), **self.hooks.loading_columns(delta)}

    def add_epilogue(self, scratch: Scratch) -> list[Launch]:
        """Gives the launches that finish its reductions."""
        parts = self.config.head_parts(self.attention.output_tensor.shape[3])
        epilogue = self.hooks.epilogue((self.query_tiles, parts), self.device, scratch)
        self.constants["EPILOGUE"] = epilogue.hook
        return epilogue.finishing

    @property
    def query_tiles(self) -> int:
        return cdiv(self.attention.queries, self.config.block_m)

    def launch(self, kernel: Any, method: str, programs: int, *counts: int) -> Launch:
        """`counts` are the kernel's parameters after `args`."""
        config = self.config
        arguments: tuple[Argument, ...] = (self.hooks.arguments.collected(), *(Immediate(count) for count in counts))
        if "SCORE" not in self.constants:  # it walks nothing
            self.constants["G"] = self.G._replace(few_walked=None)
        name = kernel_name(method, self.group, (config.block_m, config.block_n), self.G.tf32)
        return Launch(kernel, programs, arguments, self.constants, config.warps, config.stages, name=name)


def lower_forward(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    lowering, packed = _Lowering(group, config, device), packed_heads(group, config)
    attention, tiles = lowering.attention, lowering.query_tiles
    lowering.add_scores()
    lowering.constants |= {
        "PACKED": packed,
        **dict.fromkeys(("STORE_PARTIALS", "LOAD_SINK", "STORE_STATS", "EPILOGUE")),
    }
    if config.splits == 1:
        lowering.constants |= lowering.hooks.finishing_softmax()
        finishing = lowering.add_epilogue(scratch)
    else:
        shape = attention.batch, lowering.G.heads, attention.queries * config.splits
        widths = attention.v.shape[3], 1, 1
        partials = [scratch.tensor((*shape, width), lowering.hooks.working_type) for width in widths]
        lowering.constants["STORE_PARTIALS"] = _store_partials(lowering.hooks, partials)
        finishing = _merge(group, partials, config.splits, device, scratch)
    per_tile = config.splits * config.head_parts(attention.v.shape[3])
    programs = attention.batch * (lowering.G.heads // packed * tiles * per_tile)
    main = lowering.launch(attention_kernel, "attention", programs, tiles, config.splits)
    return [main, *finishing, *lower_rng_dump(group, device)]


def lower_rng_dump(group: Group, device: Device) -> list[Launch]:
    """Its launch, if it is stored."""
    attention = Attention.of(group)
    if attention.rng_dump is None or attention.rng_dump not in group.stored:
        return []
    lowering = _Lowering(group, _DUMP_CONFIG, device)
    lowering.constants["STORE"] = lowering.hooks.store(attention.rng_dump, scores_space(attention.scores_shape))
    rows, columns = lowering.query_tiles, cdiv(attention.keys, _DUMP_CONFIG.block_n)
    programs = attention.batch * (lowering.G.heads * rows * columns)
    return [lowering.launch(rng_dump_kernel, "attention_rng_dump", programs, rows, columns)]


def _store_partials(hooks: Hooks, partials: Sequence[Tensor]) -> Hook:
    """`STORE_PARTIALS(args, given, coords, masks)` stores a split's sums, maxima and totals."""
    writer = HookWriter(hooks.arguments, rows_space(partials[0].shape))
    writer.take(partials)
    for tensor in partials:
        writer.store(tensor)
    return writer.finish("store_partials", "args, given, coords, masks")


def _merge(group: Group, partials: Sequence[Tensor], splits: int, device: Device, scratch: Scratch) -> list[Launch]:
    lowering = _Lowering(group, Config(1, splits, _MERGED_COLUMNS, warps=1 if splits <= 16 else 4, stages=1), device)
    attention, hooks = lowering.attention, lowering.hooks
    lowering.constants |= {"SPLITS": splits, **hooks.finishing_softmax()}
    lowering.constants["LOAD_PARTIALS"] = fetch_hook(hooks.arguments, rows_space(partials[0].shape), partials)
    finishing = lowering.add_epilogue(scratch)
    per_head = attention.queries * lowering.config.head_parts(attention.v.shape[3])
    programs = attention.batch * (lowering.G.heads * per_head)
    return [lowering.launch(merge_kernel, "attention_merge", programs, attention.queries), *finishing]


def lower_backward(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    """The launches of the gradients that are stored. dk and dv share one if their tiles go together."""
    backward = group.anchor_as(SdpaGradients)
    delta, first = lower_delta(group, device, scratch)
    launches, wanted = [first], [port for port in ("dk", "dv") if backward.ports.get(port) in group.stored]
    tilings = {(backward.ports[port].shape[1], config.head_parts(backward.ports[port].shape[3])) for port in wanted}
    for ports in [wanted] if len(tilings) == 1 else [[port] for port in wanted]:
        launches.append(_key_value_gradients(_Lowering(group, config, device, keys_down=True), delta, ports))
    launches += lower_bias_gradient(group, config, device, delta)
    if epilogue_results(group):
        lowering = _Lowering(group, config, device)
        lowering.add_score_gradients(delta)
        finishing, tiles = lowering.add_epilogue(scratch), lowering.query_tiles
        programs = backward.batch * (lowering.G.heads * tiles * config.head_parts(lowering.G.k_size))
        launches += [lowering.launch(query_gradient_kernel, "attention_dq", programs, tiles), *finishing]
    return launches + lower_rng_dump(group, device)


def lower_delta(group: Group, device: Device, scratch: Scratch) -> tuple[Tensor, Launch]:
    """delta, and the launch that makes it."""
    backward = group.anchor_as(SdpaGradients)
    width = min(max(16, triton.next_power_of_2(backward.v.shape[3])), 128)
    lowering = _Lowering(group, Config(_DELTA_ELEMENTS // width, width, width, warps=4, stages=1), device)
    hooks, tiles = lowering.hooks, lowering.query_tiles
    delta = scratch.tensor(backward.stats_shape, hooks.working_type)
    terms = backward.sink_terms if backward.sink_terms in group.stored else None
    lowering.constants |= {f"LOAD_{port.upper()}": hooks.load_rows(port, hooks.working_type) for port in ("o", "do")}
    lowering.constants |= {
        "STORE_DELTA": hooks.store_column(delta),
        "LOAD_STATS": terms and hooks.load_column("stats", backward.stats),
        "LOAD_SINK": terms and hooks.load_column("sink", backward.sink),
        "STORE_SINK_TERMS": hooks.store_column(terms),
    }
    return delta, lowering.launch(delta_kernel, "attention_delta", backward.batch * (lowering.G.heads * tiles), tiles)


def _key_value_gradients(lowering: _Lowering, delta: Tensor, ports: list[str]) -> Launch:
    attention, config = lowering.attention, lowering.config
    _, heads, _, size = attention.ports[ports[0]].shape
    tiles, parts = cdiv(attention.keys, config.block_m), config.head_parts(size)
    lowering.add_score_gradients(delta)
    lowering.constants |= {"GROUP": lowering.G.heads // heads, "PARTS": parts, "STORE_DK": None, "STORE_DV": None}
    for port in ports:
        tensor = attention.ports[port]
        lowering.constants[f"STORE_{port.upper()}"] = lowering.hooks.store(tensor, rows_space(tensor.shape))
    method = "_".join(["attention", *ports])
    return lowering.launch(key_value_gradient_kernel, method, attention.batch * (heads * tiles * parts), tiles)


def lower_bias_gradient(group: Group, config: Config, device: Device, delta: Tensor) -> list[Launch]:
    """Its launch, if it is stored."""
    backward = group.anchor_as(SdpaGradients)
    if backward.d_bias is None or backward.d_bias not in group.stored:
        return []
    lowering, (batch, heads, rows, columns) = _Lowering(group, config, device), backward.d_bias.shape
    lowering.add_score_gradients(delta, with_slope=False)
    lowering.constants["SUMMED"] = tuple(extent == 1 for extent in backward.d_bias.shape)
    lowering.constants["STORE"] = lowering.hooks.store(backward.d_bias, scores_space(backward.scores_shape))
    programs = batch * (heads * cdiv(rows, config.block_m) * cdiv(columns, config.block_n))
    tiles = lowering.query_tiles, cdiv(backward.keys, config.block_n)
    return [lowering.launch(bias_gradient_kernel, "attention_dbias", programs, *tiles)]


ATTENTION = Engine("attention", (SdpaForward,), Config, candidates, lower_forward, {**KNOBS, "splits": SPLITS}, check)
ATTENTION_GRADIENTS = Engine("attention_gradients", (SdpaGradients,), Config, candidates, lower_backward, KNOBS, check)
