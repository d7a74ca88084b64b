"""Global switches of torch that a caller may have set."""

import contextlib

import torch


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def ieee_convolutions():
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        yield
        assert conv.fp32_precision == "ieee"
    finally:
        conv.fp32_precision = before


MODES = [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu"), float64_by_default, ieee_convolutions]
