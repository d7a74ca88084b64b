"""The engines that pair each rewrite of a convolution with each Hopper kernel."""

from ...gemm.hopper.engine import HOPPER_CONV
from ..hopper_wgrad.engine import HOPPER_FILTER_GRADIENT
from .merge_groups import merge_groups
from .rewrite import rewriting_engine
from .space_to_depth import space_to_depth

REWRITING_ENGINES = (
    rewriting_engine("folded_pixels", space_to_depth, HOPPER_CONV),
    rewriting_engine("folded_filter_gradient", space_to_depth, HOPPER_FILTER_GRADIENT),
    rewriting_engine("merged_groups", merge_groups, HOPPER_CONV),
    rewriting_engine("merged_filter_gradient", merge_groups, HOPPER_FILTER_GRADIENT),
)
