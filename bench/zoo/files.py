"""Where the zoo's files are kept, and how a missing one is made."""

from pathlib import Path

from bench.zoo.models import MODELS
from bench.zoo.sources import Exported

FOLDER = Path.home() / ".cache" / "fuseline-zoo"


def obtain(name: str, folder: Path, python: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path, source = folder / f"{name}.onnx", MODELS[name].source
    if not path.exists():
        if isinstance(source, Exported) and source.needs:
            obtain(source.needs, folder, python)
        source.fetch(path, python)
    return path
