"""Attention's forward and backward pass, as operations."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import torch

from ..ir.anchor import Anchor
from ..ir.formula import Composite, Formula
from ..ir.operation import OperationType, Reader
from ..ir.pointwise import Pointwise
from ..ir.tensor import Tensor
from . import in_torch
from .problem import STATISTICS, Attention


@dataclass(frozen=True, kw_only=True)
class SdpaForward(Attention, Anchor, Composite):
    """Scaled dot-product attention. A query that sees no key gives zeros."""

    type = OperationType.SDPA_FORWARD
    written = ("o", "stats", "score_max", "score_sum_exp", "rng_dump")
    prologue_ports = ("q",)  # k and v are loaded again for each tile of queries
    label = "forward"

    page_table_k: Tensor | None = None
    page_table_v: Tensor | None = None
    o: Tensor | None = None
    stats: Tensor | None = None
    """The natural logarithm of each softmax's denominator, from which the backward pass makes the weights again."""
    score_max: Tensor | None = None
    """Each query's largest logit."""
    score_sum_exp: Tensor | None = None
    """Each softmax's denominator, with its logits taken relative to that."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_page_tables()
        self.require_shape("o", self.o_shape)
        for port in STATISTICS:
            self.require_shape(port, self.stats_shape)

    @property
    def tag(self) -> str:
        return "SdpaFwd"

    @cached_property
    def blend(self) -> Pointwise:
        return Pointwise.blend(self.operand_type.register_type, self.output_tensor)

    def expand(self, formula: Formula) -> None:
        """The anchor always has an o, for its epilogue to start from."""
        formula.add(dataclasses.replace(self, o=self.o or formula.scratch.tensor(self.o_shape, self.operand_type)))

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        results = in_torch.forward(self, read)
        return tuple(results[port] for port in self.written if port in self.ports)


@dataclass(frozen=True, kw_only=True)
class SpelledOutAttention(SdpaForward):
    """Two matrix products with a softmax between them. As in that softmax, a row of minus infinities gives NaN."""

    empty_rows_give_nan = True


@dataclass(frozen=True, kw_only=True)
class SdpaBackward(Attention, Composite):
    """The gradients of attention, from the forward pass's inputs, options and results."""

    type = OperationType.SDPA_BACKWARD
    written = ("dq", "dk", "dv", "d_bias", "d_sink", "rng_dump")

    o: Tensor
    do: Tensor
    stats: Tensor
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    d_bias: Tensor | None = None
    d_sink: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_shape("o", self.o_shape)
        self.require_shape("do", self.o_shape)
        self.require_shape("stats", self.stats_shape)
        self.require_floats("o", "do", "stats")
        if not self.score_gradient:
            with self.naming_errors():
                self.function.with_slope()
        for gradient, port in zip(self.written, ("q", "k", "v", "bias", "sink"), strict=False):
            if gradient in self.ports:
                self.require_ports(gradient, port)
                self.require_shape(gradient, self.ports[port].shape)

    @property
    def tag(self) -> str:
        return "SdpaBwd"

    def expand(self, formula: Formula) -> None:
        working_type = self.operand_type.register_type
        shared = {f.name: getattr(self, f.name) for f in dataclasses.fields(SdpaGradients) if f.name != "sink_terms"}
        shared["dq"] = self.dq or formula.scratch.tensor(self.q.shape, working_type)
        terms = formula.scratch.tensor((*self.scores_shape[:3], 1), working_type) if self.d_sink else None
        formula.add(SdpaGradients(sink_terms=terms, **shared))
        if terms and self.d_sink:
            formula.term(terms, working_type).reduce_into(self.d_sink)


@dataclass(frozen=True, kw_only=True)
class SdpaGradients(Attention, Anchor):
    """The backward pass, less the sum that finishes the sink's gradient."""

    type = OperationType.SDPA_BACKWARD
    written = ("dq", "dk", "dv", "d_bias", "sink_terms", "rng_dump")
    prologue_ports = ("q",)
    label = "backward"

    o: Tensor
    do: Tensor
    stats: Tensor
    dq: Tensor
    """It is set even if nothing reads it, for the epilogue to start from."""
    dk: Tensor | None = None
    dv: Tensor | None = None
    d_bias: Tensor | None = None
    sink_terms: Tensor | None = None
    """Each query's share of the sink's gradient."""

    @property
    def tag(self) -> str:
        return "SdpaBwd"

    @cached_property
    def blend(self) -> Pointwise:
        return Pointwise.blend(self.operand_type.register_type, self.dq)

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        gradients = in_torch.backward(self, read)
        return tuple(gradients[port] for port in self.written if port in self.ports)
