"""Classify a photograph with a pretrained ResNet-18 whose 20 convolutions run as tridnn plans in fp16.

Each plan is one convolution with its folded batch norm, its residual add and its ReLU. Pooling and the classifier are
torch's. The top class is checked against the same network in plain float32 torch.

    pip install ".[examples]" && python examples/resnet18.py [photograph]
"""

import argparse
import sys
from collections.abc import Callable

import skimage.color
import skimage.data
import skimage.io
import skimage.util
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import tridnn.frontend as fe

Weights = dict[str, torch.Tensor]
Layer = Callable[[torch.Tensor, str, str, int, bool, torch.Tensor | None], torch.Tensor]
"""Takes the input, the names of the convolution and its norm, the stride, whether to apply ReLU, and the residual."""


def resnet18(images: torch.Tensor, weights: Weights, layer: Layer) -> torch.Tensor:
    x = F.max_pool2d(layer(images, "conv1", "bn1", 2, True, None), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2, False, None) if shrinks else x
        x = layer(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1, True, None)
        x = layer(x, f"{block}.conv2", f"{block}.bn2", 1, True, skip)
    return F.linear(x.float().mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def torch_layer(weights: Weights) -> Layer:
    def layer(
        x: torch.Tensor, conv: str, norm: str, stride: int, relu: bool, skip: torch.Tensor | None
    ) -> torch.Tensor:
        w = weights[f"{conv}.weight"]
        mean, variance, scale, bias = (
            weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias")
        )
        y = F.batch_norm(F.conv2d(x, w, None, stride, w.shape[-1] // 2), mean, variance, scale, bias)
        y = y if skip is None else y + skip
        return y.relu() if relu else y

    return layer


def tridnn_layer(weights: Weights, plans: dict[str, fe.ExecutionPlan]) -> Layer:
    def layer(
        x: torch.Tensor, conv: str, norm: str, stride: int, relu: bool, skip: torch.Tensor | None
    ) -> torch.Tensor:
        scale = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + 1e-5).rsqrt()
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        folded = (weights[f"{conv}.weight"] * scale.view(-1, 1, 1, 1)).half()

        g = fe.GraphBuilder()
        source, w, b = g.input_like(x), g.input_like(folded), g.input_like(bias)
        y, data = source.conv(w, b, stride=stride, padding=folded.shape[-1] // 2), {source: x}
        if skip is not None:
            data[residual := g.input_like(skip)] = skip
            y = y + residual
        y = (y.relu() if relu else y).output(torch.float16)
        plans[conv] = g.build().plan().prepare({w: folded, b: bias})
        return plans[conv](data)[y]

    return layer


def load_photograph(path: str | None) -> torch.Tensor:
    """Resized, cropped and normalised as the model was trained."""
    pixels = skimage.io.imread(path) if path else skimage.data.chelsea()
    pixels = skimage.color.gray2rgb(pixels) if pixels.ndim == 2 else pixels[..., :3]
    image = torch.from_numpy(skimage.util.img_as_float32(pixels)).permute(2, 0, 1)[None]
    height, width = (round(side * 235 / min(image.shape[2:])) for side in image.shape[2:])
    image = F.interpolate(image, (height, width), mode="bicubic", antialias=True)
    image = image.narrow(2, (height - 224) // 2, 224).narrow(3, (width - 224) // 2, 224)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (image - mean) / deviation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph", nargs="?", help="an image file (default: scikit-image's cat)")
    parser.add_argument("--weights", help="a safetensors file (default: timm/resnet18.a1_in1k from Hugging Face)")
    options = parser.parse_args()
    handle = fe.Handle()
    stored = load_file(options.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: tensor.to(handle.device, torch.float32) for name, tensor in stored.items()}
    image = load_photograph(options.photograph).to(handle.device)

    plans: dict[str, fe.ExecutionPlan] = {}
    ours = resnet18(image.to(torch.float16, memory_format=torch.channels_last), weights, tridnn_layer(weights, plans))[
        0
    ]
    theirs = resnet18(image, weights, torch_layer(weights))[0]

    engines = sorted({name for plan in plans.values() for name in plan.engine_config.engine_names})
    print(f"{len(plans)} convolutions ran on {handle.describe()}: {', '.join(engines)}")
    for name, logits in (("tridnn, fp16", ours), ("torch, float32", theirs)):
        print(f"{name:<15} ImageNet class {logits.argmax()} with probability {logits.softmax(0).max():.3f}")
    print(f"The logits differ by at most {(ours - theirs).abs().max():.4f}.")
    if ours.argmax() != theirs.argmax():
        sys.exit("The top classes differ.")


if __name__ == "__main__":
    main()
