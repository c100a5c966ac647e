"""How far `precision=fp8` moves the embeddings of a model with real weights.

    python -m bench.fp8_accuracy [--device cuda] [--model ORG/NAME]

The model's repository on the Hugging Face Hub must have `onnx/model.onnx`. Passages of Python's language reference go
through it in packed batches, and are pooled by their mean. A device with no fp8 makes the same roundings in software.
The exit status is 1 if the mean cosine to fp32 is under 0.995.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import planner
from bench.text.folders import PROSE
from gpu_runtime import Device, Session, open_device

LEAST_MEAN_COSINE = 0.995
_ROWS, _MOST_TOKENS = 16, 128


def passages(tokenizer: Tokenizer, count: int) -> list[list[int]]:
    """From a few words to a paragraph."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MOST_TOKENS)
    words, random = PROSE.split(), np.random.default_rng(0)
    spans = zip(random.integers(0, len(words) - 100, count), np.geomspace(3, 100, count).astype(int), strict=True)
    return [tokenizer.encode(" ".join(words[start : start + size])).ids for start, size in spans]


def embeddings(path: Path, precision: str, device: Device, texts: list[list[int]]) -> NDArray[Any]:
    target = replace(device.target, emulates_fp8=True)
    options = planner.Options(max={"input_ids.0": _ROWS, "input_ids.1": _MOST_TOKENS}, precision=precision)  # type: ignore[arg-type]
    compiled = planner.compile_model(path, options, target)
    print(*(note for note in compiled.plan.notes if "fp8" in note), end="\n" * (precision == "fp8"))
    vectors = []
    with Session(compiled, device) as session:
        for first in range(0, len(texts), _ROWS):
            rows = texts[first : first + _ROWS]
            ids, lengths = np.concatenate(rows), [len(row) for row in rows]
            given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            tokens, *_ = session.run({port.name: given[port.name] for port in compiled.plan.inputs}, lengths).values()
            vectors += [row.mean(0) for row in np.split(tokens, np.cumsum(lengths)[:-1])]
    unit: NDArray[Any] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="cpu", help="one from `fuseline devices`")
    parser.add_argument("--passages", type=int, default=64)
    arguments = parser.parse_args()
    device, path = open_device(arguments.device), Path(hf_hub_download(arguments.model, "onnx/model.onnx"))
    texts = passages(Tokenizer.from_file(hf_hub_download(arguments.model, "tokenizer.json")), arguments.passages)
    cosines = (embeddings(path, "fp8", device, texts) * embeddings(path, "fp32", device, texts)).sum(1)
    print(f"{device.name}, {len(texts)} passages: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}")
    raise SystemExit(not cosines.mean() >= LEAST_MEAN_COSINE)


if __name__ == "__main__":
    main()
