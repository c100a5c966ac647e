"""Exports decoders into folders like those on the Hugging Face hub, with their configuration and tokenizer.

Usage: `python export.py FOLDER NAME...`. It needs torch, and nothing from Fuseline.

- A model's name, such as `smollm2`, gives optimum's export: optimum 2.1, optimum-onnx 0.1 and transformers 4.57.
- `smollm2-genai` and `smollm2-genai-int4` give the files of onnxruntime-genai's builder. Its version 0.18 needs
  transformers 5, and so an environment of its own.
"""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TINY = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "initializer_range": 0.1}
# Each model's repository and, for one with seeded weights, how its configuration differs from the repository's.
MODELS = {
    "tiny-llama": (SMOLLM, TINY | {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 256}),
    "tiny-gpt2": (DISTILGPT2, TINY),
    "smollm2": (SMOLLM, {}),
    "distilgpt2": (DISTILGPT2, {}),
    "llama-1b": (
        SMOLLM,
        {"num_hidden_layers": 16, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8}
        | {"head_dim": 64, "intermediate_size": 8192, "vocab_size": 128256},
    ),
}


def checkpoint(name: str, folder: Path) -> None:
    repository, changes = MODELS[name]
    wanted = ["*.json", "merges.txt"] + ([] if changes else ["model.safetensors"])
    source = snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["*/*"])
    shutil.copytree(
        source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors") if changes else None
    )
    if changes:
        config = AutoConfig.from_pretrained(folder)
        config.update(changes)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)


def by_optimum(source: Path, made: Path) -> None:
    from optimum.exporters.onnx import convert, main_export

    convert.onnx_export = torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    main_export(str(source), made, "text-generation-with-past", dtype="fp32", do_validation=False)


def by_genai(source: Path, made: Path, precision: str) -> None:
    flags = ["-i", source, "-o", made, "-p", precision, "-e", "cpu", "-c", source / "cache"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run([*builder, *map(str, flags), "--extra_options", "hf_token=false"], check=True)


def export(name: str, folder: Path) -> None:
    model, genai, precision = name.partition("-genai")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, made = Path(scratch, "source"), Path(scratch, "made")
        checkpoint(model, source)
        if genai:
            by_genai(source, made, precision.lstrip("-") or "fp32")
        else:
            by_optimum(source, made)
        made.replace(folder / name)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1]))
