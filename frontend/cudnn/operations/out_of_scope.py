"""The operations that tridnn does not have. They are recorded like the others, and `validate` refuses them."""

from typing import Any

from ....layouts.errors import NotSupportedError
from ..lowering import Lowering
from ..recording import Method, Recording

BLOCK_SCALES = "block scales are out of scope, since tridnn has no kernels for Blackwell's scaled products"
FP8_ATTENTION = "FP8 attention is out of scope; attention takes HALF, BFLOAT16, FLOAT or DOUBLE"
EXPERTS = "grouped matmul for experts is out of scope; run a matmul for each expert"
_GRADIENTS = ("dQ", "dK", "dV", "Amax_dQ", "Amax_dK", "Amax_dV")


def _refused(reason: str, *ports: str) -> Method[...]:
    def lower(graph: Lowering, *positional: Any, name: str = "", **options: Any) -> None:
        raise NotSupportedError(reason)

    return Method(ports, lower)


class OutOfScopeMethods(Recording):
    """`pygraph`'s operations that tridnn refuses."""

    block_scale_quantize = _refused(BLOCK_SCALES, "Y", "scale")
    block_scale_dequantize = _refused(BLOCK_SCALES, "Y")
    sdpa_fp8 = _refused(FP8_ATTENTION, "O", "Stats", "Amax_S", "Amax_O")
    sdpa_fp8_backward = _refused(FP8_ATTENTION, *_GRADIENTS, "Amax_dP")
    sdpa_mxfp8 = _refused(FP8_ATTENTION, "O", "Stats", "Amax_O")
    sdpa_mxfp8_backward = _refused(FP8_ATTENTION, *_GRADIENTS)
    moe_grouped_matmul = _refused(EXPERTS, "Output")
    moe_grouped_matmul_bwd = _refused(EXPERTS, "DWeight")
