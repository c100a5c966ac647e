"""Export the benchmark models, with seeded weights, into the cache. The benchmarks also do this when they need to.

    python -m bench.models [NAME ...] [--exporter legacy] [--pooled]

Exporting needs torch, transformers and onnxscript. Using what was exported needs none of them.
"""

import argparse
import hashlib
import os
import shutil
import string
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TITLES = {
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "minilm": "MiniLM-L6",
    "bert": "BERT-base",
    "vit": "ViT-B/16",
}
OTHER_TITLES = {
    "convnext": "ConvNeXt-T",
    "efficientnet": "EfficientNet-B0",
    "regnet": "RegNetY-400MF",
    "swin": "Swin-T",
    "unet": "U-Net",
    "whisper": "Whisper-base encoder",
    "gpt2": "GPT-2",
}
RECURRENT_TITLES = {
    f"{kind.lower()}{width}": f"{kind}, {width} wide" for kind in ("LSTM", "GRU") for width in (128, 256, 512, 1024)
}
GROUPS = {"five": TITLES, "others": OTHER_TITLES, "recurrent": RECURRENT_TITLES}
"""Each has tables of its own."""
ALL_TITLES = TITLES | OTHER_TITLES | RECURRENT_TITLES
EXPORTERS = ("dynamo", "legacy")
TOLERANCES = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 1e-2}
BATCH, LENGTH = "batch_size", "sequence_length"
TOKENS = 128
LONG_TOKENS = 1024
STEPS = 100
ROWS = 32
"""How many different samples a model has at most. Larger batches repeat them."""

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Model:
    name: str
    exporter: str = "dynamo"
    pooled: bool = False
    """Whether a text model returns only its pooled output."""

    @property
    def takes_text(self) -> bool:
        return self.name in ("minilm", "bert")

    @property
    def features(self) -> tuple[int, int] | None:
        """The shape of a row, if the model takes a sequence of vectors."""
        if self.name in RECURRENT_TITLES:
            return STEPS, int(self.name.lstrip(string.ascii_letters))
        return (80, 3000) if self.name == "whisper" else None

    @property
    def rows(self) -> int:
        """Its large batch, which is smaller if its inputs are long."""
        return ROWS // 4 if self.name in ("whisper", "gpt2") else ROWS

    @property
    def input_names(self) -> tuple[str, ...]:
        if self.takes_text:
            return "input_ids", "attention_mask", "token_type_ids"
        return ("input_ids" if self.name == "gpt2" else "input_features" if self.features else "pixel_values",)

    @property
    def output_names(self) -> tuple[str, ...]:
        if self.takes_text:
            return ("last_hidden_state", "pooler_output")[self.pooled :]
        return ("logits" if self.input_names == ("pixel_values",) else "last_hidden_state",)

    @property
    def path(self) -> Path:
        """Where the ONNX file is, once exported. The folder's name changes with the networks' source."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fuseline-bench"
        files = ["networks.py"] if self.name in TITLES else ["networks.py", "other_networks.py"]
        recipe = hashlib.sha256(b"".join(Path(__file__).with_name(file).read_bytes() for file in files)).hexdigest()[:8]
        return cache / f"{self.name}{'-pooled' * self.pooled}-{self.exporter}-{recipe}" / "model.onnx"

    def dims(self, batch: int) -> dict[str, int]:
        return {BATCH: batch, LENGTH: TOKENS} if self.takes_text else {BATCH: batch}

    def export(self) -> Path:
        """Export in a child process, unless the cache has the model."""
        if not self.path.exists():
            command = [sys.executable, "-m", "bench.models", self.name, "--exporter", self.exporter]
            command += ["--pooled"] * self.pooled
            # Processors answer the few samples sooner than PyTorch loads its GPU libraries.
            env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
            child = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
            if child.returncode:
                raise RuntimeError(f"the {self.exporter} exporter failed on {self.name}: {child.stderr[-1000:]}")
        return self.path

    def inputs(self, batch: int) -> Tensors:
        return self._samples(self.input_names, batch)

    def error(self, outputs: Mapping[str, NDArray[Any]], batch: int) -> float:
        """The largest ‖output - reference‖ / ‖reference‖ among the answers to `inputs(batch)`. NaN if any is."""
        errors = []
        for name, reference in self._samples(self.output_names, batch).items():
            if outputs[name].shape != reference.shape:
                raise ValueError(f"{name} has shape {outputs[name].shape}, and should have {reference.shape}")
            exact = reference.astype(np.float64)
            errors.append(np.sqrt(np.square(outputs[name] - exact).sum() / np.square(exact).sum()))
        return float(np.max(errors))

    def _samples(self, names: tuple[str, ...], batch: int) -> Tensors:
        with np.load(self.path.with_name("samples.npz")) as samples:
            return {name: samples[name][np.arange(batch) % self.rows] for name in names}


def _export_here(model: Model) -> None:
    from bench import networks

    folder = model.path.parent
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        networks.export(model, draft / model.path.name, draft / "samples.npz")
        if not folder.exists():
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(ALL_TITLES)} (default: the first five)")
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--pooled", action="store_true", help="text models return only their pooled output")
    arguments = parser.parse_args()
    for name in arguments.names or TITLES:
        if name not in ALL_TITLES:
            parser.error(f"there is no model called {name!r}")
        model = Model(name, arguments.exporter, arguments.pooled)
        if not model.path.exists():
            _export_here(model)
        print(model.path)


if __name__ == "__main__":
    main()
