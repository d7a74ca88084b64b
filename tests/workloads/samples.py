"""The graphs of cuDNN's samples that several tests use."""

import torch
import torch.nn.functional as F
from building import (
    FLOAT,
    HALF,
    SAME,
    Workload,
    channel,
    rounded,
)
from support.graphs import reference_conv

X, W, Y = [2, 24, 7, 7], [32, 24, 3, 3], [2, 32, 7, 7]
FLIPPED = {"pre": [1, 1], "flip": True}


def convolved(work, y=None, x_shape=X, w_shape=W, geometry=SAME):
    """A convolution into `y`, or else into a virtual tensor, and its values."""
    x, w = work.input("x", x_shape), work.input("w", w_shape)
    exact = reference_conv(work[x], work[w], **geometry)
    return work.conv(x, w, y or work.virtual(exact.shape), **geometry), exact


def projected(work, y=None):
    """The same with a 1x1 filter."""
    return convolved(work, y, w_shape=[32, 24, 1, 1], geometry={})


def basic_convolution(handle):
    work = Workload(handle, FLOAT, "nchw")
    y, exact = convolved(work, work.tensor("y", Y), geometry=FLIPPED)
    return work, {y: exact}


def conv_bias_act(work):
    c, exact = convolved(work, geometry=FLIPPED)
    z, bias = work.input("z", Y), work.input("b", channel(Y))
    added = work.pointwise("ADD", c, z, alpha=1.0, alpha2=0.5)
    y = work.pointwise("RELU_FWD", work.pointwise("ADD", added, bias), into=work.tensor("y", Y))
    return {y: F.relu(exact + 0.5 * work[z] + work[bias])}


def vectorised_convolution(work, **filter_setters):
    """The values are small enough that only some sums saturate."""
    x = work.input("x", [3, 64, 7, 7], values=torch.randint(-3, 4, [3, 64, 7, 7]))
    w = work.input("w", [32, 64, 3, 3], values=torch.randint(-3, 4, [32, 64, 3, 3]), **filter_setters)
    y = work.conv(x, w, work.tensor("y", [3, 32, 5, 5]), flip=True)
    return w, {y: reference_conv(work[x], work[w], flip=True)}


def conv_bias_scale_act(handle):
    work = Workload(handle, virtual_type=HALF)
    c, exact = convolved(work, x_shape=[1, 16, 9, 9], w_shape=[64, 16, 3, 3])
    bias, scale = work.input("b", channel(c.shape)), work.input("s", channel(c.shape))
    scaled = work.pointwise("MUL", work.pointwise("ADD", c, bias), scale)
    y = work.pointwise("RELU_FWD", scaled, into=work.tensor("y", c.shape))
    return work, {y: F.relu(rounded(rounded(exact, HALF) + work[bias], HALF) * work[scale])}
