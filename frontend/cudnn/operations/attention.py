"""`sdpa` and `sdpa_backward`. Their options, which `AttentionPorts` reads from the node, are in cuDNN's order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ....layouts import DataType
from ....ops.attention.operations import SdpaBackward, SdpaForward
from ....ops.attention.problem import result_shapes
from ....ops.ir.pointwise import Pointwise
from ....ops.ir.tensor import Tensor
from ...symbolic.symbol import Symbol
from .. import enums
from ..enums import attention_implementation, data_type
from ..lowering import Lowering, row_major
from ..nodes import ScoreMod
from ..recording import Method, Recording
from ..tensors import tensor
from .attention_options import AttentionPorts, check_shorthands

Alignment = enums.diagonal_alignment
SeededDropout = tuple[float, tensor, tensor]
"""The probability, the seed and the offset."""


def _sdpa(
    graph: Lowering,
    q: tensor,
    k: tensor,
    v: tensor,
    is_inference: bool | None = None,
    attn_scale: float | tensor | None = None,
    bias: tensor | None = None,
    block_mask: tensor | None = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: tensor | None = None,
    seq_len_kv: tensor | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: Alignment = Alignment.TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: SeededDropout | tuple[tensor, tensor] | None = None,
    rng_dump: tensor | None = None,
    paged_attention_k_table: tensor | None = None,
    paged_attention_v_table: tensor | None = None,
    paged_attention_max_seq_len_kv: int | None = None,
    compute_data_type: data_type = data_type.NOT_SET,
    name: str = "",
    score_mod: ScoreMod | None = None,
    generate_stats: bool | None = None,
    implementation: attention_implementation = attention_implementation.AUTO,
    score_max: tensor | None = None,
    score_sum_exp: tensor | None = None,
    sink_token: tensor | None = None,
    unfuse_fma: bool = False,
    cu_seq_len_q: tensor | None = None,
    cu_seq_len_kv: tensor | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    stats_use_log2: bool = False,
) -> None:
    """Scaled dot-product attention. It gives O, whose dim and stride must be set, and Stats or None."""
    ports, stats = AttentionPorts(graph), graph.node.outputs.get("Stats")
    ports.fields["block_mask"] = graph.optional(block_mask)
    ports.read("page_table_k", paged_attention_k_table)
    ports.read("page_table_v", paged_attention_v_table)
    _, stats_shape = result_shapes(ports.fields["q"].shape, ports.fields["v"].shape)
    ports.write("o", graph.node.outputs["O"], (), None)
    ports.write("score_max", score_max, stats_shape, row_major)
    ports.write("score_sum_exp", score_sum_exp, stats_shape, row_major)
    ports.write("rng_dump", rng_dump, (), row_major)
    if not (stats and stats_use_log2):
        ports.write("stats", stats, stats_shape, row_major)
        ports.add(SdpaForward)
        return
    natural = ports.fields["stats"] = Tensor.scratch(graph.new_id(), stats_shape, DataType.FLOAT)
    ports.add(SdpaForward)
    scaled = Symbol.of(graph, natural) * math.log2(math.e)
    graph.add_operation(Pointwise.copy(scaled.tensor, graph.write(stats, stats_shape, row_major)))


def _sdpa_ports(arguments: Mapping[str, Any]) -> Sequence[str | None]:
    """It also makes the checks that cuDNN makes at the call."""
    check_shorthands(arguments)
    generates, infers = arguments.get("generate_stats"), arguments.get("is_inference")
    if (generates is None) == (infers is None):
        raise RuntimeError("sdpa needs exactly one of generate_stats and is_inference")
    return "O", "Stats" if generates or infers is False else None


def _sdpa_backward(
    graph: Lowering,
    q: tensor,
    k: tensor,
    v: tensor,
    o: tensor,
    dO: tensor,
    stats: tensor,
    attn_scale: float | tensor | None = None,
    bias: tensor | None = None,
    dBias: tensor | None = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: tensor | None = None,
    seq_len_kv: tensor | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: Alignment = Alignment.TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: SeededDropout | tuple[tensor, tensor, tensor] | None = None,
    rng_dump: tensor | None = None,
    use_deterministic_algorithm: bool = False,
    compute_data_type: data_type = data_type.NOT_SET,
    name: str = "",
    score_mod: ScoreMod | None = None,
    score_mod_bprop: ScoreMod | None = None,
    sink_token: tensor | None = None,
    dSink_token: tensor | None = None,
    cu_seq_len_q: tensor | None = None,
    cu_seq_len_kv: tensor | None = None,
) -> None:
    """The gradients dQ, dK and dV, whose dims and strides must be set. They always repeat their bits."""
    ports = AttentionPorts(graph)
    for port, operand in (("o", o), ("do", dO), ("stats", stats)):
        ports.read(port, operand)
    for port, gradient in graph.node.outputs.items():
        ports.write(port.lower(), gradient, (), None)
    ports.write("d_sink", dSink_token, (), row_major)
    ports.write("rng_dump", rng_dump, (), row_major)
    if dBias:
        ports.write_bias_gradient(dBias)
    ports.add(SdpaBackward)


class AttentionMethods(Recording):
    """`pygraph`'s attention."""

    sdpa = scaled_dot_product_flash_attention = Method(_sdpa_ports, _sdpa)
    sdpa_backward = scaled_dot_product_flash_attention_backward = Method(("dQ", "dK", "dV"), _sdpa_backward)
