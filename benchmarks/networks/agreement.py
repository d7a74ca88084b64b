"""How often a pretrained network in int8x32 gives the float model's top class, on photographs it has not seen."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import tridnn.frontend as fe
from tridnn.frontend import int8

from .catalog import network
from .sides import relative_error

PRETRAINED = ("resnet50", "resnet18")
CROPS, _CALIBRATION_CROPS, _BATCH = 200, 64, 8
SUFFIXES = (".jpg", ".jpeg", ".png")


def photographs_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES)


def crops(paths: Sequence[Path], count: int) -> torch.Tensor:
    """Random ones of a quarter of the area or more, from each photograph in turn. They are the same at every call."""
    from PIL import Image
    from torchvision import transforms

    torch.manual_seed(0)
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    crop = transforms.Compose([transforms.RandomResizedCrop(224, scale=(0.25, 1)), transforms.ToTensor(), normalize])
    images = itertools.cycle(Image.open(path).convert("RGB") for path in paths)
    return torch.stack([crop(image) for image in itertools.islice(images, count)])


def agreement(
    name: str, weights: Path, calibration: Sequence[Path], compared: Sequence[Path], device: str
) -> dict[str, Any]:
    """The float model runs in float32, whatever the type of the weights in the file."""
    model = network(name).make().eval()
    model.load_state_dict(load_file(weights))
    samples, batches = (
        crops(calibration, _CALIBRATION_CROPS).to(device),
        crops(compared, CROPS).to(device).split(_BATCH),
    )
    packed = int8.quantize(model.to(device), samples.split(_BATCH))
    found = torch.cat([packed(batch) for batch in batches])
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = torch.cat([model(batch) for batch in batches])
    return {
        "model": name,
        "agreeing": int((found.argmax(1) == exact.argmax(1)).sum()),
        "crops": CROPS,
        "error": relative_error(found, exact),
        "report_error": packed.report().error,
        "ran_on": fe.Handle(device).describe(),
        "calibrated_on": [path.name for path in calibration],
        "compared_on": [path.name for path in compared],
    }
