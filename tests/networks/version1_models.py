"""The float models of the version 1 files in `tests/golden/released`."""

import torch
import torch.nn.functional as F
from torch import nn


def unit(channels, filters, size=1, stride=1, groups=1):
    return nn.Sequential(nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups), nn.BatchNorm2d(filters))


class Blocks(nn.Module):
    """A residual block, squeeze and excitation, and groups that do not survive padding."""

    def __init__(self, stride=1, activation=F.relu, classes=4):
        super().__init__()
        self.activation = activation
        self.stem, self.body, self.shortcut = unit(3, 12, 3, stride), unit(12, 6, 3, groups=3), unit(12, 6)
        self.gate = nn.Sequential(nn.Linear(6, 2), nn.SiLU(), nn.Linear(2, 6), nn.Hardsigmoid())
        self.head = nn.Linear(6, classes)

    def forward(self, images):
        x = F.max_pool2d(self.activation(self.stem(images)), 2)
        x = F.relu(self.body(x) + self.shortcut(x))
        x = x * self.gate(x.mean((2, 3))).view(len(x), -1, 1, 1)
        return self.head(x.mean((2, 3)))


class Nested(nn.Module):
    """Weights for each channel, a linear layer on a flattened image, a softmax, and nested outputs."""

    def __init__(self):
        super().__init__()
        self.mean = torch.rand(3, 1, 1)
        self.trunk = nn.Sequential(nn.BatchNorm2d(3), nn.PReLU(3), nn.Conv2d(3, 5, 3, 3), nn.LeakyReLU(0.2))
        self.classes = nn.Sequential(nn.Linear(20, 4), nn.Softmax(1))

    def forward(self, x):
        y = self.trunk((x - self.mean) / 2)
        return {"map": y, "rest": [self.classes(y.view(y.size(0), -1)), F.avg_pool2d(y, 2)]}


class WholeImage(nn.Module):
    """Its pooling's window follows the image's size."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        return F.avg_pool2d(self.conv(x), x.shape[-1])


MODELS = {"blocks-x32": Blocks, "nested-nhwc": Nested, "whole-image-nhwc": WholeImage}
