"""cuDNN frontend's operation graphs, on Triton kernels: `import tridnn.frontend as fe`."""

from ..layouts import DataType, DLDataType
from ..layouts.errors import BadParamError, Error, ExecutionError, NotSupportedError, Status
from ..ops.attention.descriptor import DiagonalAlignment, SdpaDesc
from ..ops.convolution.descriptor import ConvDesc, ConvolutionMode
from ..ops.engine.notes import BehaviorNote, NumericalNote
from ..ops.ir.operation import Operation, OperationType
from ..ops.ir.pointwise_descriptor import NanPropagation, PointwiseDesc
from ..ops.ir.pointwise_modes import PointwiseMode
from ..ops.ir.tensor import Tensor, TensorReordering
from ..ops.matmul.operation import MatMulDesc
from ..ops.norm.axes import NormMode
from ..ops.norm.operations import NormFwdPhase
from ..ops.norm.statistics import BNFinalizeMode, GenStatsMode
from ..ops.reduction.operation import ReductionDesc, ReductionMode
from ..ops.reduction.softmax import SoftmaxDesc
from ..ops.resample.descriptor import PaddingMode, ResampleDesc, ResampleMode
from ..ops.rng.operation import RngDesc, RngDistribution
from ..ops.shape.gather import PadMode
from ..ops.shape.reshape import ReshapeMode
from . import classic
from .builders.descriptors import (
    ConvDescBuilder,
    MatMulDescBuilder,
    PointwiseDescBuilder,
    ReductionDescBuilder,
    ResampleDescBuilder,
    RngDescBuilder,
    SdpaDescBuilder,
    SoftmaxDescBuilder,
)
from .builders.operation import OperationBuilder
from .builders.tensor import TensorBuilder
from .classic import ConvolutionFwdAlgo
from .compat import install_old_names
from .core.handle import Handle, default_handle, is_available, set_default_handle
from .core.version import VERSION
from .core.workspace import Workspace
from .execution.engine_config import EngineConfig
from .execution.plan import BoundPlan, ExecutionPlan, ExecutionPlanBuilder, load_plan
from .execution.reorder import reorder_filter_and_bias_int8x32
from .execution.variant_pack import VariantPack, VariantPackBuilder
from .execution.weight_pool import WeightPool
from .planning.find import EngineConfigGenerator, get_heuristics_list, time_sorted_plan
from .planning.graph import OperationGraph, OperationGraphBuilder
from .planning.heuristics import (
    Engine,
    EngineBuilder,
    EngineConfigBuilder,
    EngineFallbackList,
    EngineFallbackListBuilder,
    EngineHeuristics,
    EngineHeuristicsBuilder,
    HeurMode,
    Knob,
)
from .planning.plan_cache import ExecutionPlanCache
from .search.errata import Errata, load_errata
from .search.filters import exceeds_workspace, filter_configs, has_behavior_note, has_numerical_note
from .search.timing import SamplingTechnique
from .symbolic.graph_builder import GraphBuilder
from .symbolic.symbol import Symbol

__version__ = VERSION

install_old_names()

# The names that the C++ headers give their classes.
Tensor_v8 = Tensor
ConvDesc_v8 = ConvDesc
PointwiseDesc_v8 = PointWiseDesc_v8 = PointwiseDesc
MatMulDesc_v8 = MatMulDesc
ReductionDesc_v8 = ReductionDesc
ResampleDesc_v8 = ResampleDesc
RngDesc_v8 = RngDesc
Operation_v8 = Operation
OperationGraph_v8 = OperationGraph
Engine_v8 = Engine
EngineConfig_v8 = EngineConfig
EngineHeuristics_v8 = EngineHeuristics
EngineFallbackList_v8 = EngineFallbackList
ExecutionPlan_v8 = ExecutionPlan
VariantPack_v8 = VariantPack

__all__ = [
    "BNFinalizeMode",
    "BadParamError",
    "BehaviorNote",
    "BoundPlan",
    "ConvDesc",
    "ConvDescBuilder",
    "ConvDesc_v8",
    "ConvolutionFwdAlgo",
    "ConvolutionMode",
    "DLDataType",
    "DataType",
    "DiagonalAlignment",
    "Engine",
    "EngineBuilder",
    "EngineConfig",
    "EngineConfigBuilder",
    "EngineConfigGenerator",
    "EngineConfig_v8",
    "EngineFallbackList",
    "EngineFallbackListBuilder",
    "EngineFallbackList_v8",
    "EngineHeuristics",
    "EngineHeuristicsBuilder",
    "EngineHeuristics_v8",
    "Engine_v8",
    "Errata",
    "Error",
    "ExecutionError",
    "ExecutionPlan",
    "ExecutionPlanBuilder",
    "ExecutionPlanCache",
    "ExecutionPlan_v8",
    "GenStatsMode",
    "GraphBuilder",
    "Handle",
    "HeurMode",
    "Knob",
    "MatMulDesc",
    "MatMulDescBuilder",
    "MatMulDesc_v8",
    "NanPropagation",
    "NormFwdPhase",
    "NormMode",
    "NotSupportedError",
    "NumericalNote",
    "Operation",
    "OperationBuilder",
    "OperationGraph",
    "OperationGraphBuilder",
    "OperationGraph_v8",
    "OperationType",
    "Operation_v8",
    "PadMode",
    "PaddingMode",
    "PointWiseDesc_v8",
    "PointwiseDesc",
    "PointwiseDescBuilder",
    "PointwiseDesc_v8",
    "PointwiseMode",
    "ReductionDesc",
    "ReductionDescBuilder",
    "ReductionDesc_v8",
    "ReductionMode",
    "ResampleDesc",
    "ResampleDescBuilder",
    "ResampleDesc_v8",
    "ResampleMode",
    "ReshapeMode",
    "RngDesc",
    "RngDescBuilder",
    "RngDesc_v8",
    "RngDistribution",
    "SamplingTechnique",
    "SdpaDesc",
    "SdpaDescBuilder",
    "SoftmaxDesc",
    "SoftmaxDescBuilder",
    "Status",
    "Symbol",
    "Tensor",
    "TensorBuilder",
    "TensorReordering",
    "Tensor_v8",
    "VariantPack",
    "VariantPackBuilder",
    "VariantPack_v8",
    "WeightPool",
    "Workspace",
    "classic",
    "default_handle",
    "exceeds_workspace",
    "filter_configs",
    "get_heuristics_list",
    "has_behavior_note",
    "has_numerical_note",
    "is_available",
    "load_errata",
    "load_plan",
    "reorder_filter_and_bias_int8x32",
    "set_default_handle",
    "time_sorted_plan",
]
