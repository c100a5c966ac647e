"""Turns texts into token ids. This runs in helpers, as loading a tokenizer holds the interpreter's lock.

The library only splits texts. Truncation and special tokens are applied here, because each request chooses its own
truncation, and because the library would tokenize all of a long text before it cut it.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from service.errors import BadRequest, TooLarge, Unavailable
from service.task import Template, TextFormat

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_CHARACTERS = 1 << 20
"""How far into a text tokens are looked for."""
_SPARE_TOKENS = 128
"""Cutting a text changes the tokens of the word that is cut, so this many more than are needed must be found."""
_CHARACTERS_PER_TOKEN = 8
"""Generous for prose. Where it is too few, the text is read again with a wider cut."""
KEPT_TOKENIZERS = 16

Item = tuple[str, ...] | list[int]
"""One text, a pair of texts, or token ids."""


class TokenizerLost(Unavailable):
    """Its file has left the cache, so the version must be planned again."""


@dataclass(frozen=True)
class TokenizerFile:
    """Models with equal tokenizers share one in memory."""

    digest: str
    path: Path = field(compare=False)
    threads: int = field(default=1, compare=False)

    def read(self) -> bytes:
        try:
            content = self.path.read_bytes()
        except OSError:
            content = b""
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise TokenizerLost("the model's tokenizer has vanished from the server's cache; try again")
        return content


class PromptText(NamedTuple):
    text: str
    plain: frozenset[int] = frozenset()
    """The places at which what looks like a special token is only text."""


class Truncation(NamedTuple):
    allowed: bool = True
    side: Literal["left", "right"] | None = None
    """The side that is cut off. None is the model's own choice."""
    second_text: int | None = None
    """The most tokens that are kept of a pair's second text."""


class Rows(NamedTuple):
    """The tokens of several items, end to end."""

    ids: NDArray[np.int32]
    types: NDArray[np.int8]
    lengths: NDArray[np.int32]


@lru_cache(KEPT_TOKENIZERS)
def _load(file: TokenizerFile) -> "Tokenizer":
    os.environ.setdefault("RAYON_NUM_THREADS", str(file.threads))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true" if file.threads > 1 else "false")
    from tokenizers import Tokenizer

    return Tokenizer.from_buffer(file.read())


def prepare(file: TokenizerFile) -> None:
    _load(file).encode_batch_fast(["one", "two"])


def encode(file: TokenizerFile, form: TextFormat, items: Sequence[Item], cut: Truncation, first: int) -> Rows:
    """`first` is the position of `items[0]` in its request."""
    _check_unicode(items, first)
    left = (cut.side or form.truncation_side) == "left"
    texts = {text for item in items if isinstance(item, tuple) for text in item}
    tokens = _split(_load(file), texts, form.longest, left)
    ids: list[int] = []
    types: list[int] = []
    lengths = []
    for position, item in enumerate(items, first):
        parts = [tokens[text] for text in item] if isinstance(item, tuple) else [_unwrap(item, form, position)]
        template = form.single if len(parts) == 1 else form.pair
        if cut.second_text and len(parts) == 2:
            parts[1] = _keep(parts[1], cut.second_text, left)
        room = form.longest - template.size
        unread = isinstance(item, tuple) and max(map(len, item)) > MAX_CHARACTERS
        if sum(map(len, parts)) > room or unread:
            if not cut.allowed:
                raise TooLarge(
                    f"input {position} is longer than the model's {form.longest} tokens; shorten it, or allow truncate"
                )
            kept = _shares([len(part) for part in parts], room)
            parts = [_keep(part, count, left) for part, count in zip(parts, kept, strict=True)]
        start = len(ids)
        _wrap(parts, template, ids, types)
        if len(ids) == start:  # An empty text, and a tokenizer with no special tokens.
            ids.append(form.pad_id)
            types.append(0)
        lengths.append(len(ids) - start)
    return Rows(np.array(ids, np.int32), np.frombuffer(bytes(types), np.int8), np.array(lengths, np.int32))


def _keep(tokens: list[int], count: int, left: bool) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :] if left else tokens[:count]


def _check_unicode(items: Sequence[Item], first: int) -> None:
    """JSON can spell half of a character, which is what cutting an emoji in two leaves in JavaScript."""
    checked: set[str] = set()
    for position, item in enumerate(items, first):
        try:
            for text in item if isinstance(item, tuple) else ():
                if text not in checked:
                    text.encode()
                    checked.add(text)
        except UnicodeEncodeError as error:
            raise BadRequest(
                f"input {position} has half a surrogate pair at {error.start}; cut texts between characters"
            ) from None


