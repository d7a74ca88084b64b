"""The networks by name, with their inputs, their usual batches and random weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .models import Detector, UNet, diffusion_decoder


@dataclass(frozen=True)
class Network:
    title: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...] = (3, 224, 224)
    """Of one sample."""
    batches: tuple[int, ...] = (64,)

    def inputs(self, count: int, size: int | None, device: str) -> Tensor:
        """Random ones in fp16. Images are channels-last, and `size` replaces their height and width."""
        if len(self.shape) != 3:
            return torch.randn(count, *self.shape, device=device).half()
        C, H, W = self.shape
        images = torch.randn(count, C, size or H, size or W, device=device).half()
        return images.contiguous(memory_format=torch.channels_last)

    def with_random_weights(self, samples: Tensor) -> nn.Module:
        """With weights that keep every layer's values in range, and let every layer count in the result."""
        model = self.make().to(samples.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.train().momentum = 1.0
                module.weight.uniform_(0.25, 0.75)
                module.bias.uniform_(0, 0.5)
            if isinstance(scale := getattr(module, "layer_scale", None), Tensor):
                scale.uniform_(0.1, 0.5)
        if any(module.training for module in model.modules()):
            model(samples)  # sets the running statistics
        return model.eval()


def _torchvision(name: str, **options: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _vit() -> nn.Module:
    import timm  # type: ignore[import-not-found, unused-ignore]

    return timm.create_model("vit_base_patch16_224")


class _WhisperEncoder(nn.Module):
    """At the base model's sizes."""

    def __init__(self) -> None:
        from transformers import WhisperConfig, WhisperModel  # type: ignore[import-not-found, unused-ignore]

        super().__init__()
        encoder: dict[str, Any] = {"encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
        config = WhisperConfig(d_model=512, decoder_layers=1, decoder_attention_heads=8, **encoder)
        self.encoder = WhisperModel(config).encoder

    def forward(self, x: Tensor) -> Tensor:
        return self.encoder(x)[0]


NETWORKS = {
    "resnet50": Network("ResNet-50", lambda: _torchvision("resnet50"), batches=(128, 1)),
    "unet": Network("U-Net", UNet, (3, 256, 256), (16,)),
    "detector": Network("Detector", Detector, (3, 640, 640), (16,)),
    "decoder": Network("Diffusion decoder", diffusion_decoder, (4, 64, 64), (2,)),
    "whisper": Network("Whisper encoder", _WhisperEncoder, (80, 3000), (16,)),
    "vit_base_patch16_224": Network("ViT-B/16", _vit),
    "efficientnet_b0": Network("EfficientNet-B0", lambda: _torchvision("efficientnet_b0")),
    "densenet121": Network("DenseNet-121", lambda: _torchvision("densenet121")),
    "convnext_tiny": Network("ConvNeXt-Tiny", lambda: _torchvision("convnext_tiny")),
    "mobilenet_v2": Network("MobileNetV2", lambda: _torchvision("mobilenet_v2")),
    "mobilenet_v3_large": Network("MobileNetV3-Large", lambda: _torchvision("mobilenet_v3_large")),
    "regnet_y_1_6gf": Network("RegNetY-1.6GF", lambda: _torchvision("regnet_y_1_6gf")),
    "googlenet": Network("GoogLeNet", lambda: _torchvision("googlenet", aux_logits=False, init_weights=False)),
}
TRAINED = ("resnet50:128", "unet", "mobilenet_v2", "convnext_tiny", "vit_base_patch16_224")
"""Those that `--train` runs by default."""


def network(name: str) -> Network:
    """A name that is not listed is taken for one of torchvision's."""
    return NETWORKS.get(name) or Network(name, functools.partial(_torchvision, name))
