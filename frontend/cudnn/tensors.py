"""cuDNN's mutable tensor."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from . import enums
from .arguments import checked


class Attributes(NamedTuple):
    """The fields of a `tensor` at one moment, apart from its uid. Each is named as its setter is."""

    name: str = ""
    dim: Sequence[int] = ()
    stride: Sequence[int] = ()
    data_type: enums.data_type = enums.data_type.NOT_SET
    is_virtual: bool = False
    is_pass_by_value: bool = False
    reordering_type: enums.tensor_reordering = enums.tensor_reordering.NONE
    alignment: int = 16
    vector_count: int = 1
    vector_dimension: int = -1
    ragged_offset: "tensor | None" = None
    ragged_offset_multiplier: int = 1
    constant: int | float | None = None
    """The value of a `tensor_scalar`."""
    is_compile_time_constant: bool = False


class tensor:
    """A tensor of a graph, without its data. Setters return it, and `validate` infers what they have left out."""

    def __init__(self) -> None:
        self.given = Attributes()
        """What the program has set."""
        self.current = self.given
        """The same, with what has been inferred."""
        self.uid: int | None = None

    def update(self, **attributes: Any) -> Self:
        """Set fields of `Attributes`, with their types checked."""
        values = {name: checked(value, _TYPES[name], f"a tensor's {name}") for name, value in attributes.items()}
        self.given, self.current = self.given._replace(**values), self.current._replace(**values)
        return self

    def set_name(self, name: str) -> Self:
        return self.update(name=name)

    def set_dim(self, dim: Sequence[int]) -> Self:
        return self.update(dim=dim)

    def set_stride(self, stride: Sequence[int]) -> Self:
        return self.update(stride=stride)

    def set_data_type(self, data_type: enums.data_type | torch.dtype = enums.data_type.NOT_SET) -> Self:
        return self.update(data_type=data_type)

    def set_uid(self, uid: int) -> Self:
        self.uid = checked(uid, int, "a tensor's uid")
        return self

    def set_is_virtual(self, is_virtual: bool) -> Self:
        return self.update(is_virtual=is_virtual)

    def set_output(self, is_output: bool) -> Self:
        return self.update(is_virtual=not checked(is_output, bool, "set_output's argument"))

    def set_is_pass_by_value(self, is_pass_by_value: bool) -> Self:
        return self.update(is_pass_by_value=is_pass_by_value)

    def set_ragged_offset(self, ragged_offset: "tensor | None") -> Self:
        """A tensor that holds the element at which each sample starts."""
        return self.update(ragged_offset=ragged_offset)

    def set_ragged_offset_multiplier(self, multiplier: int) -> Self:
        return self.update(ragged_offset_multiplier=multiplier)

    def set_reordering_type(self, reordering_type: enums.tensor_reordering) -> Self:
        return self.update(reordering_type=reordering_type)

    def set_alignment(self, alignment: int) -> Self:
        return self.update(alignment=alignment)

    def set_vector_count_and_dimension(self, count: int, axis: int) -> Self:
        return self.update(vector_count=count, vector_dimension=axis)

    def get_name(self) -> str:
        return self.current.name

    def get_dim(self) -> list[int]:
        return list(self.current.dim)

    def get_stride(self) -> list[int]:
        return list(self.current.stride)

    def get_data_type(self) -> enums.data_type:
        return self.current.data_type

    def get_uid(self) -> int:
        """0 until one is set or assigned."""
        return self.uid or 0

    def get_is_virtual(self) -> bool:
        return self.current.is_virtual

    def get_is_pass_by_value(self) -> bool:
        return self.current.is_pass_by_value

    def get_has_compile_time_constant(self) -> bool:
        return self.current.is_compile_time_constant

    def get_ragged_offset_multiplier(self) -> int:
        return self.current.ragged_offset_multiplier

    def get_reordering_type(self) -> enums.tensor_reordering:
        return self.current.reordering_type

    def get_alignment(self) -> int:
        return self.current.alignment

    def get_vector_count(self) -> int:
        return self.current.vector_count

    def get_vector_dimension(self) -> int:
        return self.current.vector_dimension

    def __repr__(self) -> str:
        shown = self.current._asdict() | {"uid": self.get_uid(), "uid_assigned": self.uid is not None}
        return json.dumps(shown, default=lambda value: value.get_name() if isinstance(value, tensor) else value.name)


_TYPES = Attributes.__annotations__ | {"ragged_offset": tensor | None}
