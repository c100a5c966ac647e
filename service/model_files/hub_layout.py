"""Models as Hugging Face's hub lays them out: ONNX files at the top or in `onnx/`, beside a tokenizer and settings."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from service.errors import BadRequest, quote
from service.model_files.files import Files, companion_key

_SETTINGS = (
    "config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "preprocessor_config.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
)
_FOR_GENERATION = ("chat_template.jinja", "genai_config.json", "generation_config.json", "special_tokens_map.json")
"""These give no task without the others."""
COMPANION = re.compile(
    rf"(onnx/|0_[^/]+/)?({'|'.join(map(re.escape, _SETTINGS + _FOR_GENERATION))})"
    r"|[1-9][0-9]*_[^/]+/(config\.json|model\.safetensors)"
)
"""The last are the stages of sentence-transformers, such as `2_Dense/`."""
USUAL = ("onnx/model.onnx", "model.onnx")
MERGED_DECODER = ("onnx/decoder_model_merged.onnx", "decoder_model_merged.onnx")
"""What older exports of a decoder have in their place. Beside an encoder, it is only half of a model."""


@dataclass(frozen=True)
class LocalModel:
    """A model on this machine. Its external data lies beside `path`."""

    name: str
    path: Path
    companions: Files = field(default_factory=dict)


def is_hub_folder(folder: Path) -> bool:
    """As opposed to one in Triton's layout, which has a configuration, or a folder for each model or version."""
    names = list_files(folder)
    nested = [name for name in names if name.endswith(".onnx") and "/" in name and not name.startswith("onnx/")]
    triton = nested or any(folder.glob("*/*/*.onnx")) or "config.pbtxt" in names
    settings = {name for name in names if name in _SETTINGS}
    if any(folder.glob("*.onnx")):
        settings.discard("config.json")  # Any program's settings can have this name, and it gives no task alone.
    return not triton and bool(settings)


def list_files(folder: Path) -> list[str]:
    """The files in a folder and its subfolders. Hidden ones, such as macOS's `._model.onnx`, are left out."""
    paths = (path.relative_to(folder) for depth in ("*", "*/*") for path in folder.glob(depth) if path.is_file())
    return sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))


def choose_model(names: Collection[str], wanted: str | None) -> str | None:
    """The ONNX file among a folder's files. None if it has none."""
    models = [name for name in names if name.lower().endswith(".onnx")]
    if wanted and models:
        path = Path(wanted.replace("\\", "/")).as_posix()
        found = [name for name in models if name == path] or [name for name in models if Path(name).name == path]
        if len(found) != 1:
            raise BadRequest(f"--file is {quote(wanted)}; use one of {', '.join(models)}")
        return found[0]
    merged = () if any("encoder" in name for name in models) else MERGED_DECODER
    if usual := [name for name in (*USUAL, *merged) if name in models]:
        return usual[0]
    if len(models) > 1:
        raise BadRequest(f"there are several ONNX files; choose one with --file: {', '.join(models)}")
    return models[0] if models else None


def choose_companions(names: Iterable[str]) -> list[str]:
    """The files that say how the model takes text or pictures."""
    return [name for name in names if COMPANION.fullmatch(name)]


def read_companions(folder: Path) -> Files:
    return {companion_key(name): folder / name for name in choose_companions(list_files(folder))}
