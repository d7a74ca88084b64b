"""One of two processes that take a training step together. Its arguments are a folder and its rank."""

import sys
from pathlib import Path

import torch
import torch.distributed

from tridnn.frontend import pytorch


class Layer(torch.nn.Conv2d):
    def forward(self, x):
        return pytorch.softmax(pytorch.conv(x, self.weight, self.bias, activation="relu"), 1, log=True)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(rank)
    model, x = torch.nn.parallel.DistributedDataParallel(Layer(2, 3, 3)), torch.randn(2, 2, 5, 5)
    model(x).mean().backward()
    weights, gradients = [w.detach() for w in model.parameters()], [w.grad for w in model.parameters()]
    torch.save({"x": x, "weights": weights, "gradients": gradients}, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
