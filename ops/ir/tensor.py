"""The tensor descriptor."""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...layouts import DataType, Layout, fields, int8x32
from ...layouts.algebra import packed_strides
from ...layouts.dtypes import scalar
from ...layouts.errors import BadParamError, NotSupportedError
from ...layouts.views import sliced

MAX_RANK = 8
MAX_ELEMENTS = 2**40  # also from the first to the last, gaps included
VECTOR_BYTES = 16  # the widest load, and all the alignment that any kernel asks for


class TensorReordering(enum.Enum):
    """cuDNN's special orders of a filter or bias in memory."""

    NONE = 0
    INT8x32 = 1


def tensor_id(value: object, what: str) -> int:
    """An id from a non-negative integer or, as in C++, one character."""
    if isinstance(value, str):
        if len(value) != 1:
            raise BadParamError(f"{what} is {value!r}, expected an integer or a single character")
        return ord(value)
    return fields.integer(value, what, least=0)


def tensor_name(uid: int) -> str:
    """How messages call a tensor. Negative ids belong to a plan's own temporaries."""
    if uid < 0:
        return f"scratch {-uid}"
    return f"tensor {chr(uid)!r}" if uid < 128 and chr(uid).isalpha() else f"tensor {uid}"


def check_rank(dim: Sequence[object], name: str) -> None:
    if not 1 <= len(dim) <= MAX_RANK:
        raise BadParamError(f"{name}: dim has {len(dim)} axes, expected 1 to {MAX_RANK}")


