"""Each way to restate a convolution, on each Hopper kernel."""

from ..hopper.engine import HOPPER_CONV
from ..hopper.gradient_engine import HOPPER_FILTER_GRADIENT
from .folding import fold_pixels
from .merging import merge_groups
from .restating import restating

NARROW_ENGINES = (
    restating("folded_pixels", fold_pixels, HOPPER_CONV),
    restating("folded_filter_gradient", fold_pixels, HOPPER_FILTER_GRADIENT),
    restating("merged_groups", merge_groups, HOPPER_CONV),
    restating("merged_filter_gradient", merge_groups, HOPPER_FILTER_GRADIENT),
)
