"""One of two processes that train each wrapped model for two steps. Its arguments are a folder and its rank."""

import sys
from pathlib import Path

import torch
import torch.distributed
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tridnn.frontend import pytorch

CHANNELS = 128


class Layer(nn.Conv2d):
    def forward(self, x):
        return pytorch.softmax(pytorch.conv(x, self.weight, self.bias, activation="relu"), 1, log=True)


class Block(nn.Module):
    """Its weights fill one of DistributedDataParallel's buckets, at which torch cuts the graph."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.GroupNorm(2, CHANNELS)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def new_model():
    torch.manual_seed(0)
    return Model([Block(), Block(), Layer(CHANNELS, 4, 3)]).double()


def batches():
    """By step and then by rank."""
    return torch.randn(2, 2, 3, CHANNELS, 4, 4, generator=torch.Generator().manual_seed(1)).double()


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in inputs:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def compiled(model):
    return torch.compile(model, backend=pytorch.backend)


def sharded(model):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for block in model.layers:
        block.compile(backend=pytorch.backend)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "eager": DistributedDataParallel,
    "compiled, then replicated": lambda model: DistributedDataParallel(compiled(model)),
    "replicated, then compiled": lambda model: compiled(DistributedDataParallel(model, bucket_cap_mb=1)),
    "sharded": sharded,
}

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    results = {}
    for name, wrap in WRAPPERS.items():
        torch.compiler.reset()
        with pytorch.reports._recording() as report:
            weights = train(wrap(new_model()), batches()[:, rank])
        whole = [(w.full_tensor() if name == "sharded" else w).detach() for w in weights]
        results[name] = whole, [placement.operator for placement in report.taken], len(report.left)
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
