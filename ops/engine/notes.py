"""cuDNN's notes on how a config computes and behaves."""

import enum


class NumericalNote(enum.Enum):
    """cuDNN's notes on how a config computes. On FLOAT data, TENSOR_CORE means TF32."""

    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5
    WINOGRAD_TILE_4x4 = 6
    WINOGRAD_TILE_6x6 = 7
    WINOGRAD_TILE_13x13 = 8
    STRICT_NAN_PROP = 9
    SPREADS_NAN = 100
    """Not cuDNN's. Added zeros meet real inputs, so a NaN or an infinity can reach results that do not depend on it."""


class BehaviorNote(enum.Enum):
    """cuDNN's notes on how a config behaves. No engine here requires a reordered filter or bias."""

    RUNTIME_COMPILATION = 0
    REQUIRES_FILTER_INT8x32_REORDER = 1
    REQUIRES_BIAS_INT8x32_REORDER = 2
    SUPPORTS_CUDA_GRAPH_NATIVE_API = 3
    CUBLASLT_DEPENDENCY = 4
