"""What a model does with text or pictures, as plain data. Planning writes it, and frontends follow it.

A version with a task has two plans over one copy of its weights: the file's own, for `/v2`, and the task's, which has
the same graph with scaling in front of it, or pooling, normalising or the choice of a token behind it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

Kind = Literal["embed", "rerank", "classify", "generate"]
Feed = Literal["ids", "mask", "types", "positions", "pooled"]
"""What an input gets for each token. `pooled` is the mask without the prompt's tokens."""

TASK_FOLDER = "task"
"""Within a plan's folder. It holds the task's plan, its record and its tokenizer."""
TOKENIZER_FILE = "tokenizer.json"
SPELLING_FILE = "spelling.json"
"""What decoding needs: `tokens`, with null for the `special` ones, and `joiner`, a tokenizer that has no tokens."""
_RECORD_FILE = "task.json"

PICTURE = "picture"
"""The one input of a picture's plan: bytes, as `[batch, height, width, channels]`."""
RAW = "task.raw"
"""An output of every task's plan but generate's: the pooled vector, or the logits."""
SCALED = "task.scaled"
"""The other output: the vector at length 1, or the scores from 0 to 1."""
TEMPERATURE, TOP_K, TOP_P = "task.temperature", "task.top_k", "task.top_p"
"""The inputs of generate's plan that take each row's `Sampling`."""


@dataclass(frozen=True)
class Template:
    """The special tokens around one text or a pair, such as `[CLS] a [SEP] b [SEP]`."""

    special_ids: tuple[tuple[int, ...], ...]
    """Those before each text, and then those after the last."""
    special_types: tuple[tuple[int, ...], ...]
    text_types: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.special_ids))


@dataclass(frozen=True)
class TextFormat:
    """How texts become the plan's inputs."""

    tokenizer_digest: str
    vocabulary: int
    single: Template
    pair: Template
    pad_id: int
    longest: int
    """In tokens, with the special ones. For generate it is the context, which holds the answer too."""
    truncation_side: Literal["left", "right"]
    feeds: dict[str, Feed]
    """By input."""
    prompts: dict[str, str]
    default_prompt: str
    first_position: int
    """What an input of positions counts from."""


@dataclass(frozen=True)
class PictureFormat:
    """How a picture becomes the plan's input: it is resized, and its middle is cut out."""

    resize: int | tuple[int, int]
    """The length of its shorter side, or its height and width."""
    crop: tuple[int, int]
    resample: int
    """Pillow's number for the filter."""
    channels: Literal["RGB", "BGR", "L"]
    """`L` is grey."""


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen."""

    temperature: float = 1.0
    """At 0, the likeliest."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0

    def inputs(self) -> dict[str, NDArray[Any]]:
        """For one row. A greedy choice is spared the searches for top-k and top-p."""
        top_k, top_p = (max(self.top_k, 0), self.top_p) if self.temperature else (0, 1.0)
        return {
            TEMPERATURE: np.array([self.temperature], np.float32),
            TOP_K: np.array([top_k], np.int32),
            TOP_P: np.array([top_p], np.float32),
        }


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    """In Jinja. It is the uploader's, and is only ever run in a sandbox."""
    special_tokens: dict[str, str]
    """Its variables, such as `bos_token`."""
    reserved: tuple[str, ...]
    """All of the tokenizer's special tokens. The template may write them, but in a message they are plain text."""


@dataclass(frozen=True)
class Generation:
    stop_tokens: tuple[int, ...]
    sampling: Sampling
    """For what a request leaves out."""
    chat: ChatTemplate | None
    spelling_digest: str


@dataclass(frozen=True)
class Task:
    kind: Kind
    width: int
    """The size of a vector, or the number of scores or of tokens to choose from."""
    text: TextFormat | None
    picture: PictureFormat | None
    pooling: str | None
    labels: tuple[str, ...]
    notes: tuple[str, ...]
    """What was assumed, where the files did not say."""
    generation: Generation | None = None

    def save(self, folder: Path) -> None:
        (folder / _RECORD_FILE).write_bytes(_ADAPTER.dump_json(self))

    @staticmethod
    def read(folder: Path) -> "Task":
        return _ADAPTER.validate_json((folder / _RECORD_FILE).read_bytes())


_ADAPTER = TypeAdapter(Task)
