"""Small graphs of the module, for the tests of all that surrounds the operations."""

import math

import torch
from script import DEVICE

from tridnn.frontend import cudnn

FLOAT, HALF = cudnn.data_type.FLOAT, cudnn.data_type.HALF
A = [cudnn.heur_mode.A]


def new_graph(io=FLOAT, **options):
    return cudnn.pygraph(io_data_type=io, intermediate_data_type=FLOAT, compute_data_type=FLOAT, **options)


def whole(*dim, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact."""
    return torch.randint(-3, 4, dim, device=DEVICE).to(dtype)


def poisoned(*dim, dtype=torch.float32):
    return torch.full(dim, math.nan, dtype=dtype, device=DEVICE)


def workspace_for(g):
    return torch.empty(g.get_workspace_size(), dtype=torch.uint8, device=DEVICE)


class Linear:
    """relu(a @ b), with data, under the uids 1, 2 and 3."""

    def __init__(self, rows=32, depth=16, columns=16, **options):
        self.g = g = new_graph(HALF, **options)
        self.arrays = [whole(1, rows, depth, dtype=torch.half), whole(1, depth, columns, dtype=torch.half)]
        self.a, self.b = (
            g.tensor(x.shape, x.stride(), name=name, uid=uid)
            for x, name, uid in zip(self.arrays, "ab", (1, 2), strict=True)
        )
        self.y = g.relu(g.matmul(self.a, self.b, name="product"), name="relu").set_output(True).set_uid(3)
        self.expected = (self.arrays[0].double() @ self.arrays[1].double()).relu().half()

    def pack(self):
        return dict(enumerate([*self.arrays, torch.full_like(self.expected, math.nan)], 1))

    def check(self, g=None):
        """Run its graph or another, and compare."""
        g, data = g or self.g, self.pack()
        g.execute(data, workspace_for(g))
        assert torch.equal(data[3], self.expected)
