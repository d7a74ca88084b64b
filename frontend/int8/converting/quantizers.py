"""Swap the fake-quantising modules of torch and torchao for ones that no longer learn.

They are known by their attributes, so that neither library need be imported.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ....layouts.errors import BadParamError, NotSupportedError
from . import grids

_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
_PACKED = ("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")
_CALIBRATE = "run it on some batches with its observers enabled"


class Fixed(nn.Module):
    """Rounds with given scales: one in all, one for each index along an axis, or one for each block of some sizes."""

    def __init__(self, scale: Tensor, zero_point: Tensor, low: int, high: int, along: int | tuple[int, ...]) -> None:
        super().__init__()
        self.scale, self.zero_point = nn.Buffer(scale.detach().float()), nn.Buffer(zero_point.detach().float().round())
        self.low, self.high, self.along = low, high, along

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.along, int):
            return grids.per_channel(x, self.scale, self.zero_point, self.along, self.low, self.high).fake_quantize(x)
        grid = grids.per_block(x, self.along, self.scale, self.zero_point, torch.int8, self.low, self.high)
        return grid.fake_quantize(x)


class Dynamic(nn.Module):
    """Rounds with one scale, which it finds from each input as this observer would."""

    def __init__(self, observer: Any) -> None:
        super().__init__()
        self.options = observer.quant_min, observer.quant_max, float(observer.eps), observer.qscheme in _SYMMETRIC

    def forward(self, x: Tensor) -> Tensor:
        return grids.dynamic(x, *self.options).fake_quantize(x)


class Uncalibrated(nn.Module):
    """Stands for a quantiser that has seen no values, which is a fault only if the model calls it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.message = f"the model's quantiser {name} has not seen any values; {_CALIBRATE}"

    def forward(self, x: Tensor) -> Tensor:
        raise BadParamError(self.message)


def refuse_packed_weights(model: object) -> None:
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        origin = type(module).__module__
        has_packed_type = origin.startswith(_PACKED) and not origin.endswith("functional_modules")
        if has_packed_type or any(type(w).__module__.startswith("torchao.") for w in module.parameters(recurse=False)):
            raise BadParamError(
                f"{name or 'the model'} is already packed for torch's own kernels; pass the model as it was after "
                "prepare_qat or QATConfig's prepare step, or quantise the float model with PT2E or int8.quantize"
            )


def freeze_quantizers(model: nn.Module) -> bool:
    """Swap them in place, and say whether any is enabled. An observer by itself changes no value, and is dropped."""
    swaps = _swap_children(model, "")
    enabled = [new for new in swaps.values() if not isinstance(new, nn.Identity)]
    if swaps and not any(hasattr(old, "fake_quant_enabled") or _is_torchao_qat(old) for old in swaps):
        raise BadParamError(
            f"the model has only observers, which round nothing; if it is from prepare_pt2e, {_CALIBRATE} and call "
            "convert_pt2e, and otherwise call int8.quantize on the float model"
        )
    if enabled and all(isinstance(new, Uncalibrated) for new in enabled):
        raise BadParamError(f"the model's quantisers have not seen any values; {_CALIBRATE}")
    return bool(enabled)


def _swap_children(parent: nn.Module, prefix: str) -> dict[nn.Module, nn.Module]:
    swaps = {}
    for path, child in list(parent.named_modules(remove_duplicate=False)):
        if path and "." not in path:  # `named_children` would skip a second name for a shared quantiser
            if frozen := _frozen(child, parent, prefix + path):
                swaps[child] = frozen
                setattr(parent, path, frozen)
            else:
                swaps |= _swap_children(child, f"{prefix}{path}.")
    return swaps


def _is_torchao_qat(module: nn.Module) -> bool:
    return any(kind.__name__ == "FakeQuantizerBase" for kind in type(module).__mro__)


def _frozen(module: Any, parent: nn.Module, name: str) -> nn.Module | None:
    """What takes a quantiser's or an observer's place, and None for any other module."""
    if hasattr(module, "fake_quant_enabled"):
        return _frozen_fake_quantize(module, name) if module.fake_quant_enabled else nn.Identity()
    if _is_torchao_qat(module):
        return _frozen_torchao_qat(module, parent) if getattr(module, "enabled", True) else nn.Identity()
    return nn.Identity() if hasattr(module, "calculate_qparams") else None


def _frozen_fake_quantize(module: Any, name: str) -> nn.Module:
    observer = module.activation_post_process
    if getattr(module, "is_dynamic", False) and not hasattr(module, "block_size"):
        return Dynamic(observer)
    least = getattr(observer, "min_val", torch.zeros(1))
    has_observed = least.numel() and least.isfinite().all() and getattr(module, "block_size", ()) is not None
    if module.scale is None or not (has_observed or (module.scale != 1).any()):
        return Uncalibrated(name)
    if hasattr(module, "block_size"):
        if module.is_dynamic or module.zero_point_domain.name == "FLOAT":
            raise NotSupportedError(f"{name} is dynamic by blocks, or has a float zero point; call convert_pt2e first")
        limits = torch.iinfo(module.target_dtype)
        low, high = (limits.min, limits.max) if module.quant_min is None else (module.quant_min, module.quant_max)
        return Fixed(module.scale, module.zero_point, low, high, tuple(module.block_size))
    if hasattr(module, "is_symmetric_quant") and has_observed:  # the fused kind updates its scale only as it rounds
        module.disable_observer()
        module(least.new_zeros(*[1] * module.ch_axis, least.numel(), 1))
    zero_point = module.zero_point.clamp(module.quant_min, module.quant_max)
    return Fixed(module.scale, zero_point, module.quant_min, module.quant_max, module.ch_axis)


def _frozen_torchao_qat(module: Any, parent: Any) -> nn.Module:
    """A layer's integer weight quantiser gets its present scales. Any other is traced as it is."""
    config = module.config
    is_integer = hasattr(config, "zero_point_domain") and config.zero_point_domain.name != "FLOAT"
    is_for_weights = module is getattr(parent, "weight_fake_quantizer", None)
    if not (is_integer and is_for_weights):
        return module
    module(parent.weight.detach())
    bits = int(str(config.dtype).lower().rpartition("int")[2])
    low = 0 if "uint" in str(config.dtype).lower() else -(2 ** (bits - 1))
    block = (1, parent.weight.numel() // module.scale.numel())
    return Fixed(module.scale, module.zero_point, low, low + 2**bits - 1, block)
