"""cuDNN frontend's operation graphs, on Triton kernels: `import tridnn.frontend as fe`."""

from ..layouts import DataType
from ..layouts.errors import BadParamError, Error, ExecutionError, NotSupportedError, Status
from ..ops.convolution.descriptor import ConvDesc, ConvolutionMode
from ..ops.engine import NumericalNote
from ..ops.operation import Operation, OperationType
from ..ops.pointwise.descriptor import NanPropagation, PointwiseDesc, PointwiseMode
from ..ops.tensor import Tensor, TensorReordering
from .descriptors import ConvDescBuilder, PointwiseDescBuilder, TensorBuilder
from .engine_config import EngineConfig
from .graph import OperationGraph, OperationGraphBuilder
from .graph_builder import GraphBuilder
from .handle import Handle
from .heuristics import (
    Engine,
    EngineBuilder,
    EngineConfigBuilder,
    EngineFallbackList,
    EngineFallbackListBuilder,
    EngineHeuristics,
    EngineHeuristicsBuilder,
    HeurMode,
)
from .operation_builder import OperationBuilder
from .plan import ExecutionPlan, ExecutionPlanBuilder
from .reorder import reorder_filter_and_bias_int8x32
from .symbol import Symbol
from .variant_pack import VariantPack, VariantPackBuilder

# The names that the C++ headers give their classes.
Tensor_v8 = Tensor
ConvDesc_v8 = ConvDesc
PointwiseDesc_v8 = PointWiseDesc_v8 = PointwiseDesc
Operation_v8 = Operation
OperationGraph_v8 = OperationGraph
Engine_v8 = Engine
EngineConfig_v8 = EngineConfig
EngineHeuristics_v8 = EngineHeuristics
EngineFallbackList_v8 = EngineFallbackList
ExecutionPlan_v8 = ExecutionPlan
VariantPack_v8 = VariantPack

__all__ = [
    "BadParamError",
    "ConvDesc",
    "ConvDescBuilder",
    "ConvDesc_v8",
    "ConvolutionMode",
    "DataType",
    "Engine",
    "EngineBuilder",
    "EngineConfig",
    "EngineConfigBuilder",
    "EngineConfig_v8",
    "EngineFallbackList",
    "EngineFallbackListBuilder",
    "EngineFallbackList_v8",
    "EngineHeuristics",
    "EngineHeuristicsBuilder",
    "EngineHeuristics_v8",
    "Engine_v8",
    "Error",
    "ExecutionError",
    "ExecutionPlan",
    "ExecutionPlanBuilder",
    "ExecutionPlan_v8",
    "GraphBuilder",
    "Handle",
    "HeurMode",
    "NanPropagation",
    "NotSupportedError",
    "NumericalNote",
    "Operation",
    "OperationBuilder",
    "OperationGraph",
    "OperationGraphBuilder",
    "OperationGraph_v8",
    "OperationType",
    "Operation_v8",
    "PointWiseDesc_v8",
    "PointwiseDesc",
    "PointwiseDescBuilder",
    "PointwiseDesc_v8",
    "PointwiseMode",
    "Status",
    "Symbol",
    "Tensor",
    "TensorBuilder",
    "TensorReordering",
    "Tensor_v8",
    "VariantPack",
    "VariantPackBuilder",
    "VariantPack_v8",
    "reorder_filter_and_bias_int8x32",
]
