"""cuDNN's interface from before graphs, on torch tensors. Each call builds a graph, and keeps its plan."""

from .algorithms import AlgoPerf, AlgoTable, ConvolutionFwdAlgo
from .backward import convolution_backward_data, convolution_backward_filter
from .forward import (
    convolution_forward,
    convolution_forward_output_dim,
    find_convolution_forward_algorithm,
    get_convolution_forward_workspace_size,
)
from .softmax import softmax_backward, softmax_forward

__all__ = [
    "AlgoPerf",
    "AlgoTable",
    "ConvolutionFwdAlgo",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "convolution_forward_output_dim",
    "find_convolution_forward_algorithm",
    "get_convolution_forward_workspace_size",
    "softmax_backward",
    "softmax_forward",
]
