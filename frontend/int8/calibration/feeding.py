"""Bring the calibration batches, one at a time, to the float model's graph for their shape."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import torch

from ....layouts.errors import BadParamError, Error
from ...pytorch.programs.architecture import Architecture, eval_copy
from ...pytorch.programs.calls import Call, CallSpec
from .errors import Batch
from .samples import Reservoir, each_batch
from .watching import FloatGraph

_GRAPHS_KEPT = 8


class Feeder(contextlib.ExitStack):
    """One pass over the batches, which may come from a generator. While it is entered, autocast is off."""

    def __init__(self, model: torch.nn.Module, batches: object) -> None:
        super().__init__()
        self._model, self._batches = model, batches
        self.architecture, self.tensors = Architecture.of(eval_copy(model))
        weight = next((tensor for tensor in self.tensors.values() if tensor.is_floating_point()), None)
        if weight is None:
            raise BadParamError("the model has no float parameters, so there is nothing to quantise")
        if any(tensor.is_meta for tensor in self.tensors.values()):
            raise BadParamError("the model is on the meta device, expected weights with values")
        self.device, self._dtype = weight.device, weight.dtype
        self._graph = functools.lru_cache(_GRAPHS_KEPT)(self._traced)
        self._reservoir = Reservoir[Batch]()

    def __enter__(self) -> Self:
        self.enter_context(torch.autocast(self.device.type, enabled=False))
        calls = self._calls()
        what, call = next(calls, ("", None))
        if call is None:
            raise BadParamError("the calibration set is empty, expected at least one sample")
        self.architecture = self.architecture.calibrated_on(self._example(call, what))
        self.first = self._batch(call, what)
        self._rest = itertools.chain([(what, call)], calls)
        return self

    def __iter__(self) -> Iterator[tuple[str, Batch]]:
        """What messages call each batch, and the batch."""
        are_zeros = True
        for what, call in self._rest:
            self._reservoir.add(batch := self._batch(call, what), call.tensors)
            are_zeros = are_zeros and not any(tensor.any() for tensor in call.tensors)
            yield what, batch
        if are_zeros:
            raise BadParamError("the calibration set holds only zeros, expected inputs like those the model will get")

    @property
    def kept(self) -> Sequence[Batch]:
        return self._reservoir.batches

    def _calls(self) -> Iterator[tuple[str, Call]]:
        """The batches that are not empty."""
        for what, args, kwargs in each_batch(self._batches):
            with _blaming(what):
                call = self.architecture.call(args, kwargs)
            if any(tensor.is_meta for tensor in call.tensors):
                raise BadParamError(f"{what} is on the meta device, expected values")
            if call.key.batch_size != 0:
                yield what, self._converted(call)

    def _converted(self, call: Call, dtype: torch.dtype | None = None) -> Call:
        """With copies of its tensors on the model's device, since the caller may fill one buffer again and again."""
        tensors = [x.detach().to(self.device, copy=True) for x in call.tensors]
        tensors = [x.to(dtype) if dtype and x.is_floating_point() else x for x in tensors]
        bound = self.architecture.binder.arguments(call.key, tensors)
        return self.architecture.call(bound.args, bound.kwargs)

    def _example(self, call: Call, what: str) -> Call:
        """The first call, in the types that the model takes: its own, or else with floats like the weights."""
        if all(tensor.dtype == self._dtype for tensor in call.tensors) or not self._eager_error(call):
            return call
        converted = self._converted(call, self._dtype)
        if error := self._eager_error(converted):
            cause = str(error).strip().partition("\n")[0]
            given = " and ".join(map(str, call.key.specs))
            raise BadParamError(f"{what} is {given}, which the model does not take: {cause}") from error
        return converted

    def _eager_error(self, call: Call) -> Exception | None:
        bound = self.architecture.binder.arguments(call.key, [tensor.clone() for tensor in call.tensors])
        try:
            eval_copy(self._model)(*bound.args, **bound.kwargs)
        except Exception as error:  # it runs the model's own code
            return error
        return None

    def _batch(self, call: Call, what: str) -> Batch:
        with _blaming(what):
            graph = self._graph(call.key)
        return Batch(graph, graph.trace.inputs(call, self.tensors))

    def _traced(self, key: CallSpec) -> FloatGraph:
        call = key.stand_in()
        trace = self.architecture.traced(call, self.tensors)
        return FloatGraph(trace, trace.inputs(call, self.tensors))


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{what}: {error}") from error.__cause__
