"""The files of one version: the model, its external data, and companions such as its tokenizer."""

import os
import re
import shutil
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from service.errors import BadRequest, quote

Files = dict[str, Path]
"""Local paths, keyed by `MODEL`, `data_key`s and `companion_key`s. The store keeps them under these keys."""

MODEL = "model.onnx"
MAX_FILES = 4096
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
NAME_ADVICE = "use up to 128 letters, digits, '.', '_' and '-', starting with a letter or digit"
_DATA = "data/"
_COMPANION = "file/"
_LONGEST_FILE_NAME = 240


def check_model_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise BadRequest(f"{quote(name)} cannot be a model's name; {NAME_ADVICE}")
    if name == "stats":
        raise BadRequest("'stats' cannot be a model's name, because /v2/models/stats is taken; choose another")


def name_for(path: Path) -> str:
    """The model name that a file or folder suggests."""
    stem = path.resolve().name if path.is_dir() else path.stem
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9._-]+", "-", plain).strip("._-")[:128] or "model"


def data_key(file_name: str) -> str:
    """One flat, harmless key for a data file, however the client's system spells its name."""
    key = "%2F".join(part.replace("%", "%25") for part in _parts(file_name))
    if not key or not key.isprintable() or len(key.encode()) > _LONGEST_FILE_NAME:
        raise BadRequest(
            f"{quote(file_name)} cannot be a data file's name; send each under the name that the model gives it, "
            f"of at most {_LONGEST_FILE_NAME} bytes"
        )
    return _DATA + key


def companion_key(path: str) -> str:
    """The key for a file that goes with the model, from its path in the model's folder."""
    return _COMPANION + data_key(path).removeprefix(_DATA)


def companions(files: Mapping[str, Path]) -> dict[str, Path]:
    """By their paths in the model's folder."""
    return {_file_name(key): path for key, path in files.items() if key.startswith(_COMPANION)}


def beside(model: Path, locations: Sequence[str]) -> Files:
    """A model on this machine, with the data files that lie beside it."""
    files = {MODEL: model}
    for location in locations:
        path = model.parent / _inside(location)
        if not path.is_file():
            raise BadRequest(f"the model needs the data file {quote(location)}, which is not beside it")
        files[data_key(location)] = path
    return files


def arrange(files: Mapping[str, Path], locations: Sequence[str], folder: Path) -> Path:
    """Lay the files out in an empty folder as the model names them, and return the model's path there."""
    sent = {_parts(_file_name(key)): path for key, path in files.items() if key != MODEL}
    needed = {_inside(location): location for location in locations}
    _link(files[MODEL], folder / MODEL)
    for relative, location in needed.items():
        source = _match(_parts(location), sent, [_parts(other) for other in needed.values()])
        if source is None:
            raise BadRequest(
                f"the model needs the data file {quote(location)}, and the upload has "
                f"{quote(['/'.join(name) for name in sent]) if sent else 'none'}; use `fuseline upload`, or "
                "send multipart: curl -X PUT -F model=@MODEL.onnx -F data=@DATA_FILE"
            )
        try:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            _link(source, folder / relative)
        except (FileExistsError, NotADirectoryError):
            raise BadRequest(f"the data file {quote(location)} collides with another of the model's files") from None
    return folder / MODEL


def _match(
    wanted: tuple[str, ...], sent: Mapping[tuple[str, ...], Path], needed: Sequence[tuple[str, ...]]
) -> Path | None:
    """By whole path, or else by the last part alone where that leaves no doubt."""
    if wanted in sent:
        return sent[wanted]
    namesakes = [path for name, path in sent.items() if name[-1] == wanted[-1]]
    rivals = {name for name in needed if name[-1] == wanted[-1]}
    return namesakes[0] if len(namesakes) == len(rivals) == 1 else None


def _file_name(key: str) -> str:
    return unquote(key.partition("/")[2])


def _parts(file_name: str) -> tuple[str, ...]:
    parts = re.split(r"[\\/]", unicodedata.normalize("NFC", file_name))
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _inside(location: str) -> Path:
    path = PureWindowsPath(location)
    if path.anchor or ".." in path.parts:
        raise BadRequest(
            f"the model's external data location {quote(location)} leaves its folder; save the data beside the model"
        )
    data_key(location)
    return Path(*path.parts)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except FileExistsError:
        raise
    except OSError:
        shutil.copyfile(source, target)
