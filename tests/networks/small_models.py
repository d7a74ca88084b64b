"""Small networks with the blocks of the well-known ones, and marks for the tests that run them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

_EVALUATOR_ONLY = pytest.mark.parametrize("any_handle", ["evaluator"], indirect=True, ids=[""])
EVALUATED_INFERENCE = [pytest.mark.usefixtures("any_handle", "inference"), _EVALUATOR_ONLY]
"""The marks for a file whose tests all run without gradients, through the evaluator."""


def on_evaluator(test):
    """The test runs once, on CPU tensors through the evaluator."""
    return pytest.mark.usefixtures("any_handle")(_EVALUATOR_ONLY(test))


def settled(model):
    """In eval mode, with filters that keep the signal's strength, and norms that are far from the identity."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
        if "Norm" in type(module).__name__:
            for name, tensor in module.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return model.eval()


def relative_error(found, exact):
    assert found.shape == exact.shape
    found, exact = (x.detach().double().cpu() for x in (found, exact))
    return float((found - exact).norm() / exact.norm())


def unit(channels, filters, size=1, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), *([activation(inplace=True)] if activation else []))


class Function(nn.Module):
    """`function` takes this module, whose attributes are the given parts, and the input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def then(function):
    return Function(lambda m, x: m.after(m.conv(x)), conv=nn.Conv2d(3, 8, 3), after=function)


class Residual(nn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return F.relu(y)


def head(channels, classes=10):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(channels, classes))


def resnet(width=8):
    shrinking = nn.Sequential(unit(width, 2 * width, 3, 2), unit(2 * width, 2 * width, activation=None))
    return settled(
        nn.Sequential(
            unit(3, width, 3),
            nn.MaxPool2d(3, 2, 1),
            Residual(shrinking, unit(width, 2 * width, 1, 2, activation=None)),
            Residual(unit(2 * width, 2 * width, 3, activation=None)),
            head(2 * width),
        )
    )


def mobilenet():
    """With squeeze and excitation, and a grouped convolution whose groups do not survive padding."""
    gate = nn.Sequential(nn.Linear(24, 6), nn.SiLU(), nn.Linear(6, 24), nn.Hardsigmoid())
    excitation = Function(lambda m, x: x * m.gate(x.mean((2, 3))).view(len(x), -1, 1, 1), gate=gate)
    return settled(
        nn.Sequential(
            unit(3, 24, 3, 2, activation=nn.ReLU6),
            unit(24, 24, 3, groups=24, activation=nn.Hardswish),
            excitation,
            unit(24, 18, groups=3),
            head(18),
        )
    )


def convnext(width=8):
    def block(m, x):
        return x + m.scale * m.mlp(m.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    parts = {"depthwise": nn.Conv2d(width, width, 3, padding=1, groups=width), "mlp": mlp}
    scale = nn.Parameter(torch.rand(width, 1, 1))
    return settled(nn.Sequential(nn.Conv2d(3, width, 2, 2), Function(block, scale=scale, **parts), head(width)))


def unet(width=8):
    def forward(m, x):
        skip = m.first(x)
        low = m.down(F.max_pool2d(skip, 2))
        up = F.interpolate(low, scale_factor=2, mode="bilinear")
        return m.last(m.up(torch.cat([skip, up], 1)))

    parts = {"first": unit(3, width, 3), "down": unit(width, width, 3), "up": unit(2 * width, width, 3)}
    return settled(Function(forward, last=nn.Conv2d(width, 2, 1), **parts))


def detector(width=8):
    """With a block that splits its channels, a pyramid of poolings, and a nearest-neighbour feature pyramid."""

    def forward(m, x):
        kept, changed = m.stem(x).chunk(2, 1)
        fine = m.mix(torch.cat([kept, changed, changed + m.inner(changed)], 1))
        coarse = m.down(fine)
        coarse = m.pyramid(torch.cat([coarse, F.max_pool2d(coarse, 3, 1, 1)], 1))
        return m.boxes(torch.cat([F.interpolate(coarse, scale_factor=2.0), fine], 1))

    sizes = {"stem": (3, 2 * width, 3), "inner": (width, width, 3), "mix": (3 * width, width)}
    sizes |= {"down": (width, width, 3, 2), "pyramid": (2 * width, width)}
    parts = {name: unit(*size, activation=nn.SiLU) for name, size in sizes.items()}
    return settled(Function(forward, boxes=nn.Conv2d(2 * width, 6, 1), **parts))


def densenet(growth=8):
    def block(m, x):
        features = [x]
        for layer in m.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

    def layer(channels, size=3):
        return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, growth, size, padding=size // 2))

    dense = Function(block, layers=nn.ModuleList(layer(count * growth) for count in (1, 2, 3)))
    return settled(nn.Sequential(unit(3, growth, 3), dense, layer(4 * growth, 1), head(growth)))


def transformer():
    """Its attention puts the batch second in memory, and its class token is repeated for each sample."""

    def forward(m, x):
        tokens = m.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([m.token.expand(x.shape[0], -1, -1), tokens], 1)
        return m.norm(tokens + m.attention(tokens, tokens, tokens, need_weights=False)[0])[:, 0]

    parts = {"patches": nn.Conv2d(3, 16, 4, 4), "norm": nn.LayerNorm(16), "token": nn.Parameter(torch.randn(1, 1, 16))}
    return settled(Function(forward, attention=nn.MultiheadAttention(16, 2, batch_first=True), **parts))
