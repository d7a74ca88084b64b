"""Classify a photograph with a pretrained ResNet-18 in int8x32, beside the float model that it was made from.

pip install ".[examples]" && python examples/resnet18.py [photograph]
"""

import argparse

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn

import tridnn.frontend as fe
from tridnn.frontend import int8

CALIBRATION = ("astronaut", "coffee", "rocket", "camera")  # a real model deserves hundreds, like those it will see


class Block(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.conv1, self.bn1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters)
        self.conv2, self.bn2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False), nn.BatchNorm2d(filters)
        shortcut = nn.Sequential(nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters))
        self.downsample = shortcut if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        stages = (nn.Sequential(Block(max(64, n // 2), n), Block(n, n)) for n in (64, 128, 256, 512))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def prepared(photograph: Image.Image) -> Tensor:
    """Turned upright, then resized, cropped and normalised as the model was trained."""
    square = ImageOps.fit(ImageOps.exif_transpose(photograph).convert("RGB"), (236, 236))
    image = torch.from_numpy(np.array(ImageOps.crop(square, 6))).permute(2, 0, 1)[None] / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (image - mean) / deviation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph", nargs="?", help="an image file (default: scikit-image's cat)")
    parser.add_argument("--weights", help="a safetensors file (default: timm/resnet18.a1_in1k from Hugging Face)")
    options, handle = parser.parse_args(), fe.Handle()
    try:
        photograph = Image.open(options.photograph) if options.photograph else Image.fromarray(skimage.data.chelsea())
        image = prepared(photograph).to(handle.device)
    except OSError as error:
        parser.error(f"the photograph cannot be read: {error}")

    model = ResNet18().to(handle.device).eval().requires_grad_(False)
    model.load_state_dict(load_file(options.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    packed = int8.quantize(model, [prepared(Image.fromarray(getattr(skimage.data, name)())) for name in CALIBRATION])

    print(f"{len(packed.plan(image).engine_config.groups)} fusion groups in one plan, on {handle.describe()}")
    for name, logits in (("tridnn, int8x32", packed(image)[0]), ("torch, float32", model(image)[0])):
        print(f"{name:<16} ImageNet class {logits.argmax()} with probability {logits.softmax(0).max():.3f}")


if __name__ == "__main__":
    main()
