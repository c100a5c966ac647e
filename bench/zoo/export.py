"""Makes the zoo's exported files. It imports nothing from Fuseline, so it can run in an environment of its own.

It needs torch, transformers, onnxscript and onnxruntime. Usage: `python export.py FOLDER NAME...`. A name that ends in
`_legacy` is exported with PyTorch's older, tracing exporter.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = {0: "batch_size"}
TOKENS = {0: "batch_size", 1: "sequence_length"}


@dataclass
class Export:
    model: torch.nn.Module
    inputs: dict[str, tuple[torch.Tensor, dict[int, str]]]
    """An example of each input, and the names of its variable axes."""
    outputs: list[str]
    opset: int | None = None
    call: Callable[..., Any] | None = field(default=None, kw_only=True)


class Positional(torch.nn.Module):  # type: ignore[misc]
    """Takes a tuple of tensors and returns one, as the exporters want. PyTorch 2.9 fails on `*tensors`."""

    def __init__(self, export: Export) -> None:
        super().__init__()
        self.model, self.export = export.model, export

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        if self.export.call:
            return self.export.call(self.model, *tensors)
        result = self.model(**dict(zip(self.export.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.export.outputs)


def tokens(*names: str) -> dict[str, tuple[torch.Tensor, dict[int, str]]]:
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[1, 10:] = 0
    examples = {"input_ids": torch.randint(1000, (2, 16)), "attention_mask": mask, "token_type_ids": mask * 0}
    return {name: (examples[name], TOKENS) for name in names or examples}


def encoder(name: str, dtype: torch.dtype = torch.float32, opset: int | None = None) -> Export:
    model = transformers.AutoModel.from_pretrained(name).to(dtype)
    return Export(model, tokens(), ["last_hidden_state", "pooler_output"], opset)


def vision(model: torch.nn.Module, output: str = "logits", axes: dict[int, str] = BATCH) -> Export:
    return Export(model, {"pixel_values": (torch.randn(2, 3, 224, 224), axes)}, [output])


def classifier(name: str) -> Export:
    return vision(transformers.AutoModelForImageClassification.from_pretrained(name))


def seeded(config: transformers.PretrainedConfig, axes: dict[int, str] = BATCH) -> Export:
    """Random weights. One batch in training mode sets the batch norms, without which the activations vanish."""
    model = transformers.AutoModelForImageClassification.from_config(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return vision(model, axes=axes)


def decoder(name: str) -> Export:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return Export(model, tokens("input_ids", "attention_mask"), ["logits"])


def decoder_with_cache(name: str) -> Export:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    config = model.config
    places = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    inputs = tokens("input_ids")
    inputs["attention_mask"] = torch.ones(2, 21, dtype=torch.long), BATCH | {1: "total_sequence_length"}
    for place in places:
        past = torch.randn(2, config.n_head, 5, config.n_embd // config.n_head)
        inputs[f"past_key_values.{place}"] = past, BATCH | {2: "past_sequence_length"}

    def call(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        result = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result.logits, *(part for layer in result.past_key_values.layers for part in (layer.keys, layer.values))

    return Export(model, inputs, ["logits", *(f"present.{place}" for place in places)], call=call)


def whisper_encoder() -> Export:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return Export(model, {"input_features": (torch.randn(2, 80, 3000), BATCH)}, ["last_hidden_state"])


def wav2vec2() -> Export:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return Export(model, {"input_values": (torch.randn(2, 16000), BATCH | {1: "samples"})}, ["logits"])


def t5_encoder() -> Export:
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    return Export(model, tokens("input_ids", "attention_mask"), ["last_hidden_state"])


EXPORTS: dict[str, Callable[[], Export]] = {
    "resnet50": lambda: classifier("microsoft/resnet-50"),
    "vit": lambda: classifier("google/vit-base-patch16-224"),
    "mobilenetv2": lambda: seeded(transformers.MobileNetV2Config(num_labels=1000)),
    "bert": lambda: encoder("google-bert/bert-base-uncased"),
    "minilm_torch": lambda: encoder(MINILM),
    "minilm_fp16": lambda: encoder(MINILM, torch.float16),
    "minilm_opset23": lambda: encoder(MINILM, opset=23),
    "distilgpt2": lambda: decoder("distilbert/distilgpt2"),
    "distilgpt2_cache": lambda: decoder_with_cache("distilbert/distilgpt2"),
    "whisper_encoder": whisper_encoder,
    "wav2vec2": wav2vec2,
    "t5_encoder": t5_encoder,
    "dinov2": lambda: vision(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), "last_hidden_state"),
    "convnextv2": lambda: seeded(
        transformers.ConvNextV2Config(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], num_labels=1000),
        BATCH | {2: "height", 3: "width"},
    ),
    "swin": lambda: seeded(transformers.SwinConfig(embed_dim=48, depths=[2, 2, 2, 2], num_labels=1000)),
}


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    plan = EXPORTS[name.removesuffix("_legacy")]()
    axes = {input_name: variable for input_name, (_, variable) in plan.inputs.items()}
    if name.endswith("_legacy"):
        options: dict[str, Any] = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    else:
        options = {"dynamic_shapes": (tuple(axes.values()),), "opset_version": plan.opset, "verbose": False}
    examples = tuple(example for example, _ in plan.inputs.values())
    torch.onnx.export(
        Positional(plan).eval(), (examples,), path, input_names=[*axes], output_names=plan.outputs, **options
    )


def optimised(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(path))


def quantised_statically(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    class Photos(quantization.CalibrationDataReader):  # type: ignore[misc]
        batches: Iterator[Any] = iter(np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32))

        def get_next(self) -> Any:
            return next(({"pixel_values": batch} for batch in self.batches), None)

    quantization.quantize_static(source, path, Photos(), per_channel=True)


def quantised_dynamically(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)


DERIVED: dict[str, tuple[str, Callable[[Path, Path], None]]] = {
    "minilm_optimised": ("minilm", optimised),
    "resnet50_qdq": ("resnet50_legacy", quantised_statically),
    "resnet50_dynamic": ("resnet50_legacy", quantised_dynamically),
}


def make(folder: Path, name: str) -> None:
    """The model file appears last, so an export that is cut short leaves none."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, f"{name}.onnx")
        if name in DERIVED:
            source, derive = DERIVED[name]
            derive(folder / f"{source}.onnx", path)
        else:
            export(name, path)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file == path):
            os.replace(file, folder / file.name)  # noqa: PTH105


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        make(Path(sys.argv[1]), argument)
