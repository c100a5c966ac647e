"""The benchmark networks in PyTorch, built from configurations and a seed, so that nothing is downloaded.

Default initial weights make a poor test. Zero biases and unit scales get optimised away, attention is flat, and in a
convolutional network activations either vanish or amplify every rounding error. These are adjusted until the outputs
depend on the inputs, and rounding grows about as it does in trained networks.
"""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench import other_networks
from bench.models import BATCH, LENGTH, LONG_TOKENS, ROWS, TOKENS, Model

_ENDS_OF_BRANCHES = ("layer.2.normalization", "layer.3.normalization", "reduce_1x1.normalization", "project_bn")


class Network(torch.nn.Module):  # type: ignore[misc]
    """A transformers model that takes a tuple of tensors and returns one. PyTorch 2.9 cannot export `*inputs`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.model = model
        self.body = _body(model.name)
        with torch.no_grad():
            _vary(self.body)
            if any(isinstance(module, torch.nn.BatchNorm2d) for module in self.body.modules()):
                _calibrate(self.body)
        self.eval().requires_grad_(False)

    def forward(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        result = self.body(**dict(zip(self.model.input_names, inputs, strict=True)))
        return tuple(result[name] for name in self.model.output_names)


def _body(name: str) -> Any:
    match name:
        case "resnet50":
            return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
        case "mobilenetv2":
            return transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
        case "minilm":
            small = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
            return transformers.BertModel(small)
        case "bert":
            return transformers.BertModel(transformers.BertConfig())
        case "vit":
            return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    return other_networks.body(name)


def _vary(body: torch.nn.Module) -> None:
    for name, module in body.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # A trained residual branch adds little to its shortcut, and most trained activations are not cut off.
            ends_branch = name.endswith(_ENDS_OF_BRANCHES)
            module.weight.uniform_(0.7, 1.3).mul_(0.3 if ends_branch else 1)
            module.bias.normal_(0 if ends_branch else 1, 0.2)
        elif isinstance(module, torch.nn.LayerNorm):
            module.weight.uniform_(0.8, 1.2)
            module.bias.normal_(0, 0.05)
        elif isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and module.bias is not None:
            module.bias.normal_(0, 0.02)
            if re.search(r"\.(query|key|q_proj|k_proj)$", name):
                module.weight.normal_(0, 1.2 * module.in_features**-0.5)


def _calibrate(body: torch.nn.Module) -> None:
    """Set each batch norm's statistics to those of a batch of pictures."""
    for module in body.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    body.train()(pixel_values=_pictures(8, torch.Generator().manual_seed(1)))


def _pictures(rows: int, generator: torch.Generator) -> torch.Tensor:
    """Noise at several scales, mixed differently in each picture, so that pooling does not make them all alike."""
    pictures = torch.zeros(rows, 3, 224, 224)
    for side in (1, 4, 14, 56, 224):
        noise = torch.randn(rows, 3, side, side, generator=generator) * torch.rand(rows, 1, 1, 1, generator=generator)
        pictures += torch.nn.functional.interpolate(noise, size=224, mode="bilinear")
    return pictures


def inputs(model: Model, batch: int) -> tuple[torch.Tensor, ...]:
    """The same rows as `Model.inputs`."""
    generator = torch.Generator().manual_seed(2)
    if model.takes_text:
        tokens = torch.randint(1000, 30000, (ROWS, TOKENS), generator=generator)
        lengths = TOKENS - torch.arange(ROWS)[:, None] % 4
        positions = torch.arange(TOKENS).expand(ROWS, TOKENS)
        tensors = [tokens, (positions < lengths).long(), (positions >= TOKENS // 2).long()]
    elif model.features:
        tensors = [torch.randn(model.rows, *model.features, generator=generator)]
    elif model.input_names == ("input_ids",):
        tensors = [torch.randint(1000, 30000, (model.rows, LONG_TOKENS), generator=generator)]
    else:
        tensors = [_pictures(ROWS, generator)]
    return tuple(tensor[torch.arange(batch) % model.rows] for tensor in tensors)


def export(model: Model, path: Path, samples: Path) -> None:
    """Write the ONNX file, and the sample inputs with the network's own fp32 answers to them."""
    network = Network(model)
    axes = {0: BATCH, 1: LENGTH} if model.takes_text else {0: BATCH}
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": dict.fromkeys(model.input_names, axes)}
    if model.exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": ((axes,) * len(model.input_names),)}
    else:
        options["opset_version"] = 17
    names = {"input_names": list(model.input_names), "output_names": list(model.output_names)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (inputs(model, 2),), str(path), verbose=False, **names, **options)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    given = inputs(model, model.rows)
    with torch.no_grad():
        answers = network.to(device)(tuple(tensor.to(device) for tensor in given))
    tensors = zip((*model.input_names, *model.output_names), (*given, *answers), strict=True)
    np.savez(samples, **{name: tensor.cpu().numpy() for name, tensor in tensors})
