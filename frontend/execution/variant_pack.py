"""The variant pack: the data for one execution."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch

from ...layouts import fields
from ...layouts.errors import BadParamError
from ...ops.ir.tensor import tensor_id, tensor_name
from ..builders.base import Builder
from ..core.arrays import Array
from ..core.workspace import Workspace


class HasId(Protocol):
    """Anything that carries a tensor's id: a descriptor or a symbol."""

    @property
    def id(self) -> int: ...


Key = int | str | HasId
"""Names a tensor: its id, its descriptor, or a `GraphBuilder` symbol."""
Data = Array | float
"""A torch tensor or another DLPack array, or a number for a by-value tensor."""


def id_of(key: Key) -> int:
    return tensor_id(getattr(key, "id", key), "a tensor's id")


def by_id(pairs: Iterable[tuple[Key, Data]]) -> dict[int, Data]:
    """The data by tensor id. Raises if two keys name one tensor."""
    listed = [(id_of(key), data) for key, data in pairs]
    found = dict(listed)
    if len(found) < len(listed):
        repeated, _ = Counter(uid for uid, _ in listed).most_common(1)[0]
        raise BadParamError(f"{tensor_name(repeated)} is bound more than once")
    return found


@dataclass(frozen=True, eq=False)
class VariantPack:
    """The data and the workspace of one execution. Packs compare by identity, as the tensors in them do."""

    uids: tuple[int, ...]
    data_pointers: tuple[Data, ...]
    workspace_pointer: Array | Workspace | None = None

    def describe(self) -> str:
        def shown(data: Data) -> str:
            if isinstance(data, torch.Tensor):
                return f"{data.dtype} {list(data.shape)} on {data.device}"
            return f"a {type(data).__name__}" if hasattr(data, "__dlpack__") else str(data)

        return "\n".join(f"{tensor_name(u)}: {shown(d)}" for u, d in zip(self.uids, self.data_pointers, strict=True))


class VariantPackBuilder(Builder):
    """Builds a `VariantPack`. As in C++, repeated calls of `set_uids` and `set_data_pointers` append."""

    def set_uids(self, uids: Sequence[Key]) -> Self:
        return self._append("uids", fields.sequence(uids, "the uids"))

    def set_data_pointers(self, data: Sequence[Data] | Mapping[Any, Data]) -> Self:
        """Torch tensors, and Python numbers for by-value tensors: in the order of the uids, or as a mapping by uid."""
        if isinstance(data, Mapping):
            return self._append("pairs", tuple(data.items()))
        if hasattr(data, "__dlpack__"):
            raise BadParamError("set_data_pointers was given one tensor, expected a list of them")
        return self._append("data", fields.sequence(data, "the data pointers"))

    def set_workspace_pointer(self, workspace: Array | Workspace | None) -> Self:
        """At least `plan.workspace_size` contiguous bytes, or a `Workspace`. Without, torch's allocator serves."""
        return self._set(workspace=workspace)

    def build(self) -> VariantPack:
        uids, data, pairs = (self._fields.get(name, ()) for name in ("uids", "data", "pairs"))
        if len(uids) != len(data):
            raise BadParamError(
                f"the pack has {len(uids)} uids and {len(data)} data pointers, expected as many of each"
            )
        bound = by_id([*zip(uids, data, strict=True), *pairs])
        return VariantPack(tuple(bound), tuple(bound.values()), self._fields.get("workspace"))

    def _append(self, field: str, items: tuple[object, ...]) -> Self:
        return self._set(**{field: self._fields.get(field, ()) + items})
