"""The programs by title: one or more for each operation and each option of attention, and seeded random ones."""

import zlib
from functools import partial

import layer_programs as layers
import torch
from attention_programs import SHARED_BANDS, attention
from script import Script

_BOTH_PASSES = {
    "plain": {},
    "no scale": {"scale": None, "sizes": (8, 8)},
    "a scale by value": {"scale": "value"},
    "a scale on the device": {"scale": "device"},
    "BHSD": {"order": (0, 1, 2, 3)},
    "SBHD": {"order": (2, 0, 1, 3)},
    "grouped heads": {"heads": (6, 2, 2)},
    "unlike groups and sizes": {"heads": (6, 3, 1), "sizes": (64, 24)},
    "one query": {"lengths": (1, 70)},
    "several tiles": {"lengths": (150, 270), "heads": (2, 1, 1), "band": "bottom right"},
    "bias": {"bias": (False, True)},
    "bias by sample": {"bias": (True, False)},
    "ALiBi": {"alibi": True, "band": "causal", "heads": (6, 6, 6)},
    "padding": {"padding": True},
    "empty samples": {"padding": True, "empty": True},
    **{f"band, {name}": {"band": name} for name in SHARED_BANDS},
    "bottom right with padding": {"band": "bottom right", "padding": True},
    "rows that see no key": {"band": "bottom right", "lengths": (56, 40)},
    "seeded dropout": {"dropout": "seeded"},
    "given dropout": {"dropout": "given", "lengths": (64, 64)},
    "sink": {"sink": True},
    "sink with padding": {"sink": True, "padding": True},
    "ragged": {"ragged": True},
    "ragged with gaps": {"ragged": True, "gaps": True, "band": "causal", "lengths": (150, 200), "heads": (2, 1, 1)},
    "ragged with dense statistics": {"ragged": ("q", "k", "v", "o", "dO", "dQ", "dK", "dV")},
    "some ragged": {"ragged": ("v", "o", "dQ", "dK"), "gaps": True},
    "ragged and empty": {"ragged": True, "empty": True},
    "soft cap": {"score_mod": "cap"},
    "lengths for a score_mod alone": {"score_mod": "cap", "unused_lengths": True},
    "document mask": {"score_mod": "documents"},
    "score_mod with a bias": {"score_mod": "cap", "bias": (True, True)},
}
_FORWARD = {
    "no statistics": {"stats": ()},
    "maximum and total": {"stats": ("score_max", "score_sum_exp")},
    "all statistics": {"stats": ("Stats", "score_max", "score_sum_exp"), "sink": True, "padding": True},
    "ragged maximum and total": {"stats": ("score_max", "score_sum_exp"), "ragged": True},
    "block mask": {"block_mask": True, "lengths": (130, 1100), "heads": (1, 1, 1), "sizes": (16, 16)},
    "pages": {"paged": "kv", "stats": ()},
    "pages of k": {"paged": "k", "stats": ()},
    "pages of v": {"paged": "v", "stats": ()},
    "ragged page tables": {"paged": "kv", "ragged_table": True, "stats": ()},
    "ragged queries over pages": {"paged": "kv", "ragged": True, "stats": ()},
    "ragged decoding": {"ragged": True, "lengths": (1, 300), "heads": (4, 1, 1)},
    "unfuse_fma": {"keywords": {"unfuse_fma": True}},
}
_BACKWARD = {
    "dBias": {"bias": (False, True), "d_bias": True},
    "dBias by sample": {"bias": (True, True), "d_bias": True, "lengths": (64, 64)},
    "dBias under a score_mod": {"bias": (False, False), "d_bias": True, "score_mod": "cap"},
    "dBias of another dim": {"bias": (True, False), "d_bias": (False, True)},
    "dBias alone": {"d_bias": (False, True)},
    "a flag and a bound": {"band": "flag and bound"},
    "deterministic": {"keywords": {"use_deterministic_algorithm": True}},
    "most tokens": {"ragged": True, "keywords": {"max_total_seq_len_q": 128, "max_total_seq_len_kv": 192}},
    "no score_mod_bprop": {"score_mod": "cap alone"},
    "a score_mod_bprop that is no derivative": {"score_mod": "clip"},
}


def _with_implementation(s, name):
    attention(s, keywords={"implementation": getattr(s.cudnn.attention_implementation, name)})


def _with_constant(s):
    x, constant = layers.matmul(s), s.g.tensor_scalar(1.5, s.cudnn.scalar_type.RUNTIME_PARAM)
    return layers.apply(s, "mul", x, s.result(constant, torch.tensor(1.5)))


