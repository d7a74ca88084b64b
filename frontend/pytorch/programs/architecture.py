"""A model without its weights, from which a graph is traced for each call."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ....layouts.errors import BadParamError, Error, NotSupportedError
from ....ops.runtime.torch_private import cudnn_flags_left_alone, fake_tensors_quiet, vendor_libraries_off
from .calls import CPU, Binder, Call, CallSpec, Spec
from .copies import copied, named_tensors
from .exporting import exported
from .graph_reader import Rewrite, SeveralGraphs
from .nests import without_types
from .program import Program
from .trace import Trace, trace_of

QUANTIZING = "quantise its submodules one by one, and call them from the float model"
EXPORTING = "a bundle needs a model that torch.export can trace as one graph"
_ALL_AXES = range(64)
_tracing = threading.RLock()  # torch's tracers keep their state in globals


def eval_copy(model: nn.Module) -> nn.Module:
    """A copy of a model in eval mode, with tensors of its own."""
    if not isinstance(model, nn.Module):
        raise BadParamError(f"the model is a {type(model).__name__}, expected a torch.nn.Module")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise NotSupportedError("the model holds TorchScript, which torch cannot export; pass the original module")
    for name, tensor in named_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise BadParamError(
                f"the model's {name} belongs to a lazy module and is uninitialised; call the model once"
            )
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise NotSupportedError(f"the model's {name} is sparse or already packed, expected a plain tensor")
    with torch.inference_mode(False), torch.no_grad():
        copy = copied(model, lambda _, tensor: tensor.detach().clone())
        try:
            copy.eval()
        except NotImplementedError:  # an exported graph, whose mode was fixed when it was traced
            for module in copy.modules():
                module.training = False
    return copy


@dataclass(frozen=True, eq=False)
class Architecture:
    """A model's code and the specs of its weights. The code is the model itself, or else the programs of a file."""

    binder: Binder
    specs: Mapping[str, Spec]
    """Of the parameters and buffers."""
    model: nn.Module | None = None
    """With its parameters and buffers on the meta device."""
    rewrite: Rewrite | None = None
    example: CallSpec | None = None
    """A call that the model was calibrated on."""
    stored: tuple[Program, ...] = ()
    """The programs of the file that it was read from."""
    advice: str = QUANTIZING
    """What to tell the user of a model that torch cannot trace."""

    @classmethod
    def of(cls, model: nn.Module, rewrite: Rewrite | None = None) -> tuple["Architecture", dict[str, Tensor]]:
        """A model in eval mode, taken apart. `rewrite` is applied to each graph that is exported from it."""
        tensors = {name: tensor.detach() for name, tensor in named_tensors(model).items()}
        specs = {name: Spec.of(tensor) for name, tensor in tensors.items()}
        skeleton = copied(model, lambda name, tensor: specs[name].empty("meta") if name else tensor)
        return cls(Binder(inspect.signature(model.forward)), specs, skeleton, rewrite), tensors

    def __deepcopy__(self, memo: object) -> "Architecture":
        return self

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return self.binder.call(args, kwargs)

    def calibrated_on(self, call: Call) -> "Architecture":
        """With this call as the example, whose float types later calls are cast to."""
        return replace(self, example=call.key, stored=())

    def traced(self, call: Call, tensors: Mapping[str, Tensor], frees_batch: bool = False) -> Trace:
        """The graph for calls like this one. A weight that `tensors` lacks is bound to a meta tensor.

        With `frees_batch`, it serves other batch sizes too, as far as the model's code treats them alike.
        """
        key = self._in_example_types(call.key)
        with _plain_torch(key.device), vendor_libraries_off() if frees_batch else contextlib.nullcontext():
            if self.model is None:
                program = self._stored_program(key)
            else:
                program = self._most_general(key, [[0]]) if frees_batch else self._exported(key)
            dtypes, other = [spec.dtype for spec in key.specs], key.with_batch_size((key.batch_size or 0) + 1)
            frees_batch = frees_batch and program.conditions.hold_for([spec.shape for spec in other.specs])
            try:
                return trace_of(program, call.key, dtypes, self.specs, tensors, frees_batch)
            except Error:
                raise
            except Exception as error:  # any of torch's operators may object
                raise self._failure(call.key, error) from error

    def known_example(self) -> CallSpec:
        if self.example is None:
            raise BadParamError("the model's inputs are not known yet; call it once, or pass example= to int8.convert")
        return self.example

    @functools.cached_property
    def programs(self) -> tuple[Program, ...]:
        """What stands for the model in a file. torch takes a free size to be above 1, so a batch of 1 has its own."""
        if self.stored:
            return self.stored
        example = self.known_example()
        size = example.batch_size or 1
        with _plain_torch(example.device):
            found = [self._most_general(example.with_batch_size(size))]
            with contextlib.suppress(Error):  # the model may take only one of the two
                found.append(self._most_general(example.with_batch_size(2 if size == 1 else 1)))
        return tuple(found)

    def _in_example_types(self, key: CallSpec) -> CallSpec:
        examples = dict(zip(self.example.names, self.example.specs, strict=True)) if self.example else {}
        specs = []
        for name, spec in zip(key.names, key.specs, strict=True):
            dtype = examples.get(name, spec).dtype
            if dtype.is_floating_point and not spec.dtype.is_floating_point:
                raise BadParamError(f"the input {name} is {spec.dtype} on {spec.device}, expected floats")
            specs.append(spec.typed(dtype) if dtype.is_floating_point else spec)
        return key._replace(specs=tuple(specs))

    def _stored_program(self, key: CallSpec) -> Program:
        example, shapes = self.known_example(), [spec.shape for spec in key.specs]
        if _outline(key) == _outline(example):
            traced = map(Spec.resized, example.specs, shapes)
            has_its_layout = [spec.stride for spec in traced] == [spec.stride for spec in key.specs]
            for program in self.stored:
                if program.conditions.hold_for(shapes) and (has_its_layout or not program.reads_memory):
                    return program
        raise NotSupportedError(
            f"the model was saved from a call with {example}, and what was traced then does not cover {key}; "
            "if the float model takes this call, pass it to int8.load"
        )

    def _exported(self, key: CallSpec) -> Program:
        try:
            return exported(self._stand_in(key.device), self.binder, key, self.rewrite)
        except SeveralGraphs as error:
            raise NotSupportedError(f"{error}; {self.advice}") from None
        except Error:
            raise
        except Exception as error:  # it runs the model's own code
            raise self._failure(key, error) from error

    def _most_general(self, key: CallSpec, attempts: Sequence[Container[int]] = (_ALL_AXES, [0])) -> Program:
        """A program for this call that leaves free the first of these sets of axes that it can, or else none."""
        for free_axes in attempts:
            with contextlib.suppress(Exception):  # from any code that needs a plain number
                return exported(self._stand_in(key.device), self.binder, key, self.rewrite, free_axes)
        return self._exported(key)

    def _stand_in(self, device: torch.device) -> nn.Module:
        """The model on a device, with uninitialised weights. Other tensors follow if they lay beside the weights."""
        assert self.model is not None
        home = next((spec.device for spec in self.specs.values() if spec.device.type != "meta"), CPU)

        def convert(name: str | None, tensor: Tensor) -> Tensor:
            if name:
                return self.specs[name].empty(device)
            return tensor.to(device if tensor.device == home else tensor.device, copy=True)

        return copied(self.model, convert)

    def _failure(self, key: CallSpec, error: Exception) -> Error:
        """Blames the call if the model cannot run it in torch either, and otherwise the model."""
        if refusal := (error if self.model is None else self._eager_error(key)):
            known = f"; it was calibrated on {self.example}" if self.example else ""
            return BadParamError(f"the model cannot take the inputs {key}: {_cause(refusal)}{known}")
        return NotSupportedError(f"torch cannot trace the model on {key}: {_cause(error)}; {self.advice}")

    def _eager_error(self, key: CallSpec) -> Exception | None:
        model, call = self._stand_in(key.device), key.stand_in()
        for tensor in (*named_tensors(model).values(), *call.tensors):
            tensor.zero_()
        bound = self.binder.arguments(key, call.tensors)
        try:
            model(*bound.args, **bound.kwargs)
        except Exception as error:  # it runs the model's own code
            return error
        return None


@contextlib.contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    """Trace alone, and alike whatever modes the caller has set."""
    with (
        _tracing,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        cudnn_flags_left_alone(),
        fake_tensors_quiet(),
    ):
        yield


def _outline(key: CallSpec) -> object:
    """All that a program fixes about a call, apart from its conditions."""
    return without_types(key.arguments), [(len(spec.shape), spec.dtype) for spec in key.specs]


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
