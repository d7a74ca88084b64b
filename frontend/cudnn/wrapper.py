"""`Graph`, which takes arrays for tensors, builds itself, and allocates its results."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from .datatypes import _cudnn_to_torch_data_type
from .enums import heur_mode
from .graphs import pygraph
from .handles import create_handle, set_stream
from .recording import Method
from .tensors import tensor

_PASSED_ON = (
    *("tensor", "tensor_like", "tensor_scalar", "get_workspace_size", "get_workspace_size_plan_at_index"),
    *("serialize", "deserialize", "query_tensor_attributes_of_uid"),
)


@functools.cache
def _shared_handle(device: int | None) -> int:
    return create_handle()


def get_default_handle(stream: int | None = None) -> int:
    """The handle that all share on the current device. It is set to this raw stream, or else to torch's current one."""
    if not torch.cuda.is_available():
        return _shared_handle(None)
    handle = _shared_handle(torch.cuda.current_device())
    set_stream(handle, torch.cuda.current_stream().cuda_stream if stream is None else stream)
    return handle


class Graph:
    """A context in which operations are recorded. At its end the graph is built, and can then be called.

    A tensor is referred to by itself, its name, its uid, the array that it was made for, or `<node>::<argument>`.
    """

    def __init__(
        self,
        *,
        handle: int | str | None = None,
        inputs: Sequence[Any] | None = None,
        outputs: Sequence[Any] | None = None,
        heuristics: Sequence[heur_mode] | None = None,
        workspace_alloc: bool = True,
        **pygraph_kwargs: Any,
    ) -> None:
        """With `handle="auto"` it runs on torch's current stream. Each call takes its workspace from torch."""
        self._graph: pygraph | None = None
        self._handle, self._keywords = handle, pygraph_kwargs
        self._heuristics = _listed(heuristics or [heur_mode.A, heur_mode.FALLBACK], "heuristics")
        self._references = _listed(inputs or [], "inputs"), _listed(outputs or [], "outputs")
        self._order: tuple[list[tensor], list[tensor]] | None = None
        self._is_built = False
        self._operands: dict[str, tensor] = {}
        self._results: dict[str, tensor] = {}
        self._for_arrays: dict[int, tensor] = {}
        self._arrays: list[Any] = []  # while it records, so that no other array gets the id of one
        self._calls: Counter[str] = Counter()
        self._node_names: set[str] = set()

    def __enter__(self) -> Self:
        if self._graph is not None:
            raise RuntimeError("a Graph can be entered only once")
        self._graph = pygraph(handle=None if isinstance(self._handle, str) else self._handle, **self._keywords)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._arrays.clear()
        if kind is None:
            self._recording.build(self._heuristics)
            self._is_built = True
            if any(self._references):
                self.set_io_tuples(*self._references)
        self._references = [], []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(pygraph, name):
            raise AttributeError(f"Graph has no attribute {name!r}")
        if name in _PASSED_ON:
            return getattr(self._recording, name)
        if not isinstance(getattr(pygraph, name), Method):
            raise RuntimeError(f"a Graph builds and runs itself, so {name} is not allowed; use a pygraph for that")
        return functools.partial(self._record, getattr(self._recording, name), name)

    def set_io_tuples(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Fix the order of a call's arrays and of its results. Together they must cover every real tensor."""
        references = _listed(inputs, "inputs"), _listed(outputs, "outputs")
        if not self._is_built:
            self._references = references
            return
        found: list[tensor] = []
        for role, listed in zip(("input", "output"), references, strict=True):
            for position, reference in enumerate(listed):
                each = self._find(reference, is_result=role == "output")
                if each is None or each in found or each.get_is_virtual():
                    fault = "is not in the graph" if each is None else "is repeated" if each in found else "is virtual"
                    raise ValueError(f"the {role} at index {position} {fault}")
                found.append(each)
        for name, each in self._real.items():
            if each not in found:
                raise ValueError(f"{name} is a real tensor, but neither among the inputs nor among the outputs")
        self._order = found[: len(inputs)], found[len(inputs) :]

    def __call__(self, *arrays: Any, handle: int | None = None, workspace: Any = None, **overrides: Any) -> Any:
        """Run on arrays in the fixed order, and return the results. Or run on a dict, which gains those it lacks."""
        if not self._is_built:
            raise RuntimeError("a Graph can be called only after its context has ended")
        if handle is None and self._handle is None:
            raise RuntimeError("there is no handle; give one to the Graph or to this call, or use handle='auto'")
        if handle is None and not isinstance(self._handle, str):
            handle = self._handle
        if len(arrays) == 1 and isinstance(arrays[0], dict):
            data, added = self._from_dict(arrays[0])
            self._recording.execute(data, workspace, handle, **overrides)
            arrays[0].update(added)
            return arrays[0]
        if self._order is None:
            raise ValueError("a call with arrays needs their order; call set_io_tuples first, or pass a dict")
        inputs, outputs = self._order
        if len(arrays) != len(inputs):
            raise ValueError(f"the call has {len(arrays)} arrays, expected the graph's {len(inputs)} inputs")
        results = list(map(self._allocate, outputs))
        data = dict(zip((*inputs, *outputs), (*arrays, *results), strict=True))
        self._recording.execute(data, workspace, handle, **overrides)
        return results[0] if len(results) == 1 else results

    @property
    def _recording(self) -> pygraph:
        if self._graph is None:
            raise RuntimeError("the Graph has not been entered")
        return self._graph

    @functools.cached_property
    def _real(self) -> dict[str, tensor]:
        """The tensors that need a buffer, each under one name. A result has its own."""
        built = self._recording._built
        names = {each: name for name, each in (*self._operands.items(), *self._results.items())}
        bound = (built.tensor_of(uid) for uid in built.bound_uids)
        return {names.get(each) or each.get_name() or f"uid {each.get_uid()}": each for each in bound}

    def _record(self, method: Callable[..., Any], method_name: str, /, *args: Any, **keywords: Any) -> Any:
        node = keywords.setdefault("name", f"{method_name}.{self._calls[method_name]}")
        self._calls[method_name] += 1
        if node in self._node_names:
            raise ValueError(f"the node name {node!r} is used already")
        self._node_names.add(node)
        positional = [self._operand(value, f"{node}::{position}") for position, value in enumerate(args)]
        made = method(*positional, **{key: self._operand(value, f"{node}::{key}") for key, value in keywords.items()})
        self._results |= {each.get_name(): each for each in (made if isinstance(made, list) else [made]) if each}
        return made

    def _operand(self, value: Any, name: str) -> Any:
        """An argument with tensors in the place of its arrays. Each tensor is noted under its name."""
        if type(value) in (tuple, list):
            return [self._operand(item, f"{name}::{position}") for position, item in enumerate(value)]
        if hasattr(value, "__dlpack__"):
            if id(value) not in self._for_arrays:
                self._arrays.append(value)
                self._for_arrays[id(value)] = self._recording.tensor_like(value)
            value = self._for_arrays[id(value)]
        if isinstance(value, tensor):
            self._operands[name] = value
        return value

    def _find(self, reference: Any, is_result: bool = False) -> tensor | None:
        """Of several with one name, it prefers a real one, and then one that has the role."""
        built = self._recording._built
        known = {each: each.get_uid() for each in self._recording._made} | built.uids
        if isinstance(reference, tensor):
            return reference if reference in known else None
        if isinstance(reference, str):
            named = [each for each in known if each.get_name() == reference]
            named.sort(key=lambda each: (each.get_is_virtual(), (each in built.written) is not is_result))
            return self._results.get(reference) or self._operands.get(reference) or next(iter(named), None)
        if isinstance(reference, int):
            return next((each for each, uid in known.items() if uid == reference), None)
        return self._for_arrays.get(id(reference))

    def _from_dict(self, given: dict[Any, Any]) -> tuple[dict[tensor | None, Any], dict[str, torch.Tensor]]:
        """The variant pack, and by name the results that had to be allocated for it."""
        data, added = {self._find(reference): array for reference, array in given.items()}, {}
        for name, each in self._real.items():
            if each not in data:
                if each not in self._recording._built.written:
                    raise RuntimeError(f"the input {name} is not in the dict")
                data[each] = added[name] = self._allocate(each)
        return data, added

    def _allocate(self, result: tensor) -> torch.Tensor:
        dtype, device = _cudnn_to_torch_data_type(result.get_data_type()), self._recording._built.graph.handle.device
        if dtype is None:
            raise TypeError(f"{result.get_name()!r} is {result.get_data_type().name}, for which torch has no dtype")
        return torch.empty_strided(result.current.dim, result.current.stride, dtype=dtype, device=device)


def _listed(items: Sequence[Any], what: str) -> Sequence[Any]:
    if not isinstance(items, list | tuple):
        raise ValueError(f"{what} is a {type(items).__name__}, expected a list or a tuple")
    return items