def _split(tokenizer: "Tokenizer", texts: Iterable[str], longest: int, left: bool) -> dict[str, list[int]]:
    """Each text's tokens, or of a long text at least the `longest` at the end that is kept."""
    tokens: dict[str, list[int]] = {}
    enough, pending = longest + _SPARE_TOKENS, list(texts)
    width = min(_CHARACTERS_PER_TOKEN * enough, MAX_CHARACTERS)
    while pending:
        pieces = [text[-width:] if left else text[:width] for text in pending]
        encodings = tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
        tokens.update(zip(pending, (encoding.ids for encoding in encodings), strict=True))
        pending = [text for text in pending if min(len(text), MAX_CHARACTERS) > width and len(tokens[text]) < enough]
        width = min(8 * width, MAX_CHARACTERS)
    return tokens


def _shares(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps. As in transformers, a pair's longer text is cut first, and keeps an odd one."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    shares = [shorter, min(max(lengths), room - shorter)]
    return shares if lengths[0] <= lengths[1] else shares[::-1]


def _wrap(parts: list[list[int]], template: Template, ids: list[int], types: list[int]) -> None:
    for number, part in enumerate(parts):
        ids += template.special_ids[number]
        ids += part
        types += template.special_types[number]
        types += [template.text_types[number]] * len(part)
    ids += template.special_ids[-1]
    types += template.special_types[-1]


def _unwrap(ids: list[int], form: TextFormat, position: int) -> list[int]:
    """Ids without their special tokens, which are the only sign that they come from this model's tokenizer."""
    before, after = map(list, form.single.special_ids)
    end = len(ids) - len(after)
    wrapped = form.single.size and end >= len(before) and ids[: len(before)] == before and ids[end:] == after
    if not wrapped or min(ids) < 0 or max(ids) >= form.vocabulary:
        own = f"; this model's ids, as /tokenize gives them, are below {form.vocabulary}, between {before} and {after}"
        raise BadRequest(
            f"input {position} holds token ids that may be another tokenizer's; send text, for which LangChain's "
            f"OpenAIEmbeddings needs check_embedding_ctx_length=False{own if form.single.size else ''}"
        )
    return ids[len(before) : end]


def encode_prompt(file: TokenizerFile, prompt: PromptText, longest: int) -> list[int]:
    """With no special tokens around it. Of a prompt that has over `longest` tokens, only some more than that."""
    _check_unicode([(prompt.text,)], 0)
    tokenizer = _load(file)
    ids = _split(tokenizer, [prompt.text], longest, left=False)[prompt.text]
    if not prompt.plain or len(ids) > longest:
        return ids
    encoding, added = tokenizer.encode(prompt.text, add_special_tokens=False), tokenizer.get_added_tokens_decoder()
    ids = []
    tokenizer.encode_special_tokens = True
    try:
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            spelled = token in added and added[token].special and not prompt.plain.isdisjoint(range(start, stop))
            ids += tokenizer.encode(prompt.text[start:stop], add_special_tokens=False).ids if spelled else [token]
    finally:
        tokenizer.encode_special_tokens = False
    return ids


def prompt_length(file: TokenizerFile, form: TextFormat, prompt: str) -> int:
    """The tokens in front of a text that has this prompt."""
    return len(form.single.special_ids[0]) + len(_load(file).encode(prompt, add_special_tokens=False))


def describe(file: TokenizerFile, texts: list[str], special: bool) -> bytes:
    """Each text's tokens as `/tokenize` lists them, with offsets in bytes of UTF-8."""
    _check_unicode([(text,) for text in texts], 0)
    described = []
    for text, encoding in zip(texts, _load(file).encode_batch(texts, add_special_tokens=special), strict=True):
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, side="right")
        at = [0, *np.cumsum(widths).tolist()]
        tokens = zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets, strict=True)
        described.append(
            [
                {"id": number, "text": token, "special": True, "start": None, "stop": None}
                if added
                else {"id": number, "text": text[start:stop], "special": False, "start": at[start], "stop": at[stop]}
                for number, token, added, (start, stop) in tokens
            ]
        )
    return orjson.dumps(described)
