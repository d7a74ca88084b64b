"""A few training steps under autocast. A small network learns to tell horizontal stripes from vertical ones."""

import torch
import torch.nn.functional as F
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import pytorch


class Network(nn.Module):
    """torch's layers hold the weights, and tridnn's operators compute with them, forward and backward."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.block, self.classes = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3), nn.Linear(16, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = pytorch.conv(x, self.stem.weight, self.stem.bias, activation="relu")
        x = pytorch.conv(x, self.block.weight, self.block.bias, padding=1, residual=x, activation="silu")
        return pytorch.softmax(self.classes(x.mean((2, 3))), log=True)


def stripes(count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = torch.randn(count, 1, 12, 1).expand(-1, -1, -1, 12), torch.randint(2, (count,))
    return torch.where(labels.bool().view(-1, 1, 1, 1), images.mT, images).contiguous().to(device), labels.to(device)


torch.manual_seed(0)
device = fe.Handle().device
model = Network().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(1, 21):
    images, labels = stripes(32, device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = F.nll_loss(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 1 or step % 5 == 0:
        print(f"step {step:>2}: loss {loss.item():.3f}")
