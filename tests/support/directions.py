"""A convolution in any of its three directions, with random data and the right answer."""

import torch

from support.graphs import conv_desc, graph_of, operation, random, reference_conv, tensor

KINDS = {"y": "CONVOLUTION_FORWARD", "x": "CONVOLUTION_BACKWARD_DATA", "w": "CONVOLUTION_BACKWARD_FILTER"}


def convolution(handle, wanted, shapes, dtype, layout="nhwc", alpha=1.0, beta=0.0, spelling=""):
    """The graph that computes "y", or the gradient of "x" or "w", its inputs, and what it should give.

    A `spelling` of "d" names a gradient's ports dx, dw and dy.
    """
    x_shape, w_shape, geometry = shapes
    data = {"x": random(x_shape, dtype), "w": random(w_shape, dtype)}
    leaves = {name: value.double().requires_grad_() for name, value in data.items()}
    result = reference_conv(leaves["x"], leaves["w"], **geometry)
    data["y"] = random(result.shape, dtype)
    exact = result.detach() if wanted == "y" else torch.autograd.grad(result, leaves[wanted], data["y"].double())[0]
    descs = {name: tensor(name, value.shape, dtype, layout) for name, value in data.items()}
    ports = {f"{spelling * (name in (wanted, 'y'))}{name}_desc": desc for name, desc in descs.items()}
    op = operation(KINDS[wanted], c_desc=conv_desc(dtype, **geometry), alpha=alpha, beta=beta, **ports)
    values = {descs[name]: value for name, value in data.items() if beta or name != wanted}
    return graph_of(handle, op), values, {descs[wanted]: alpha * exact + beta * data[wanted].double()}
