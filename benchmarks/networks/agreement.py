"""How often pretrained ResNet-18 in int8x32 gives the float model's top class, on photographs it has not seen."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import tridnn.frontend as fe
from tridnn.frontend import int8

CROPS, _CALIBRATION_CROPS, _BATCH = 200, 64, 8
SUFFIXES = (".jpg", ".jpeg", ".png")


def photographs_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES)


def crops(paths: Sequence[Path], count: int) -> torch.Tensor:
    """Random ones of a quarter of the area or more, from each photograph in turn."""
    from PIL import Image
    from torchvision import transforms

    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    crop = transforms.Compose([transforms.RandomResizedCrop(224, scale=(0.25, 1)), transforms.ToTensor(), normalize])
    images = itertools.cycle(Image.open(path).convert("RGB") for path in paths)
    return torch.stack([crop(image) for image in itertools.islice(images, count)])


def agreement(weights: Path, folder: Path, device: str) -> dict[str, Any]:
    """Every second photograph serves to calibrate, and the others to compare."""
    import torchvision

    torch.manual_seed(0)
    model, paths = torchvision.models.resnet18().eval(), photographs_in(folder)
    model.load_state_dict(load_file(weights))
    calibration, unseen = crops(paths[::2], _CALIBRATION_CROPS), crops(paths[1::2], CROPS).to(device).split(_BATCH)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        packed = int8.quantize(model.to(device), calibration.split(_BATCH))
        agreeing = sum(int((packed(batch).argmax(1) == model(batch).argmax(1)).sum()) for batch in unseen)
    return {
        "agreeing": agreeing,
        "crops": CROPS,
        "ran_on": fe.Handle(device).describe(),
        "calibrated_on": [path.name for path in paths[::2]],
        "compared_on": [path.name for path in paths[1::2]],
    }
