"""Pack a model that torch's own tools quantised, with the scales that they chose."""

from typing import Any

from torch import nn
from torch.fx import GraphModule

from ....layouts.errors import BadParamError
from ...pytorch.programs.architecture import Architecture, eval_copy
from ...pytorch.quantized import fake_quantize
from ..calibration.samples import arguments_of
from ..model import Int8Model
from ..passes.lowering import check_layout
from ..passes.recipe import Recipe
from .exported_models import example_of, make_ready_for_inference
from .operators import is_quantizer, respell_quantizers
from .quantizers import freeze_quantizers, refuse_packed_weights


def convert(model: nn.Module, *, example: Any = None, layout: str = "x32", tune: bool = False) -> Int8Model:
    """Pack a model from QAT or PT2E. It is read in eval mode with its present scales, and is left as it is.

    `example` is one batch, as `quantize` takes them. An exported model has its own, and any other takes its first call.
    """
    check_layout(layout)
    refuse_packed_weights(model)
    model = eval_copy(model)
    graphs = [module for module in model.modules() if isinstance(module, GraphModule)]
    has_quantizers = freeze_quantizers(model) or any(is_quantizer(n) for module in graphs for n in module.graph.nodes)
    arguments = example_of(model) if example is None else arguments_of(example, "the example")
    for module in graphs:
        make_ready_for_inference(module)

    architecture, tensors = Architecture.of(model, respell_quantizers)
    if arguments:
        call = architecture.call(*arguments)
        architecture = architecture.calibrated_on(call)
        graph = architecture.traced(call, tensors).module.graph
        has_quantizers |= any(node.target is fake_quantize for node in graph.nodes)
    if not has_quantizers:
        raise BadParamError(
            "the model has no enabled quantiser, expected one from QAT or convert_pt2e; call int8.quantize for a float "
            "model, or pass an example if its forward calls torch's fake_quantize functions itself"
        )
    return Int8Model(architecture, tensors, Recipe({}, {}), layout, tune, None)
