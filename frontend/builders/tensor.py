"""The builder of tensor descriptors."""

from collections.abc import Sequence
from typing import Self

import torch

from ...layouts import DataType, fields
from ...layouts.algebra import packed_strides
from ...layouts.dtypes import scalar
from ...layouts.errors import NotSupportedError
from ...ops.ir.tensor import Tensor, TensorReordering, check_rank, tensor_id, tensor_name
from .base import Builder
from .likely_mistakes import warn_of_element_strides


class TensorBuilder(Builder):
    """Builds a `Tensor` descriptor. It needs an id, dims and a data type."""

    def set_id(self, uid: int | str) -> Self:
        """A non-negative integer or one character. Descriptors with the same id are the same tensor."""
        return self._set(id=uid)

    def set_name(self, name: str) -> Self:
        """What errors, `explain` and pictures call the tensor, in the place of its id."""
        return self._set(name=name)

    def set_weight(self, weight: bool = True) -> Self:
        """An input that seldom changes. Work on weights alone is done first, and `prepare` can do it once."""
        return self._set(weight=weight)

    def set_data_type(self, data_type: DataType | torch.dtype) -> Self:
        return self._set(data_type=data_type)

    def set_dim(self, dim: Sequence[int]) -> Self:
        """Sizes in logical order (N, C, spatial axes), whatever the layout. Only a vectorised axis counts vectors."""
        return self._set(dim=dim)

    def set_stride(self, stride: Sequence[int]) -> Self:
        """Strides in elements, or in vectors if the tensor is vectorised. The default is packed row-major."""
        return self._set(stride=stride)

    def set_alignment(self, alignment: int) -> Self:
        """Promise that the address is a multiple of this many bytes. `execute` holds the tensor to it."""
        return self._set(alignment=alignment)

    def set_virtual(self, virtual: bool = True) -> Self:
        """An intermediate result that the caller never binds."""
        return self._set(virtual=virtual)

    def set_by_value(self, by_value: bool = True) -> Self:
        """A scalar that is bound as a Python number."""
        return self._set(by_value=by_value)

    def set_const_value(self, value: float) -> Self:
        """A scalar that is fixed now, and never bound."""
        return self._set(const_value=value)

    def set_vector_count_and_dimension(self, count: int, dimension: int) -> Self:
        """Lanes per vector and the axis that they belong to: (32, 1) for NCHW_VECT_C, and (1, -1) for none."""
        return self._set(vector_count=count, vector_dimension=dimension)

    def set_reorder_type(self, reorder_type: TensorReordering) -> Self:
        """Declare that the buffer is already in cuDNN's order, as `reorder_filter_and_bias_int8x32` leaves it."""
        return self._set(reorder_type=reorder_type)

    def set_ragged_offset(self, offsets: Tensor) -> Self:
        raise NotSupportedError(
            "ragged descriptors are not supported; give attention its set_ragged_offset_q_desc, or pad each batch entry"
        )

    def clone_from(self, tensor: Tensor, uid: int | str) -> Self:
        """Take every field of `tensor` but its id, name and constant value. Later setters override them."""
        fields.instance(tensor, Tensor, "the tensor to clone")
        copied = ("dim", "stride", "data_type", "alignment", "vector_count", "vector_dimension", "reorder_type")
        self._set(**{name: getattr(tensor, name) for name in copied})
        return self._set(id=uid, virtual=tensor.is_virtual, by_value=tensor.is_by_value, weight=tensor.is_weight)

    def build(self) -> Tensor:
        given = self._fields
        uid = tensor_id(self._required("id"), "a tensor's id")
        label = None if given.get("name") is None else fields.text(given["name"], f"{tensor_name(uid)}: the name")
        name = label or tensor_name(uid)
        extents = fields.ordered(self._required("dim", name), f"{name}: dim")
        check_rank(extents, name)
        dim = fields.integers(extents, f"{name}: dim", least=1)
        data_type = DataType.of(self._required("data_type", name), f"{name}: data_type")
        lanes = fields.integer(given.get("vector_count", 1), f"{name}: the vector count", least=1)
        axis = fields.integer(given.get("vector_dimension", -1), f"{name}: the vector dimension")
        alignment = given.get("alignment")
        value = given.get("const_value")
        reorder_type = given.get("reorder_type", TensorReordering.NONE)
        tensor = Tensor(
            uid,
            dim,
            fields.integers(given["stride"], f"{name}: stride", least=0) if "stride" in given else packed_strides(dim),
            data_type,
            alignment=None if alignment is None else fields.integer(alignment, f"{name}: alignment", least=1),
            is_virtual=fields.instance(given.get("virtual", False), bool, f"{name}: virtual"),
            is_by_value=fields.instance(given.get("by_value", False), bool, f"{name}: by_value") or value is not None,
            const_value=None if value is None else scalar(value, data_type, f"{name}: the constant value"),
            vector_count=lanes,
            vector_dimension=axis if lanes > 1 else -1,
            reorder_type=fields.instance(reorder_type, TensorReordering, f"{name}: reorder_type"),
            is_weight=fields.instance(given.get("weight", False), bool, f"{name}: weight"),
            label=label,
        )
        warn_of_element_strides(tensor)
        return tensor
