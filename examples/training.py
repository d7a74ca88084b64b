"""Train a small network on scikit-learn's handwritten digits, once through tridnn's backend and once in eager torch."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import tridnn.frontend as fe
from tridnn.frontend import pytorch

EPOCHS, BATCH = 6, 64
device = fe.Handle().device


def block(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU())


def train(model: nn.Module, run: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> None:
    """`run` is the model itself, or else what `torch.compile` made of it."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.003)
    shuffling = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        for picked in torch.randperm(len(images), generator=shuffling).split(BATCH):  # the last batch is smaller
            with torch.autocast(device.type, torch.bfloat16):
                loss = F.cross_entropy(run(images[picked]), labels[picked])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, run: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> float:
    model.eval()
    return (run(images).argmax(1) == labels).float().mean().item()


digits = load_digits()
parts = train_test_split(digits.images[:, None].astype("float32") / 16, digits.target, test_size=0.2, random_state=0)
images, test_images, labels, test_labels = (torch.tensor(part, device=device) for part in parts)

torch.manual_seed(0)
eager = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, 10))
model = copy.deepcopy(eager.to(device))
compiled = torch.compile(model, backend=pytorch.backend)

for name, module, run in (("eager torch", eager, eager), ("tridnn", model, compiled)):
    train(module, run, images, labels)
    share = accuracy(module, run, test_images, test_labels)
    print(f"{name}: {share:.1%} of {len(test_labels)} unseen digits are right")
print(pytorch.training_report(compiled.train(), images[:BATCH]))  # type: ignore[attr-defined]
