"""All the engines, in the order of their global indices."""

import types
from typing import NamedTuple

from .attention.hopper.backward.engine import HOPPER_ATTENTION_GRADIENTS
from .attention.hopper.forward.engine import HOPPER_ATTENTION
from .attention.portable.engine import ATTENTION, ATTENTION_GRADIENTS
from .convolution.classic.direct import DIRECT
from .convolution.classic.explicit_gemm import EXPLICIT_GEMM
from .convolution.classic.fft.engines import FFT, FFT_TILING
from .convolution.classic.precomputed_gemm import PRECOMPUTED_GEMM
from .convolution.classic.winograd.fused import WINOGRAD
from .convolution.classic.winograd.nonfused import WINOGRAD_NONFUSED
from .convolution.depthwise.engine import DEPTHWISE
from .convolution.hopper_wgrad.engine import HOPPER_FILTER_GRADIENT
from .convolution.portable.dgrad import DATA_GRADIENT
from .convolution.portable.exact_gemm import EXACT_GEMM
from .convolution.portable.implicit_gemm import IMPLICIT_GEMM
from .convolution.portable.wgrad import FILTER_GRADIENT
from .convolution.rewrites.engines import REWRITING_ENGINES
from .convolution.rewrites.transposed_matmul import TRANSPOSED_MATMUL
from .engine.protocol import Candidate, Declined, Engine
from .fusion.pointwise import POINTWISE
from .fusion.rows import ROWS
from .fusion.split_reduction import SPLIT_REDUCTION
from .gemm.hopper.engine import HOPPER_CONV
from .ir.operation import Operation
from .ir.tensor import Scratch
from .matmul.engine import MATMUL
from .passes.group import Group
from .program.device import Backend, Device
from .program.program import Evaluation, Step
from .resample.engine import RESAMPLE
from .rng.engine import RNG
from .shape.engine import GATHER


class _NoKnobs(NamedTuple):
    """The config of the evaluator, which has nothing to choose."""


def _evaluator_candidates(group: Group, device: Device) -> list[Candidate]:
    if device.backend is not Backend.EVALUATOR:
        raise Declined("it serves CPU tensors, and only while TRITON_INTERPRET is unset")
    return [Candidate(_NoKnobs(), 0.0)]


def _evaluator_steps(group: Group, config: _NoKnobs, device: Device, scratch: Scratch) -> list[Step]:
    return [Evaluation(group.operations, group.inputs, group.stored)]


EVALUATOR = Engine("evaluator", (Operation, types.NoneType), _NoKnobs, _evaluator_candidates, _evaluator_steps)

ENGINES = (
    IMPLICIT_GEMM,
    HOPPER_CONV,
    POINTWISE,
    EVALUATOR,
    DATA_GRADIENT,
    FILTER_GRADIENT,
    MATMUL,
    ROWS,
    SPLIT_REDUCTION,
    RESAMPLE,
    RNG,
    PRECOMPUTED_GEMM,
    EXPLICIT_GEMM,
    DIRECT,
    WINOGRAD,
    WINOGRAD_NONFUSED,
    FFT,
    FFT_TILING,
    HOPPER_FILTER_GRADIENT,
    DEPTHWISE,
    *REWRITING_ENGINES,
    EXACT_GEMM,
    GATHER,
    ATTENTION,
    ATTENTION_GRADIENTS,
    HOPPER_ATTENTION,
    HOPPER_ATTENTION_GRADIENTS,
    TRANSPOSED_MATMUL,
)
"""A position here is the engine's global index, so new engines go at the end. Estimated cost does the ranking."""
