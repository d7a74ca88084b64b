"""`pygraph`, and the helpers that make and keep one."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from .enums import data_type, heur_mode
from .executing import ExecutionMethods
from .operations.attention import AttentionMethods
from .operations.norms import NormMethods
from .operations.out_of_scope import OutOfScopeMethods
from .operations.pointwise import PointwiseMethods
from .operations.products import ProductMethods
from .operations.views import ViewMethods
from .saving import SavingMethods
from .tensors import tensor

P = ParamSpec("P")
T = TypeVar("T")


class pygraph(
    ExecutionMethods,
    SavingMethods,
    PointwiseMethods,
    ProductMethods,
    NormMethods,
    ViewMethods,
    AttentionMethods,
    OutOfScopeMethods,
):
    """cuDNN's graph. Its operations only record, and `validate` builds tridnn's own from them."""


@contextlib.contextmanager
def graph(
    handle: int | None,
    name: str = "cudnn_graph",
    io_data_type: data_type = data_type.HALF,
    intermediate_data_type: data_type = data_type.FLOAT,
    compute_data_type: data_type = data_type.FLOAT,
) -> Iterator[tuple[pygraph, list[tensor]]]:
    """Gives a new graph and an empty list, and does nothing at the end."""
    yield pygraph(name, io_data_type, intermediate_data_type, compute_data_type, handle), []


def jit(
    heur_modes: heur_mode | Sequence[heur_mode] = heur_mode.A, **ignored: Any
) -> Callable[[Callable[P, tuple[pygraph, Sequence[tensor]]]], Callable[P, tuple[pygraph, list[int]]]]:
    """Decorates a function that returns a graph and tensors. It then returns the graph built, and their uids."""
    modes = [heur_modes] if isinstance(heur_modes, heur_mode) else heur_modes

    def decorate(record: Callable[P, tuple[pygraph, Sequence[tensor]]]) -> Callable[P, tuple[pygraph, list[int]]]:
        @functools.wraps(record)
        def built(*args: P.args, **keywords: P.kwargs) -> tuple[pygraph, list[int]]:
            recorded, tensors = record(*args, **keywords)
            if recorded._chosen is None and not recorded.get_execution_plan_count():
                recorded.build(modes)
            return recorded, list(map(tensor.get_uid, tensors))

        return built

    return decorate


def graph_cache(key_fn: Callable[..., Hashable], maxsize: int = 256) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a function to keep its results by `key_fn` of its arguments. The oldest goes first."""

    def decorate(record: Callable[P, T]) -> Callable[P, T]:
        kept: dict[Hashable, T] = {}

        @functools.wraps(record)
        def cached(*args: P.args, **keywords: P.kwargs) -> T:
            key = key_fn(*args, **keywords)
            result = kept[key] = kept[key] if key in kept else record(*args, **keywords)
            for oldest in list(kept)[: -maxsize or None] if len(kept) > maxsize else ():
                kept.pop(oldest, None)
            return result

        return cached

    return decorate
