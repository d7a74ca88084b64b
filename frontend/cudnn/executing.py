"""`pygraph`'s methods that run a plan."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from .arguments import checked
from .building import Overrides
from .errors import as_cudnn_errors, cudnnGraphNotSupportedError
from .life_cycle import LifeCycle
from .running import Runner
from .tensors import tensor

Uids = Sequence[int] | None
Sizes = Sequence[Sequence[int]] | None
RAW_GRAPHS = "raw CUDA-graph nodes are out of scope; capture execute on a stream instead"


class ExecutionMethods(LifeCycle):
    """`pygraph`'s execution. Only a buffer's address is used, though one that is known to be too small is refused."""

    def execute(
        self,
        tensor_to_device_buffer: Any,
        workspace: Any = None,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Sizes = None,
        override_strides: Sizes = None,
        tensor_uids: Uids = None,
    ) -> None:
        """Queue the chosen plan on the stream of the handle, of the graph's own, or else of torch.

        The keys are tensors, uids or names, and the buffers are arrays or addresses. With `tensor_uids` it is a list.
        """
        data = tensor_to_device_buffer
        if tensor_uids is not None:
            data = dict(zip(tensor_uids, data, strict=True))
        has_overrides = override_uids is not None or override_shapes is not None or override_strides is not None
        if self._runner and type(data) is dict and not has_overrides:
            self._runner.run(data, workspace, self._handle if handle is None else handle)
        else:
            sizes = override_uids, override_shapes, override_strides
            self.execute_plan_at_index(data, workspace, self._chosen_index(), handle, *sizes)

    def execute_plan_at_index(
        self,
        tensor_to_device_buffer: Mapping[Any, Any],
        workspace: Any,
        index: int,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Sizes = None,
        override_strides: Sizes = None,
    ) -> None:
        data = tensor_to_device_buffer
        if not isinstance(data, Mapping):
            raise TypeError(f"the variant pack is a {type(data).__name__}, expected a dict from tensors to buffers")
        runner = self._built.runners.get(index)
        has_overrides = override_uids is not None or override_shapes is not None or override_strides is not None
        if runner is None or self._built.mask_bytes or has_overrides:
            runner = self._variant(index, data, _overrides(override_uids, override_shapes, override_strides))
            if runner.plan.workspace_size > self._built.candidates.at(index).workspace_size:
                workspace = None  # the caller's was sized for the graph as it was built
        runner.run(data, workspace, self._handle if handle is None else handle)

    def get_workspace_size(
        self,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Sizes = None,
        override_strides: Sizes = None,
    ) -> int:
        """In bytes. It is the same under overrides, for which any more memory comes from torch's allocator."""
        return self.get_workspace_size_plan_at_index(self._chosen_index())

    def get_workspace_size_plan_at_index(
        self,
        index: int,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Sizes = None,
        override_strides: Sizes = None,
    ) -> int:
        runner = self._built.runners.get(index)
        return (runner.plan if runner else self._config_at(index)).workspace_size

    @as_cudnn_errors()
    def query_tensor_attributes_of_uid(self, uid: int) -> tensor:
        """A copy of the tensor with this uid."""
        built, copy = self._built, tensor()
        copy.given = copy.current = built.inferred[built.tensor_of(checked(uid, int, "uid"))]
        return copy.set_uid(uid)

    def populate_cuda_graph(self, handle: int, uid_to_int: Mapping[int, int], workspace: int, cuda_graph: int) -> None:
        raise cudnnGraphNotSupportedError(RAW_GRAPHS)

    update_cuda_graph = populate_cuda_graph

    # cuDNN's private ways in, which its callers use.
    def _execute(self, var_pack: Mapping[int, int], *arguments: Any, **keywords: Any) -> None:
        self.execute(var_pack, *arguments, **keywords)

    def _execute_plan_at_index(self, var_pack: Mapping[int, int], *arguments: Any, **keywords: Any) -> None:
        self.execute_plan_at_index(var_pack, *arguments, **keywords)

    def _prepare_variant_pack_template(self) -> None:
        self._chosen_index()

    def _get_variant_pack_uids_sorted(self) -> list[int]:
        return list(self._built.bound_uids)

    def _execute_with_ptrs(self, user_ptrs: Sequence[int], workspace: int, handle: int) -> None:
        uids = self._built.bound_uids
        if len(user_ptrs) != len(uids):
            raise ValueError(f"there are {len(user_ptrs)} addresses, expected one for each of the uids {uids}")
        self.execute(dict(zip(uids, user_ptrs, strict=True)), workspace, handle)

    def _execute_with_raw_ptrs(self, user_ptrs_array: int, n_user: int, workspace: int, handle: int) -> None:
        self._execute_with_ptrs((ctypes.c_uint64 * n_user).from_address(user_ptrs_array)[:], workspace, handle)

    @as_cudnn_errors()
    def _variant(self, index: int, data: Mapping[Any, Any], overrides: Overrides) -> Runner:
        self._config_at(index)
        return self._built.variant(index, data, overrides)


def _overrides(uids: Uids, shapes: Sizes, strides: Sizes) -> Overrides:
    lists = (
        checked(() if uids is None else uids, Sequence[int], "override_uids"),
        checked(() if shapes is None else shapes, Sequence[Sequence[int]], "override_shapes"),
        checked(() if strides is None else strides, Sequence[Sequence[int]], "override_strides"),
    )
    if len(set(map(len, lists))) > 1:
        raise ValueError("override_uids, override_shapes and override_strides differ in length, expected one of each")
    return tuple(zip(*lists, strict=True))
