"""Copy a model with other tensors, even if some of its attributes cannot be copied."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from ....ops.runtime.torch_private import COMPILED_CALL, uncompiled


class PlannedModule(nn.Module):
    """A module that runs plans. `copied` shares it: its graphs hold fake tensors, and copying those corrupts memory."""


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers. One that is tied to another appears once."""
    found: dict[Tensor, str] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        found.setdefault(tensor, name)
    return {name: tensor for tensor, name in found.items()}


def copied(model: nn.Module, convert: Callable[[str | None, Tensor], Tensor]) -> nn.Module:
    """A deep copy, without the wrappers of `torch.compile`.

    `convert` gets each parameter and buffer with its name, and each other tensor attribute with None.
    """
    memo: dict[int, Any] = {}
    for name, tensor in _all_tensors(model):
        if id(tensor) not in memo:
            converted = convert(name, tensor)
            memo[id(tensor)] = nn.Parameter(converted, False) if isinstance(tensor, nn.Parameter) else converted
    originals = [module for module in model.modules() if uncompiled(module) is module]
    memo |= {id(module): module for module in originals if isinstance(module, PlannedModule)}
    originals = [module for module in originals if not isinstance(module, PlannedModule)]
    memo |= {id(module): type(module).__new__(type(module)) for module in originals}
    memo |= {id(module): memo[id(uncompiled(module))] for module in model.modules()}
    for module in originals:
        attributes = {key: _copy(value, memo) for key, value in vars(module).items() if key != COMPILED_CALL}
        vars(memo[id(module)]).update(attributes)
    for module in originals:
        if isinstance(shell := memo[id(module)], GraphModule):
            shell.graph = shell.graph  # which generates its `forward`
    return memo[id(model)]


def _all_tensors(model: nn.Module) -> Iterator[tuple[str | None, Tensor]]:
    yield from named_tensors(model).items()
    for module in model.modules():
        yield from ((None, value) for value in vars(module).values() if isinstance(value, Tensor))


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that shares whatever refuses to be copied, such as a lock."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # it runs the object's own code
        while len(memo) > known:  # these copies may be unfinished
            memo.popitem()
    if isinstance(value, dict):
        memo[id(value)] = entries = copy.copy(value)
        entries.update({key: _copy(item, memo) for key, item in value.items()})
        return entries
    if type(value) in (list, tuple):
        return type(value)(_copy(item, memo) for item in value)
    return value
