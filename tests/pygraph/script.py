"""One program for either library: its graph and its data, beside what float64 torch makes of them."""

import math
import random
from typing import Any, NamedTuple

import torch

NAMES = {torch.float16: "HALF", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Value(NamedTuple):
    tensor: Any
    exact: Any
    """A float64 tensor, or for an output a function of all the results that gives one."""

    @property
    def dim(self):
        return list(self.exact.shape)


def strides(dim, order):
    """Packed. The order is "rows", "channels_last", or the axes from the slowest to the fastest."""
    order = {"rows": range(len(dim)), "channels_last": (0, *range(2, len(dim)), 1)}.get(order, order)
    return list(torch.empty_permuted(dim, tuple(order), device="meta").stride())


def places_of(dim, stride, starts=None):
    """Each element's offset. `starts` takes the place of the first stride."""
    places = torch.arange(dim[0]) * stride[0] if starts is None else starts[: dim[0]].long()
    for extent, step in zip(dim[1:], stride[1:], strict=True):
        places = places[..., None] + torch.arange(extent) * step
    return places


def packed_bits(flags):
    padded = torch.nn.functional.pad(flags.long(), (0, -flags.shape[-1] % 8))
    return (padded.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).to(torch.uint8)


class Output(NamedTuple):
    value: Value
    starts: torch.Tensor | None
    exists: torch.Tensor | bool
    """Which elements have a place in memory."""
    is_defined: torch.Tensor | bool
    """Which of those cuDNN promises a value for."""


class Shown(NamedTuple):
    """What a tensor's getters give."""

    dim: list
    stride: list
    type: str
    is_virtual: bool


class Script:
    def __init__(self, cudnn, seed, dtype=None, is_usual=False, **options):
        """A usual one keeps to the sizes and layouts that cuDNN's engines take."""
        self.cudnn, self.random, self._generator = cudnn, random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype = dtype or self.random.choice([torch.float16, torch.float16, torch.bfloat16])
        self.types, self.is_usual = cudnn.data_type, is_usual
        io, wide = getattr(self.types, NAMES[self.dtype]), self.types.FLOAT
        self.g = cudnn.pygraph(io_data_type=io, intermediate_data_type=wide, compute_data_type=wide, **options)
        self.tensors, self.buffers, self.outputs = [], {}, []

    def normal(self, dim, scale=1.0):
        """With no more digits than any of the types has."""
        return (torch.randn(dim, generator=self._generator) * scale).bfloat16().half().double()

    def input(self, values, order="rows", dtype=None, *, stride=None, starts=None, exists=True):
        """From values, or from a dim for random ones. Memory between its elements holds NaN."""
        exact = values if isinstance(values, torch.Tensor) else self.normal(values)
        dtype, stride = dtype or self.dtype, stride or strides(exact.shape, order)
        tensor = self.g.tensor(dim=exact.shape, stride=stride, data_type=dtype)
        places, exists = places_of(exact.shape, stride, starts), torch.as_tensor(exists).expand(exact.shape)
        memory = torch.full((int(places.where(exists, 0).max()) + 1,), math.nan if dtype.is_floating_point else 0).to(
            dtype
        )
        memory[places[exists]] = exact.to(dtype)[exists]
        self.buffers[tensor] = packed_bits(memory) if dtype is torch.bool else memory
        return self.result(tensor, exact.to(dtype).double())

    def scalar(self, number, rank, dtype=torch.float32):
        """It is passed by value."""
        example = torch.full([1] * rank, number, dtype=dtype)
        tensor = self.g.tensor_like(example)
        self.buffers[tensor] = example
        return self.result(tensor, example.double())

    def result(self, tensor, exact):
        self.tensors.append(tensor)
        return Value(tensor, exact)

    def output(self, value, dtype=None, *, starts=None, exists=True, is_defined=True):
        value.tensor.set_output(True)
        if dtype:
            value.tensor.set_data_type(dtype)
        self.outputs.append(Output(value, starts, exists, is_defined))
        return value

    def inferred(self):
        self.g.validate()
        return self.attributes()

    def attributes(self):
        return [Shown(t.get_dim(), t.get_stride(), t.get_data_type().name, t.get_is_virtual()) for t in self.tensors]

    def build(self):
        self.g.build([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])

    def run(self):
        """The outputs by tensor, in float64. What lies between a float output's elements must stay as it was."""
        data = {t: buffer if t.get_is_pass_by_value() else buffer.to(DEVICE) for t, buffer in self.buffers.items()}
        layouts = {}
        for (tensor, _), starts, exists, _ in self.outputs:
            places = places_of(tensor.get_dim(), tensor.get_stride(), starts)
            layouts[tensor] = places, exists = places, torch.as_tensor(exists).expand(places.shape)
            dtype = self.cudnn.datatypes._cudnn_to_torch_data_type(tensor.get_data_type())
            count = int(places.where(exists, 0).max()) + 1 + 64
            data[tensor] = torch.full((count,), 96, device=DEVICE).to(torch.uint8 if dtype is torch.bool else dtype)
        self.g.execute(data, torch.full((self.g.get_workspace_size(),), 0x7B, dtype=torch.uint8, device=DEVICE))
        results = {}
        for tensor, (places, exists) in layouts.items():
            memory = data[tensor].cpu()
            if tensor.get_data_type() == self.types.BOOLEAN:
                memory = (memory[:, None] >> torch.arange(8) & 1).flatten()
            else:
                assert (memory.double().index_fill(0, places[exists], 96) == 96).all(), "a write outside the output"
            results[tensor] = memory.double()[places.where(exists, 0)]
        return results

    def check(self, results, only_defined=False, least_tolerance=0):
        """Each output is within a few roundings of its largest value."""
        tolerance = max(2e-5 if self.dtype is torch.float32 else 3 * torch.finfo(self.dtype).eps, least_tolerance)
        for (tensor, exact), _, exists, is_defined in self.outputs:
            found, exact = results[tensor], exact(results) if callable(exact) else exact
            if exact is not None:
                counts = (torch.as_tensor(exists) & (is_defined if only_defined else True)).expand(found.shape)
                assert found.shape == exact.shape
                found, exact = found[counts], exact[counts]
                largest = float(exact.nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0
                error = max(largest, 0.05) * tolerance if tensor.get_data_type().name[:3] != "INT" else 0
                torch.testing.assert_close(found, exact, rtol=0, atol=error, msg=f"{tensor.get_name()}: {{}}".format)
