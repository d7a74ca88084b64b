"""The arity and the torch function of each pointwise mode, at its default attributes."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "RELU": F.relu,
    "TANH": torch.tanh,
    "SIGMOID": torch.sigmoid,
    "ELU": F.elu,
    "GELU": F.gelu,
    "GELU_APPROX_TANH": lambda x: F.gelu(x, approximate="tanh"),
    "SOFTPLUS": F.softplus,
    "SWISH": F.silu,
}


def gradient(function):
    def backward(x, dy):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, dy)[0]

    return backward


UNARY = "ABS NEG CEIL FLOOR EXP LOG SQRT RSQRT RECIPROCAL SIN COS TAN ERF LOGICAL_NOT".split()  # noqa: SIM905
BINARY = "ADD SUB MUL DIV POW LOGICAL_AND LOGICAL_OR".split()  # noqa: SIM905
REFERENCES = {
    **{mode: (1, getattr(torch, mode.lower())) for mode in UNARY},
    **{mode: (2, getattr(torch, mode.lower())) for mode in BINARY},
    **{f"CMP_{name.upper()}": (2, getattr(torch, name)) for name in ("eq", "gt", "ge", "lt", "le")},
    **{f"{name}_FWD": (1, function) for name, function in ACTIVATIONS.items()},
    **{f"{name}_BWD": (2, gradient(function)) for name, function in ACTIVATIONS.items()},
    "CMP_NEQ": (2, torch.ne),
    "MIN": (2, torch.fmin),
    "MAX": (2, torch.fmax),
    "MOD": (2, torch.fmod),
    "ADD_SQUARE": (2, lambda x, b: x + b * b),
    "IDENTITY": (1, lambda x: x),
    "GEN_INDEX": (1, lambda x: torch.arange(x.shape[1]).view(1, -1, 1, 1).expand(x.shape)),
    "BINARY_SELECT": (3, lambda x, b, t: torch.where(t != 0, x, b)),
}
