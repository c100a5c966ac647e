"""The benchmark's texts, and its models as folders in the cache, each with an ONNX file beside the hub's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tokenizers.implementations import BertWordPieceTokenizer

from bench.load.run import Run
from bench.server import Server

SEEDED = "bert"
PROSE = " ".join(" ".join(topics.values()).split())
"""Python's language reference, which comes with every Python."""


def folder_for(model: str) -> Path:
    """With all files but the ONNX one, which `export` adds."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fuseline-bench" / "text"
    folder = cache / model.rpartition("/")[2]
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        if model == SEEDED:
            _write_bert(draft)
        else:
            from huggingface_hub import snapshot_download

            wanted = ["*.json", "vocab.txt", "sentencepiece.bpe.model", "model.safetensors", "*/model.safetensors"]
            source = snapshot_download(model, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"])
            shutil.copytree(source, draft, copy_function=os.symlink, dirs_exist_ok=True)
        draft.rename(folder)
    return folder


def _write_bert(folder: Path) -> None:
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator([PROSE], show_progress=False)
    tokenizer.save_model(str(folder))
    BertWordPieceTokenizer(str(folder / "vocab.txt")).save(str(folder / "tokenizer.json"))
    config = {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 512}))


def export(run: Run, folder: Path, kind: str) -> None:
    if not (folder / "onnx/model.onnx").exists():
        peer(run, "export", folder, kind)


def peer(run: Run, job: str, *arguments: object) -> Any:
    command = [run.arguments.python, "-P", str(Path(__file__).with_name("peer.py")), job, *map(str, arguments)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def upload(server: Server, folder: Path, precision: str) -> None:
    command = [sys.executable, "-m", "service", "upload", str(folder), f"--url={server.url}"]
    subprocess.run([*command, f"--precision={precision}"], check=True)
