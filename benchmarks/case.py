"""What is measured: one computation, spelled for tridnn, for torch and for cuDNN's graph API."""

import abc
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import tridnn.frontend as fe

BUFFER_SETS = 4
_BYTES_PER_MICROSECOND = 3.0e6
_FLOPS_PER_MICROSECOND = {"fp32": 67e6, "tf32": 399e6, "16-bit": 798e6, "8-bit": 1596e6}

Tensors = dict[str, torch.Tensor]
Run = Callable[[int], Tensors]
"""Runs on the buffer set that a call's number selects, and returns the outputs."""
Stage = Callable[[Any, Any], dict[str, Any]]
"""Adds to a cuDNN graph, given it and the tensors as attributes, and returns its outputs."""


def like(*shape: int, dtype: torch.dtype = torch.float16, channels_last: bool = True) -> torch.Tensor:
    """A tensor without data."""
    made = torch.empty(shape, dtype=dtype, device="meta")
    return made.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else made


class Label(NamedTuple):
    """A case's cells in a table. Sizes that it does not have are empty."""

    N: int | str = ""
    C: int | str = ""
    image: str = ""
    K: int | str = ""
    taps: str = ""
    stride: int | str = ""
    note: str = ""


class Case(abc.ABC):
    """The three spellings take the tensors as attributes of `t`, and return the outputs by name."""

    group: str
    name: str
    """Its key within the group, in saved results and pinned configs."""
    label: Label
    activations: Tensors
    weights: Tensors
    """They may be prepared beforehand."""
    outputs: Tensors
    products: int
    """Multiplications, by direct arithmetic."""
    tf32 = False
    compiles = False
    """Whether `torch.compile` is a peer too."""

    @abc.abstractmethod
    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]: ...

    @abc.abstractmethod
    def in_torch(self, t: Any) -> Tensors:
        """In float64 this is the right answer."""

    @abc.abstractmethod
    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        """Each entry is one way to split the work into graphs."""

    def temporaries(self) -> Tensors:
        """What passes between cuDNN's graphs."""
        return {}

    def torch_calls(self) -> dict[str, Callable[[Any], Tensors]]:
        """torch's ways to the result that are timed."""
        return {"torch, cudnn.benchmark": self.in_torch}

    def sample(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == torch.int8:
            return torch.empty_like(tensor, device="cuda").random_(-100, 100)
        return torch.empty_like(tensor, dtype=torch.float32, device="cuda").normal_().to(tensor.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.activations.values())).dtype

    @property
    def is_exact_fp32(self) -> bool:
        return self.dtype == torch.float32 and not self.tf32

    @property
    def floor(self) -> float:
        """The microseconds that an H100 needs for the arithmetic or for the bytes, whichever is longer."""
        kind = {1: "8-bit", 2: "16-bit", 4: "tf32" if self.tf32 else "fp32"}[self.dtype.itemsize]
        traffic = sum(tensor.nbytes for tensor in (self.activations | self.weights | self.outputs).values())
        return max(2 * self.products / _FLOPS_PER_MICROSECOND[kind], traffic / _BYTES_PER_MICROSECOND)


class Data:
    """A case's random buffers, and the right outputs for the first set."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.case, self.weights = case, {name: case.sample(name, t) for name, t in case.weights.items()}
        written = case.outputs | case.temporaries()
        self.sets = [
            self.weights
            | {name: case.sample(name, tensor) for name, tensor in case.activations.items()}
            | {name: torch.empty_like(tensor, device="cuda") for name, tensor in written.items()}
            for _ in range(BUFFER_SETS)
        ]
        inputs = {name: self.sets[0][name].double() for name in case.activations | case.weights}
        exact = case.in_torch(SimpleNamespace(**inputs))
        self._expected = {name: _as_stored(exact[name], tensor.dtype) for name, tensor in case.outputs.items()}

    def __getitem__(self, call: int) -> Tensors:
        return self.sets[call % BUFFER_SETS]

    def is_right(self, run: Run, slack: float = 1) -> bool:
        for output in run(0).values():
            output.fill_(55)
        return all(self._matches(name, actual, slack) for name, actual in run(0).items() if name in self._expected)

    def _matches(self, name: str, actual: torch.Tensor, slack: float) -> bool:
        expected, dtype = self._expected[name], self.case.dtype
        actual = actual.movedim(-1, 2).flatten(1, 2) if actual.ndim == expected.ndim + 1 else actual
        by_type = {torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float8_e4m3fn: 2e-2}.get(dtype, 1e-3)
        tolerance = slack * (2e-3 if self.case.tf32 else by_type)
        return bool((actual.float().reshape(expected.shape) - expected).norm() <= tolerance * expected.norm())


def _as_stored(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.int8:
        return exact.round().clamp(-128, 127).float()
    return exact.float().to(dtype).float() if dtype.itemsize == 1 else exact.float()


def products_of(result: torch.Tensor, w: torch.Tensor) -> int:
    return result.numel() * math.prod(w.shape[1:])
