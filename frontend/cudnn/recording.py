"""The part of a graph that makes tensors and records nodes, and the way a function becomes one of its methods."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec

import torch

from ..core.arrays import Array
from . import enums
from .arguments import checked
from .buffers import array_of
from .lowering import Lowering
from .nodes import Node, ScoreMod
from .tensors import tensor

P = ParamSpec("P")
Ports = Sequence[str | None] | Callable[[Mapping[str, Any]], Sequence[str | None]]
"""An operation's output ports, or a function that gives them from its arguments. None is returned as it is."""
_Tensor = tensor  # in the class below, that name is a method's
_NO_UID = -1


class Recording:
    """A graph's tensors and nodes."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._made: list[_Tensor] = []

    def tensor(
        self,
        dim: Sequence[int],
        stride: Sequence[int] | None = None,
        data_type: enums.data_type | torch.dtype = enums.data_type.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: _Tensor | None = None,
        reordering_type: enums.tensor_reordering = enums.tensor_reordering.NONE,
        name: str = "",
        uid: int = _NO_UID,
        ragged_offset_multiplier: int = 1,
    ) -> _Tensor:
        """A new tensor. Without strides it is row-major."""
        made = self._new_tensor().update(
            dim=dim,
            stride=() if stride is None else stride,
            data_type=data_type,
            is_virtual=is_virtual,
            is_pass_by_value=is_pass_by_value,
            ragged_offset=ragged_offset,
            reordering_type=reordering_type,
            name=name,
            ragged_offset_multiplier=ragged_offset_multiplier,
        )
        return made if uid == _NO_UID else made.set_uid(uid)

    def tensor_like(self, input: _Tensor | Array, name: str = "") -> _Tensor:
        """A copy of a tensor without its uid, or a tensor for an array. One for a CPU array is pass-by-value."""
        if isinstance(input, _Tensor):
            made = self._new_tensor()
            made.given = made.current = input.current
            return made.set_name(name)
        array = array_of(input, "the argument of tensor_like")
        dim, stride = array.shape or (1,), array.stride() or (1,)
        return self.tensor(dim, stride, array.dtype, is_pass_by_value=array.is_cpu, name=name)

    def tensor_scalar(self, value: float, scalar_type: enums.scalar_type) -> _Tensor:
        """A constant, which needs no buffer and takes the rank of the operation that uses it."""
        value = checked(value, int | float, "tensor_scalar's value")
        kind = enums.data_type.FLOAT
        if isinstance(value, int):
            kind = enums.data_type.INT32 if -(2**31) <= value < 2**31 else enums.data_type.INT64
        is_fixed = checked(scalar_type, enums.scalar_type, "scalar_type") is enums.scalar_type.COMPILE_TIME_CONST
        made = self.tensor([1], [1], kind, is_pass_by_value=True)
        return made.update(constant=value, is_compile_time_constant=is_fixed)

    def _new_tensor(self) -> _Tensor:
        self._made.append(made := _Tensor())
        return made

    def _trace(self, mod: ScoreMod) -> None:
        """Call a callback with this graph, and move the nodes that it adds to the `ScoreMod`."""
        assert mod.callback
        outer, self._nodes = self._nodes, []
        try:
            mod.result = checked(mod.callback(self, mod.argument), _Tensor, "the result of a score_mod")
            mod.nodes = self._nodes
        finally:
            self._nodes = outer


class Method(Generic[P]):
    """A method of a graph that records a call of a function. `validate` makes that call, with a `Lowering`.

    The function's annotations are checked as it is recorded. With several forms, the first that fits is taken.
    """

    def __init__(self, ports: Ports, form: Callable[Concatenate[Lowering, P], None], *more: Callable[..., None]):
        self._ports, self._forms = ports, {each: inspect.signature(each) for each in (form, *more)}
        functools.update_wrapper(self, form)

    def __set_name__(self, owner: type, name: str) -> None:
        self.__name__ = vars(self).setdefault("_first_name", name)

    def __get__(self, graph: Recording | None, owner: type | None = None) -> Callable[..., Any]:
        return self if graph is None else types.MethodType(self, graph)

    def __call__(self, graph: Recording, /, *args: Any, **keywords: Any) -> Any:
        form, arguments = self._bound(args, keywords)
        ports = self._ports(arguments) if callable(self._ports) else self._ports
        node = Node(self.__name__, arguments.get("name") or str(len(graph._nodes)), form, arguments, {})
        for port in filter(None, ports):
            name = node.name + port if port.startswith("_") else f"{node.name}::{port}"
            node.outputs[port] = graph._new_tensor().update(name=name, is_virtual=True)
        graph._nodes.append(node)
        results = [node.outputs[port] if port else None for port in ports]
        return results if len(results) > 1 else results[0]

    def _bound(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Callable[..., None], dict[str, Any]]:
        """The form that takes these arguments, and their checked values by keyword."""
        faults = []
        for form, signature in self._forms.items():
            try:
                _, *given = signature.bind(None, *args, **keywords).arguments.items()
                return form, {key: _argument(key, value, signature.parameters[key].annotation) for key, value in given}
            except TypeError as fault:
                faults.append(str(fault))
        raise TypeError(f"{self.__name__}: {'; or else '.join(dict.fromkeys(faults))}")


def _argument(keyword: str, value: Any, annotation: Any) -> Any:
    if callable(value) and ScoreMod in getattr(annotation, "__args__", ()):
        return ScoreMod(value, tensor().update(name=f"the argument of {keyword}", is_virtual=True))
    return checked(value, annotation, keyword)
