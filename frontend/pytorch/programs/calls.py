"""A call of a model: its arguments bound to `forward`'s signature, with the tensors set apart."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....layouts.errors import BadParamError, NotSupportedError
from ....ops.runtime.torch_private import is_fake
from .nests import IMMUTABLE, Container, Fixed, Nest, filled, flatten

CPU = torch.device("cpu")


class Spec(NamedTuple):
    """All that tracing knows of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device or self.device)

    def typed(self, dtype: torch.dtype) -> "Spec":
        """Of the tensor's cast to a type."""
        return self._replace(stride=self.empty("meta").to(dtype).stride(), dtype=dtype)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost in memory to the innermost."""
        return self.empty("meta").dim_order()

    def resized(self, shape: Sequence[int], order: Sequence[int] | None = None) -> "Spec":
        """A dense tensor of another shape, whose axes lie in the same order, or else in this one."""
        stride, step = [0] * len(shape), 1
        for axis in reversed(self.order if order is None else order):
            stride[axis], step = step, step * torch.sym_max(shape[axis], 1)
        return self._replace(shape=torch.Size(shape), stride=tuple(stride))

    def __str__(self) -> str:
        return f"{self.dtype} of shape {list(self.shape)}"


class CallSpec(NamedTuple):
    """A call without its tensors' values. Calls with equal specs run the same graph."""

    arguments: Container
    """By parameter name. Those that equal their defaults are left out."""
    names: tuple[str, ...]
    """What messages call the tensors, such as `x` or `inputs[0]`."""
    specs: tuple[Spec, ...]

    @property
    def device(self) -> torch.device:
        """Where the call runs. Beside a GPU's tensors, some may be on the CPU."""
        return next((spec.device for spec in self.specs if spec.device != CPU), CPU)

    @property
    def batch_size(self) -> int | None:
        """The leading size of the first tensor that has an axis."""
        return next((spec.shape[0] for spec in self.specs if spec.shape), None)

    def with_batch_size(self, size: int) -> "CallSpec":
        """With dense tensors, of which those that lead with the batch size have this one instead."""
        batch = (self.batch_size,)
        shapes = ((size, *spec.shape[1:]) if spec.shape[:1] == batch else spec.shape for spec in self.specs)
        return self._replace(specs=tuple(map(Spec.resized, self.specs, shapes)))

    def on(self, device: torch.device) -> "CallSpec":
        moved = (spec._replace(device=device) if spec.device == self.device else spec for spec in self.specs)
        return self._replace(specs=tuple(moved))

    def stand_in(self, device: str | None = None) -> "Call":
        """A call with this spec, whose tensors are uninitialised."""
        return Call(self, [spec.empty(device) for spec in self.specs])

    def __str__(self) -> str:
        tensors = (f"{name}: {spec}" for name, spec in zip(self.names, self.specs, strict=True))
        return f"({', '.join([*tensors, *_fixed_values(self.arguments)])})"


def _fixed_values(nest: Container) -> Iterator[str]:
    """Those that have names, such as keyword arguments, as text."""
    for name, item in zip(nest.keys or (), nest.items, strict=False):
        if isinstance(item, Fixed):
            yield f"{name}={item.value!r}"
        elif isinstance(item, Container):
            yield from _fixed_values(item)


class Call(NamedTuple):
    """The tensors among a call's arguments, and a hashable key for all else about it."""

    key: CallSpec
    tensors: list[Tensor]


class Binder:
    """Turns the arguments of a `forward` with this signature into calls, and back."""

    def __init__(self, signature: inspect.Signature) -> None:
        self.signature = signature
        self._positional: dict[int, CallSpec] = {}  # by their number, how plain positional tensors are bound

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        if kwargs or not all(type(argument) is Tensor and _is_strided(argument) for argument in args):
            return self._flattened(args, kwargs)
        if (known := self._positional.get(len(args))) is None:
            known = self._positional[len(args)] = self._flattened(args, kwargs).key
        return Call(CallSpec(known.arguments, known.names, tuple(map(Spec.of, args))), list(args))

    def arguments(self, key: CallSpec, tensors: Iterable[Tensor]) -> inspect.BoundArguments:
        return inspect.BoundArguments(self.signature, filled(key.arguments, iter(tensors)))

    def _flattened(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        leaves: list[tuple[str, Tensor]] = []
        nests: dict[str, Nest] = {}
        for name, value in self._bound(args, kwargs).items():
            if not _is_default(value, self.signature.parameters[name].default):
                try:
                    nests[name] = flatten(value, name, leaves)
                except NotSupportedError as error:
                    raise BadParamError(f"the input {error}") from None
        if not leaves:
            raise BadParamError("the call has no tensor among its arguments, expected at least one")
        for name, tensor in leaves:
            if not _is_strided(tensor):
                raise BadParamError(f"the input {name} is sparse or nested, expected a strided tensor")
            if is_fake(tensor):
                raise NotSupportedError(
                    "torch cannot export an int8 model or a loaded one, nor can they be quantised again"
                )
        names, tensors = zip(*leaves, strict=True)
        arguments = Container(dict, tuple(nests), tuple(nests.values()))
        return Call(CallSpec(arguments, names, tuple(map(Spec.of, tensors))), list(tensors))

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """A lone input may be passed as `x`, whatever the model calls it."""
        try:
            return self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            if not args and kwargs.keys() == {"x"}:
                return self._bound([kwargs["x"]], {})
            names = ", ".join(self.signature.parameters)
            raise BadParamError(f"the arguments do not fit the model's forward({names}): {error}") from None


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _is_default(value: object, default: object) -> bool:
    if isinstance(value, Tensor):
        return False
    return value is default or (type(value) is type(default) and isinstance(value, IMMUTABLE) and value == default)
