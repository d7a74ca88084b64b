"""From a seed to a graph, its inputs, and the ranges that its outputs must lie in."""

from dataclasses import dataclass
from functools import partial

import make_attention
import make_norms
import make_pointwise
import make_products
import make_reductions
import make_resampling
import make_reshapes
import make_rng
import make_views
from intervals import Interval
from sketch import Sketch, Value
from support.pointwise_references import REFERENCES

import tridnn.frontend as fe

QUICK_GRAPHS = 120
VIEWS = {
    make_views.concatenation: 3,
    make_views.prefixes: 1,
    make_views.chunks: 1,
    make_views.slicing: 3,
    make_views.padding: 1,
    make_views.padded_convolution: 1,
    make_views.expansion: 1,
    make_views.pixel_shuffle: 1,
    make_views.look_up: 1,
}
WEIGHTS = {
    **{partial(make_pointwise.pointwise, mode=mode): 0.5 for mode in REFERENCES},
    **{partial(make_pointwise.pointwise, mode=mode): 2 for mode in make_pointwise.COMMON},
    make_products.convolution: 7,
    make_products.data_gradient: 2,
    make_products.filter_gradient: 2,
    make_products.matmul: 4,
    make_reductions.reduction: 9,
    make_reductions.softmax: 2,
    make_reductions.softmax_backward: 1,
    make_resampling.pooling: 2,
    make_resampling.pooling_backward: 1,
    make_resampling.adaptive_pooling: 1,
    make_resampling.interpolation: 1,
    make_resampling.interpolation_backward: 1,
    make_norms.norm: 3,
    make_norms.norm_backward: 2,
    make_norms.gen_stats: 1,
    make_norms.bn_finalize: 1,
    make_norms.bn_backward_weights: 1,
    make_reshapes.reshape: 2,
    make_reshapes.view: 2,
    make_rng.rng: 2,
    make_attention.attention: 2,
    make_attention.attention_backward: 1,
    **VIEWS,
}
MOSTLY_VIEWS = {maker: 6 * weight for maker, weight in VIEWS.items()} | {
    maker: weight * (4 if maker in (make_reshapes.reshape, make_reshapes.view) else 1)
    for maker, weight in WEIGHTS.items()
    if maker not in VIEWS
}
ATTEMPTS = 8  # for one kind of operation, so that those which are hard to suit are not crowded out


@dataclass
class Case:
    operations: list[fe.Operation]
    """In random order."""
    inputs: dict
    expected: dict[fe.Tensor, Interval]


def grow(seed, weights=WEIGHTS):
    sketch = Sketch(seed)
    size = sketch.randint(2, 9)
    featured = list(weights)[seed % len(weights)]  # so that a short run of seeds has every kind of operation
    turn = sketch.randrange(size - 1)
    while len(sketch.steps) < size:
        (maker,) = sketch.choices(list(weights), list(weights.values()))
        if featured and len(sketch.steps) >= turn:
            maker, featured = featured, None
        any(sketch.attempt(maker) for _ in range(ATTEMPTS))
    return _finish(sketch)


def _finish(sketch):
    read = dict.fromkeys(value for step in sketch.steps for value in step.operands)
    written = [value for step in sketch.steps for value in step.results]
    values = list(read | dict.fromkeys(written))
    uids = sketch.sample(range(200, 1000), len(values))
    share = sketch.choice([0, 0, 0.5, 0.9])
    fixed = [value for value in values if value.role == "stored" and value not in written and sketch.chance(share)]
    descs = {v: _descriptor(v, uid, v in read, v in fixed) for v, uid in zip(values, uids, strict=True)}
    operations = [_operation(step, descs) for step in sketch.steps]
    sketch.shuffle(operations)
    inputs = {
        descs[value]: value.contents.item() if value.role == "by_value" else value.contents
        for value in values
        if value.contents is not None and value.role != "constant"
    }
    return Case(operations, inputs, {descs[value]: value.expected for value in written if not descs[value].is_virtual})


def _descriptor(value, uid, is_read, is_weight):
    place = value.placement
    builder = fe.TensorBuilder().set_id(uid).set_data_type(value.dtype).set_dim(place.dim).set_stride(place.stride)
    builder.set_virtual(value.role == "virtual" and is_read).set_by_value(value.role == "by_value")
    builder.set_weight(is_weight)
    if uid % 3 == 0:
        builder.set_name(f'layer "{uid}"')
    if place.lanes > 1:
        builder.set_vector_count_and_dimension(place.lanes, 1)
    if value.role == "constant":
        builder.set_const_value(value.contents.item())
    return builder.build()


def _operation(step, descs):
    def described(item):
        return descs[item] if isinstance(item, Value) else list(map(described, item)) if type(item) is list else item

    builder = fe.OperationBuilder(fe.OperationType[step.kind])
    for name, given in step.setters.items():
        if given is not None:
            arguments = given if type(given) is tuple else [given]
            getattr(builder, f"set_{name}")(*map(described, arguments))
    return builder.build()
