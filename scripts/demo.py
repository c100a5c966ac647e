"""Run `fuseline serve` with a sentence encoder, and print a call to try once it is ready. Flags are passed on."""

import os
import re
import signal
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, normalizers

from service.cli import sources
from service.cli.shared import CommandError

MINILM = "hf:Xenova/all-MiniLM-L6-v2"
LETTERS = "?" + string.ascii_lowercase
_LETTER_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
letters (int64[batch, length] input_ids) => (float[batch, length, 8] last_hidden_state) {
    embedded = Gather (table, input_ids)
    last_hidden_state = MatMul (embedded, weights)
}"""


def generate_encoder(folder: Path) -> NDArray[np.float32]:
    """Write a model that gives each of `LETTERS` a random vector, with its tokenizer, and return those vectors."""
    folder.mkdir(parents=True, exist_ok=True)
    table, weights = np.split(np.random.default_rng(0).standard_normal((len(LETTERS) + 8, 8), np.float32), [-8])
    model = onnx.parser.parse_model(_LETTER_MODEL)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (table, weights), ("table", "weights")))
    onnx.save(model, folder / "model.onnx")
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(LETTERS)}, [], unk_token="?"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))
    return table @ weights


def choose_model() -> tuple[str, str]:
    """What to serve, and its name."""
    print(f"==> Fetching {MINILM} (90 MB)", flush=True)
    try:
        model = sources.find(MINILM, None, None)
    except CommandError as error:
        print(f"==> {error}\n==> Using a small generated model instead. Its vectors only count letters.", flush=True)
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fuseline-demo" / "letters"
        generate_encoder(folder)
        return str(folder), "demo"
    return str(model.path.parents[1]), "minilm"


def invitation(url: str, name: str) -> str:
    key = next((variable for variable in ("FUSELINE_API_KEY", "FUSELINE_ADMIN_KEY") if os.environ.get(variable)), None)
    header = f' -H "Authorization: Bearer ${key}"' if key else ""
    return (
        f"\nFrom another terminal, try:\n\n"
        f"""  curl {url}/v1/embeddings{header} -d '{{"model": "{name}", "input": "A sentence."}}'\n\n"""
        f"The dashboard is at {url}/ and Ctrl-C stops the service."
    )


def main() -> int:
    model, name = choose_model()
    print("==> Starting the service. The first start compiles the model's kernels.", flush=True)
    command = [sys.executable, "-m", "service", "serve", model, "--name", name, *sys.argv[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: server.send_signal(number))
        for line in server.stdout or ():
            print(line, end="", flush=True)
            if ready := re.search(r"ready at ([^\s,]+)", line):
                print(invitation(ready[1], name), flush=True)
    return server.returncode


if __name__ == "__main__":
    sys.exit(main())
