"""`pygraph`'s methods that write it down and read it back."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from ...layouts.errors import BadParamError, Error
from ..execution.engine_config import EngineConfig
from ..storage import document
from ..storage.choices import decode_choices, encode_choices
from . import structure
from .arguments import checked
from .enums import data_type, heur_mode
from .errors import as_cudnn_errors
from .handles import state_of
from .kernel_caches import reach_of, widened
from .life_cycle import LifeCycle
from .lowering import Types

_FORMAT = "pygraph"
_KEYS = ("format", "version", "context", "nodes", "tensors")
_CONTEXT = ("name", "types", "sm_count", "is_dynamic_shape_enabled", "is_override_shape_enabled")


class SavingMethods(LifeCycle):
    """`pygraph`'s JSON, its key and its serialised plan."""

    def __repr__(self) -> str:
        """The graph as JSON, from which `deserialize` makes one that can be built again."""
        return document.dump(_FORMAT, **self._structure())

    def key(self) -> int:
        """A hash of the graph's structure. With dynamic shapes it leaves the dims and strides out."""
        content = self._structure(with_sizes=not self._is_dynamic)
        del content["context"]["name"]
        return int.from_bytes(hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()[:8])

    @as_cudnn_errors()
    def serialize(self) -> list[int]:
        """Bytes that hold the graph, its chosen plan and that plan's compiled kernels."""
        config = self._built.runner(self._chosen_index()).plan.engine_config
        plan = {
            "choices": encode_choices(config.choices),
            "reach": reach_of(config),
            "kernels": self._built.cache.encoded(config),
        }
        return list(document.dump(_FORMAT, **self._structure(), plan=plan).encode())

    @as_cudnn_errors()
    def deserialize(self, *arguments: Any, handle_: int | None = None, pyobj: Any = None) -> None:
        """Fill an empty graph from `serialize`'s bytes, or from the JSON of `repr`. A handle may come first.

        The bytes hold GPU code, so load only what you trust.
        """
        given = [*arguments] if pyobj is None else [*arguments, pyobj]
        if len(given) not in (1, 2):
            raise TypeError("deserialize takes the saved graph, with or without a handle before it")
        if self._nodes:
            raise BadParamError("the graph has operations already, expected an empty one")
        handle = checked(given[0] if len(given) == 2 else handle_, int | None, "the handle")
        if handle is not None:
            state_of(handle)
        saved, what = given[-1], "the saved graph"
        text = saved if isinstance(saved, str | bytes) else bytes(checked(saved, Sequence[int], what))
        content = document.record(document.content_of(document.parse(text, what), what, _FORMAT), what, _KEYS, ["plan"])
        loaded = type(self)(
            handle=self._handle if handle is None else handle, kernel_cache=self._cache, device_property=self._device
        )
        try:
            loaded._restore(content)
        except (BadParamError, TypeError) as error:
            raise BadParamError(f"{what}: {error}") from None
        vars(self).update(vars(loaded))

    def _structure(self, with_sizes: bool = True) -> dict[str, Any]:
        built = self._built_graph
        writer = structure.Writer(built.given, built.uids) if built else structure.Writer({}, {})
        values = (self._name, writer.value(self._types), self._sm_count, self._is_dynamic, self._takes_overrides)
        context = dict(zip(_CONTEXT, values, strict=True))
        return {"context": context, **writer.graph(built.nodes if built else self._nodes, with_sizes)}

    def _restore(self, content: dict[str, Any]) -> None:
        reader = structure.Reader(type(self), content["tensors"])
        context = document.record(content["context"], "context", _CONTEXT)
        self._name, self._sm_count = (
            checked(context["name"], str, "name"),
            checked(context["sm_count"], int | None, "sm_count"),
        )
        self._types = Types(*checked(reader.value(context["types"]), tuple[data_type, data_type, data_type], "types"))
        self._is_dynamic |= bool(context["is_dynamic_shape_enabled"])
        self._takes_overrides = bool(context["is_override_shape_enabled"])
        self._nodes, self._made = reader.nodes(content["nodes"]), reader.tensors
        if "plan" not in content:
            return
        plan, built = document.record(content["plan"], "plan", ["choices", "reach", "kernels"]), self._built
        built.cache.add_encoded(plan["kernels"])
        graph = widened(built.graph, checked(plan["reach"], int, "reach"))
        with contextlib.suppress(Error):  # the plan is another GPU's, or another release's
            choices = decode_choices(plan["choices"], graph.groups, graph.handle.description)
            built.candidates.add([EngineConfig(graph.handle, graph.graph, choices, graph.groups)])
        self.build([] if built.candidates.count() else [heur_mode.A])
