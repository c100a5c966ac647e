"""Networks of other families than the five's, and recurrent layers, for the GPU benchmark's further tables."""

import re
from typing import Any

import torch
import transformers

from bench.models import RECURRENT_TITLES


def body(name: str) -> Any:
    match name:
        case "convnext":
            # Training raises the scales of the branches from their start at 1e-6.
            config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.3)
            return transformers.ConvNextForImageClassification(config)
        case "efficientnet":
            sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
            config = transformers.EfficientNetConfig(num_labels=1000, drop_connect_rate=0.0, **sizes)
            return transformers.EfficientNetForImageClassification(config)
        case "regnet":
            sizes = {"hidden_sizes": [48, 104, 208, 440], "depths": [1, 3, 6, 6], "groups_width": 8}
            return transformers.RegNetForImageClassification(transformers.RegNetConfig(num_labels=1000, **sizes))
        case "swin":
            swin = transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))
            for part, weights in swin.named_parameters():
                if part.endswith("relative_position_bias_table"):
                    torch.nn.init.normal_(weights)
            return swin
        case "whisper":
            sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
            decoder = {"decoder_layers": 0, "decoder_attention_heads": 8}
            return transformers.WhisperModel(transformers.WhisperConfig(**sizes, **decoder)).encoder
        case "gpt2":
            return transformers.GPT2Model(transformers.GPT2Config(use_cache=False))
        case "unet":
            return _UNet()
    if name in RECURRENT_TITLES and (found := re.fullmatch(r"([a-z]+)(\d+)", name)):
        return _Recurrent(getattr(torch.nn, found[1].upper()), int(found[2]))
    raise ValueError(f"there is no network called {name!r}")


class _Recurrent(torch.nn.Module):  # type: ignore[misc]
    """Two layers in both directions."""

    def __init__(self, kind: Any, width: int) -> None:
        super().__init__()
        self.layers = kind(width, width, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, input_features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"last_hidden_state": self.layers(input_features)[0]}


class _UNet(torch.nn.Module):  # type: ignore[misc]
    """Four levels, which are enlarged again bilinearly. So are the scores of 21 classes, from half size."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _convolutions(3, 32, stride=2)
        self.down = torch.nn.ModuleList(_convolutions(width, 2 * width) for width in (32, 64, 128))
        self.up = torch.nn.ModuleList(_convolutions(3 * width, width) for width in (128, 64, 32))
        self.head = torch.nn.Conv2d(32, 21, 1)

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        levels = [self.stem(pixel_values)]
        for stage in self.down:
            levels.append(stage(torch.nn.functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for stage in self.up:
            x = stage(torch.cat([_doubled(x), levels.pop()], 1))
        return {"logits": _doubled(self.head(x))}


def _convolutions(channels: int, filters: int, stride: int = 1) -> torch.nn.Module:
    layers = []
    for depth, step in ((channels, stride), (filters, 1)):
        convolution = torch.nn.Conv2d(depth, filters, 3, step, 1, bias=False)
        layers += [convolution, torch.nn.BatchNorm2d(filters), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers)


def _doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
