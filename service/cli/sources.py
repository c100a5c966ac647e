"""Finds the model that a command names: a file, a folder as the hub lays it out, or `hf:ORG/NAME`."""

import argparse
import glob
import shlex
from pathlib import Path

import planner
from service.cli.shared import CommandError
from service.model_files import hub_layout
from service.model_files.files import name_for
from service.model_files.hub_layout import LocalModel

HELP = "an ONNX file, a model's folder with its tokenizer, or hf:ORG/NAME to download one"
_HUB = "hf:"
_CONFIG = "config.json"
_INSTALL_EXPORTER = "python3 -m venv .optimum && .optimum/bin/pip install 'optimum-onnx[onnxruntime]'"
"""It has an environment of its own, because it needs an older huggingface_hub."""
_WITH_CACHE = "text-generation-with-past"
_EXPORT_TASKS = {
    b"SequenceClassification": "text-classification",
    b"ImageClassification": "image-classification",
    b"ForCausalLM": _WITH_CACHE,
    b"LMHeadModel": _WITH_CACHE,
}


def add_file_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--file", help="which of a folder's ONNX files, as in onnx/model_quantized.onnx")


def find(source: str, file: str | None, name: str | None) -> LocalModel:
    path = Path(source)
    if source.startswith(_HUB) and not path.exists():
        return _download(source, file, name)
    if path.is_dir():
        if not (chosen := hub_layout.choose_model(hub_layout.list_files(path), file)):
            raise _no_model(source, path / _CONFIG, source)
        return LocalModel(name or name_for(path), path / chosen, hub_layout.read_companions(path))
    if not path.is_file():
        raise CommandError(f"{source} does not exist; name {HELP}")
    if file:
        raise CommandError(f"--file chooses among a folder's files, but {source} is a file; leave it out")
    return LocalModel(name or name_for(path), path)


def _download(source: str, file: str | None, name: str | None) -> LocalModel:
    """`hf:ORG/NAME[@REVISION]`. Only what will be served is fetched, into huggingface_hub's cache."""
    from huggingface_hub import snapshot_download

    repository, _, revision = source.removeprefix(_HUB).strip("/ ").partition("@")
    short = repository.rpartition("/")[2]

    def fetch(*names: str) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))

    try:
        names = _list_remote(repository, revision or None) or hub_layout.list_files(fetch(_CONFIG))
        if not (chosen := hub_layout.choose_model(names, file)):
            download = [".optimum/bin/hf", "download", repository, "--local-dir", short]
            download += ["--revision", revision] if revision else []
            raise _no_model(source, fetch(_CONFIG) / _CONFIG, short, shlex.join(download))
        folder = fetch(chosen, *hub_layout.choose_companions(names))
        if locations := planner.external_files(folder / chosen):
            fetch(*((Path(chosen).parent / location).as_posix() for location in locations))
    except (OSError, ValueError) as error:
        raise CommandError(
            f"{source} could not be downloaded; check its name, and set HF_TOKEN if it is private. "
            f"The hub's client says: {' '.join(str(error).split())}"
        ) from None
    return LocalModel(name or name_for(Path(f"{short}.onnx")), folder / chosen, hub_layout.read_companions(folder))


def _list_remote(repository: str, revision: str | None) -> list[str]:
    """Empty if the hub does not answer. A download then uses the cache, or else says what is wrong."""
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository, revision=revision)
    except Exception:  # Which errors the network causes depends on the library's version.
        return []


def _no_model(source: str, config: Path, folder: str, *first: str) -> CommandError:
    """`first` is a command that fills `folder`."""
    if not config.is_file():
        return CommandError(f"{source} has no ONNX file, at its top or one folder down; name the folder that has one")
    task = next((task for head, task in _EXPORT_TASKS.items() if head in config.read_bytes()), "feature-extraction")
    flags = ["--library-name", "transformers", "--task", task, "--model", folder, str(Path(folder, "onnx"))]
    commands = " && ".join([_INSTALL_EXPORTER, *first, f".optimum/bin/optimum-cli export onnx {shlex.join(flags)}"])
    return CommandError(f"{source} has no ONNX file. Export one, then name the folder {folder}: {commands}")
