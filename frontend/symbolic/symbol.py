"""A tensor of a `GraphBuilder`."""

from .attention import AttentionMethods
from .norms import NormMethods
from .products import ProductMethods
from .reductions import ReductionMethods
from .resampling import ResampleMethods


class Symbol(ProductMethods, ReductionMethods, NormMethods, ResampleMethods, AttentionMethods):
    """A tensor of a `GraphBuilder`, whose methods add operations and infer their results.

    Results stay in FLOAT (or DOUBLE, or a 32- or 64-bit integer) until `to` or `output` rounds them.
    """
