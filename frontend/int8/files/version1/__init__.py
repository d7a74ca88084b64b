"""Files of version 1, which describe a network in lines of text. Each becomes a model that rounds as they prescribe."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .....layouts import fields
from .....layouts.errors import BadParamError, Error
from ....pytorch.programs.architecture import Architecture, eval_copy
from ....pytorch.programs.calls import CPU, Binder
from ....storage import document
from ...passes.lowering import check_layout
from .comparison import compare_and_drop_float_model
from .layers import parsed
from .network import FLOAT_MODEL, Network
from .weights import unpacked


def migrated(
    description: dict[str, Any], packed: Mapping[str, Tensor], model: nn.Module
) -> tuple[Architecture, dict[str, Tensor], str]:
    """A file's architecture, tensors and layout. `model` is the float model, whose weights are not read."""
    description = document.record(description, "its model", ("layout", "shape", "layers"))
    layout, shape = check_layout(description["layout"]), fields.integers(description["shape"], "its shape", least=1)
    layers, outputs = parsed(document.array(description["layers"], "its layers"))
    model = eval_copy(model)
    network = Network(unpacked(layers, outputs, packed, layout), outputs, model)
    architecture, tensors = Architecture.of(network, partial(compare_and_drop_float_model, layers))
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(FLOAT_MODEL)}

    first_parameter = list(inspect.signature(model.forward).parameters.values())[:1]
    architecture = replace(architecture, binder=Binder(inspect.Signature(first_parameter)))
    example = architecture.call([torch.empty(2, *shape, dtype=torch.float32, device=CPU)], {})
    try:
        architecture.traced(example, tensors)
    except Error as error:
        raise BadParamError(f"it was packed from another model: {error}") from None
    return architecture.calibrated_on(example), tensors, layout