@dataclass(frozen=True)
class Tensor:
    """Shape, layout, type and role of a tensor, without its data.

    `dim` and `stride` are as in cuDNN: for a vectorised tensor they count whole vectors. `shape` and `layout` count
    elements. An `alignment` of None promises nothing.

    Planning makes descriptors for parts of other tensors' memory. No builder or file has the fields in `PLACEMENT`.
    """

    id: int
    dim: tuple[int, ...]
    stride: tuple[int, ...]
    data_type: DataType
    alignment: int | None = None
    is_virtual: bool = False
    is_by_value: bool = False
    const_value: int | float | None = None
    vector_count: int = 1
    vector_dimension: int = -1
    reorder_type: TensorReordering = TensorReordering.NONE
    is_weight: bool = False
    """An input that seldom changes. Work on weights alone gets launches of its own, which `prepare` can run once."""
    label: str | None = field(default=None, compare=False, repr=False)
    """The caller's name for it. It is only ever shown."""
    buffer: "Tensor | None" = field(default=None, repr=False)
    """The tensor in whose memory it lies, if it has none of its own."""
    offset: int = field(default=0, repr=False)
    """Elements from the start of that memory to its first."""
    arrangement: Layout | None = field(default=None, repr=False)
    """Its layout, if `dim` and `stride` cannot say that."""
    is_ragged: bool = field(default=False, repr=False)
    """Whether a table says where each sample starts, so that its size is unknown. Only attention takes one."""

    PLACEMENT = ("buffer", "offset", "arrangement", "is_ragged")

    def __post_init__(self) -> None:
        self._check_extents()
        self._check_vectors()
        if self.is_by_value:
            self._check_by_value()
        if self.is_weight and self.is_virtual:
            raise BadParamError(f"{self.name}: it is both virtual and a weight, expected a weight to be an input")
        if self.reorder_type is TensorReordering.INT8x32:
            self._int8x32_layout()

    @classmethod
    def scratch(
        cls, uid: int, shape: Sequence[int], data_type: DataType, order: Sequence[int] | None = None
    ) -> "Tensor":
        """A packed virtual tensor."""
        return cls(uid, tuple(shape), packed_strides(shape, order), data_type, is_virtual=True)

    @property
    def name(self) -> str:
        """What messages call it: the caller's name, or else its id."""
        return self.label or tensor_name(self.id)

    @property
    def storage(self) -> "Tensor":
        """The tensor whose id its memory is bound or allocated under."""
        return self.buffer or self

    @property
    def dim_count(self) -> int:
        return len(self.dim)

    @property
    def packed_element_count(self) -> int:
        return math.prod(self.dim) * self.vector_count

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The logical extents: `dim`, with the lanes multiplied back in."""
        return tuple(n * self.vector_count if axis == self.vector_dimension else n for axis, n in enumerate(self.dim))

    @cached_property
    def layout(self) -> Layout:
        """The map from logical coordinates to offsets, in elements."""
        if self.arrangement:
            return self.arrangement
        if self.reorder_type is TensorReordering.INT8x32:
            return self._int8x32_layout()
        vectors = Layout.strided(self.dim, self.stride)
        return vectors.vectorize(self.vector_dimension, self.vector_count) if self.vector_count > 1 else vectors

    @cached_property
    def nbytes(self) -> int:
        """Bytes from the first element to the last, gaps included."""
        return self.layout.span * self.data_type.size

    @property
    def is_aligned(self) -> bool:
        """Whether kernels may use full-width loads. Execution sees to it for tensors that promise nothing."""
        if self.buffer:
            return self.buffer.is_aligned and self.offset * self.data_type.size % VECTOR_BYTES == 0
        return self.is_virtual or self.alignment is None or self.alignment >= VECTOR_BYTES

    @property
    def torch_shape(self) -> tuple[int, ...]:
        """The shape of the torch tensor to bind: `dim`, then the lanes if there are any."""
        return (*self.dim, self.vector_count) if self.vector_count > 1 else self.dim

    @property
    def torch_stride(self) -> tuple[int, ...]:
        """The strides of the torch tensor to bind, in elements."""
        return (*(s * self.vector_count for s in self.stride), 1) if self.vector_count > 1 else self.stride

    @cached_property
    def view_key(self) -> tuple[int, Layout, int]:
        """A key that is equal for two descriptors exactly when they put the same element at every coordinate."""
        return self.id, self.layout, self.offset

    def rearranged(self, layout: Layout, shift: int = 0) -> "Tensor":
        """Another view of the same memory, which starts `shift` elements further on."""
        split = [axis for axis, factors in enumerate(layout.axes) if len(factors) > 1]
        lanes = layout.run(split[0]) if len(split) == 1 and len(layout.axes[split[0]]) == 2 else 1
        outer = [factors[0] if factors else (1, lanes) for factors in layout.axes]
        is_vectorized = lanes > 1 and not any(stride % lanes for _, stride in outer)
        if is_vectorized:
            dim, stride = tuple(extent for extent, _ in outer), tuple(stride // lanes for _, stride in outer)
        else:
            dim, stride = layout.shape, tuple(factors[-1].stride if factors else 1 for factors in layout.axes)
        return replace(
            self,
            dim=dim,
            stride=stride,
            vector_count=lanes if is_vectorized else 1,
            vector_dimension=split[0] if is_vectorized else -1,
            reorder_type=TensorReordering.NONE,
            buffer=self.storage,
            offset=self.offset + shift,
            arrangement=layout if split and not is_vectorized else None,
        )

    def sliced(self, axis: int, picked: range) -> "Tensor | None":
        """The view of these positions along an axis, or None if no layout reaches them."""
        found = sliced(self.layout, axis, picked)
        return None if found is None else self.rearranged(*found)

    def unsqueeze(self, before: int, after: int = 0) -> "Tensor":
        """The same tensor with more axes of extent 1."""
        return replace(
            self,
            dim=(1,) * before + self.dim + (1,) * after,
            stride=(1,) * before + self.stride + (1,) * after,
            vector_dimension=self.vector_dimension + before if self.vector_count > 1 else -1,
        )

    def resized(self, change: Callable[[int], int]) -> "Tensor":
        """The descriptor with each extent, stride and offset changed, in its buffer too. If none differs, itself."""
        dim, stride, offset = tuple(map(change, self.dim)), tuple(map(change, self.stride)), change(self.offset)
        buffer = self.buffer and self.buffer.resized(change)
        arrangement = self.arrangement
        if arrangement:
            arrangement = Layout.of(*([(change(n), change(step)) for n, step in axis] for axis in arrangement.axes))
        is_same = (dim, stride, offset, arrangement) == (self.dim, self.stride, self.offset, self.arrangement)
        if is_same and buffer is self.buffer:
            return self
        return replace(self, dim=dim, stride=stride, offset=offset, buffer=buffer, arrangement=arrangement)

    def describe(self) -> str:
        traits = {
            f"{self.vector_count} lanes on axis {self.vector_dimension}": self.vector_count > 1,
            f"reordered {self.reorder_type.name}": self.reorder_type is not TensorReordering.NONE,
            f"aligned to {self.alignment}": self.alignment is not None,
            "virtual": self.is_virtual,
            "weight": self.is_weight,
            f"from element {self.offset} of {self.storage.name}": bool(self.offset) or self.storage.id != self.id,
            "in a layout of several strides per axis": self.arrangement is not None,
            "ragged": self.is_ragged,
            "by value": self.is_by_value,
            f"constant {self.const_value}": self.const_value is not None,
        }
        shown = "".join(f", {trait}" for trait, holds in traits.items() if holds)
        return f"{self.name}: {self.data_type}, dim {list(self.dim)}, stride {list(self.stride)}{shown}"

    def _check_extents(self) -> None:
        check_rank(self.dim, self.name)
        if len(self.stride) != len(self.dim):
            raise BadParamError(
                f"{self.name}: stride {list(self.stride)} has {len(self.stride)} axes, "
                f"expected {len(self.dim)} like dim {list(self.dim)}"
            )
        dim = list(map(int, self.dim))  # the arithmetic of Sizes is slow, and their largest values are enough here
        vectors = 1 + sum((extent - 1) * int(step) for extent, step in zip(dim, self.stride, strict=True))
        if (size := max(math.prod(dim), vectors) * self.vector_count) > MAX_ELEMENTS:
            raise NotSupportedError(
                f"{self.name}: dim {list(self.dim)} with stride {list(self.stride)} covers {size} elements, "
                f"and the limit is {MAX_ELEMENTS}"
            )
        if self.alignment is not None and self.alignment.bit_count() != 1:
            raise BadParamError(f"{self.name}: alignment is {self.alignment}, expected a power of two")

    def _check_vectors(self) -> None:
        if self.vector_count > 1 and not 0 <= self.vector_dimension < len(self.dim):
            raise BadParamError(
                f"{self.name}: the vector dimension is {self.vector_dimension}, expected 0 to {len(self.dim) - 1}"
            )

    def _check_by_value(self) -> None:
        if self.packed_element_count != 1:
            raise BadParamError(f"{self.name}: dim is {list(self.shape)}, expected all ones for a by-value tensor")
        if self.is_virtual:
            raise BadParamError(f"{self.name}: it is both virtual and by-value, expected at most one")
        if self.const_value is not None:
            scalar(self.const_value, self.data_type, f"{self.name}: the constant value")

    def _strides_hint(self) -> str:
        if self.vector_count == 1:
            return ""
        return f". Its strides count vectors of {self.vector_count}, not elements; without set_stride they are packed"

    def _int8x32_layout(self) -> Layout:
        if Layout.strided(self.dim, self.stride) != Layout.strided(self.dim, packed_strides(self.dim)):
            raise BadParamError(
                f"{self.name}: stride is {list(self.stride)}, "
                f"expected the packed {list(packed_strides(self.dim))} for a tensor reordered as INT8x32"
                + self._strides_hint()
            )
        if self.data_type is DataType.FLOAT and max(self.shape) == self.packed_element_count:
            (channels,) = int8x32.bias_layout(self.packed_element_count, self.name).axes
            return Layout.of(*(channels if extent > 1 else () for extent in self.shape))
        if self.data_type is not DataType.INT8 or self.vector_count != 32 or self.vector_dimension not in (1, 2):
            raise BadParamError(
                f"{self.describe()}; expected the INT8x32 order on a FLOAT bias with one axis above 1, "
                "or on an INT8 filter with set_vector_count_and_dimension(32, 1)"
            )
        if self.vector_dimension == 1:
            try:
                return int8x32.filter_layout(self.shape, self.name)
            except BadParamError as error:
                K, *rest = self.dim
                raise BadParamError(
                    f"{self.name} has K = {K}. K counts single filters and is not divided by 32, so {K * 32} filters "
                    f"need set_dim({[K * 32, *rest]}). If K is right: {error}"
                ) from None
        groups, filters, *rest = self.shape
        layout = int8x32.filter_layout([groups * filters, *rest], self.name)
        try:
            return layout.split(0, groups)
        except NotSupportedError:
            raise NotSupportedError(
                f"{self.name}: groups of {filters} filters straddle the int8x32 order's blocks of 8; "
                f"describe the same bytes without the group axis, as K = {groups * filters}"
            ) from None


class Scratch:
    """Hands out temporaries. Their ids count down from `first`, which is negative, so they never meet a user's."""

    def __init__(self, first: int = -1) -> None:
        self._ids = itertools.count(first, -1)

    def new_id(self) -> int:
        return next(self._ids)

    def tensor(self, shape: Sequence[int], data_type: DataType, order: Sequence[int] | None = None) -> Tensor:
        return Tensor.scratch(self.new_id(), shape, data_type, order)

    def like(self, other: Tensor) -> Tensor:
        """A packed temporary with another tensor's shape, type, name and order of axes."""
        return replace(self.tensor(other.shape, other.data_type, other.layout.order), label=other.label)