ATTENTION = {
    **{f"sdpa, {title}": options for title, options in (_BOTH_PASSES | _FORWARD).items()},
    **{f"sdpa_backward, {title}": {"backward": True, **o} for title, o in (_BOTH_PASSES | _BACKWARD).items()},
}
"""The options of `attention`, by title."""
_DIRECTIONS = ("fprop", "dgrad", "wgrad")
_CONVOLUTIONS = {
    "": {},
    " 1-D": {"axes": 1},
    " 3-D": {"axes": 3},
    " grouped": {"groups": 2},
    " uneven": {"uneven": True},
    " flipped": {"flips": True},
}
FIXED = {
    **{title: partial(layers.pointwise, title=title) for title in layers.POINTWISE},
    **{
        f"conv_{d}{name}": partial(layers.convolution, direction=d, **options)
        for d in _DIRECTIONS
        for name, options in _CONVOLUTIONS.items()
    },
    "conv_fprop in int8": partial(layers.integer_product, is_convolution=True),
    "conv_fprop in int8, cast": lambda s: layers.apply(s, "identity", layers.integer_product(s, True)),
    "matmul": layers.matmul,
    "matmul in int8": partial(layers.integer_product, is_convolution=False),
    **{
        f"matmul by {dtype}": partial(layers.mixed_matmul, dtype=dtype)
        for dtype in (torch.int8, torch.float32, torch.float8_e4m3fn)
    },
    "tensor_scalar": _with_constant,
    **{f"reduction {mode}": partial(layers.reduction, mode=mode) for mode in layers.REDUCTIONS},
    "genstats": layers.genstats,
    **{kind: partial(layers.norm, kind=kind) for kind in layers.NORMS},
    **{f"{kind}_inference": partial(layers.norm, kind=kind, trains=False) for kind in layers.NORMS},
    **{f"{kind}_backward": partial(layers.norm_backward, kind=kind) for kind in layers.NORMS},
    **{f"{kind} with a mask": partial(layers.norm_with_mask, kind=kind) for kind in ("batchnorm", "layernorm")},
    **{
        f"{k}_backward with a mask": partial(layers.norm_backward, kind=k, has_mask=True)
        for k in ("batchnorm", "layernorm")
    },
    "batchnorm without running statistics": partial(layers.norm, kind="batchnorm", keeps_running=False),
    "rmsnorm without a bias": partial(layers.norm, kind="rmsnorm", has_bias=False),
    "rmsnorm_backward without a bias": partial(layers.norm_backward, kind="rmsnorm", has_bias=False),
    "slice": layers.sliced_product,
    "slice with steps": layers.sliced_with_steps,
    "transpose": layers.transposed,
    "reshape": partial(layers.reshaped, is_logical=False),
    "reshape, logical": partial(layers.reshaped, is_logical=True),
    "concatenate": layers.concatenated,
    **{title: partial(attention, **options) for title, options in ATTENTION.items()},
    **{f"sdpa, {name}": partial(_with_implementation, name=name) for name in ("COMPOSITE", "UNIFIED")},
}
RANDOM = range(300)


def _random_attention(s):
    draw = s.random
    heads = draw.choice([(2, 2, 2), (4, 2, 2), (4, 1, 2), (3, 1, 1)])
    options = {"heads": heads, "backward": draw.random() < 0.4, "lengths": (draw.randint(2, 70), draw.randint(70, 140))}
    options |= {
        "sizes": draw.choice([(32, 32), (64, 64), (40, 40), (128, 64)]),
        "scale": draw.choice(["number", "value"]),
    }
    choices = {
        "band": SHARED_BANDS,
        "bias": [(False, True)],
        "dropout": ["seeded"],
        "padding": [True],
        "ragged": [True],
        "gaps": [True],
        "sink": [True],
    }
    options |= {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.25}
    attention(s, **options)


def _random_head(s):
    draw = s.random
    kind = draw.choices(["conv", "matmul", "norm", "pointwise", "view"], [5, 5, 3, 2, 1])[0]
    has_prologue = s.dtype is not torch.float32 and draw.random() < 0.25
    if kind == "conv":
        options = draw.choice([{}, {}, {}, *_CONVOLUTIONS.values()])
        return layers.convolution(s, draw.choice(["fprop", *_DIRECTIONS]), prologue=has_prologue, **options)
    if kind == "matmul":
        return layers.matmul(s, has_prologue)
    if kind == "norm":
        program = draw.choice([partial(layers.norm, trains=draw.random() < 0.5), layers.norm_backward])
        return program(s, draw.choice(layers.NORMS))
    if kind == "view":
        return draw.choice([layers.sliced_product, layers.concatenated, partial(layers.reshaped, is_logical=False)])(s)
    return layers.more_pointwise(s, layers.activation(s, draw.choice([3, 4, 4, 5])))


def _random(s):
    draw = s.random
    if s.dtype is not torch.float32 and draw.random() < 0.12:
        return _random_attention(s)
    value = _random_head(s)
    for _ in range(draw.choice([0, 0, 1, 1, 2, 3, 4])):
        if draw.random() < 0.1:
            s.output(value, torch.float32)
        value = layers.more_pointwise(s, value)
    if draw.random() < 0.12:
        s.output(layers.reduction(s, draw.choice(["ADD", "AMAX", "MAX", "AVG", "NORM2"]), value))
    return value


def script_of(cudnn, title, **options):
    """The program with a title or a seed, recorded in a new graph of this module's."""
    is_random = isinstance(title, int)
    dtype = torch.float32 if is_random and title % 10 == 0 else None
    s = Script(cudnn, title if is_random else zlib.crc32(title.encode()), dtype, not is_random, **options)
    if (value := (_random if is_random else FIXED[title])(s)) is not None:
        s.output(value)
    return s
