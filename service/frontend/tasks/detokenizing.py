"""Turns generated tokens into text as they arrive, in whole characters, and ends it at a stop string.

This runs in the frontend, since a trip to a helper would cost far more than a token's decoding. Loading a whole
tokenizer would hold the interpreter's lock for up to a second, so the library is only shown the last few tokens.
"""

from collections.abc import Sequence
from functools import lru_cache

import orjson
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from tokenizers.models import WordLevel

from service.frontend.tasks.tokenizing import KEPT_TOKENIZERS, TokenizerFile

_LONGEST_LEAD_IN = 8
_MOST_WAITING = 16
_KEPT = range(4, 8)
"""How many of those may go on waiting. A character takes at most four tokens, so one of these cuts spares all."""
_BROKEN = "\ufffd"


class Spelling:
    """How a tokenizer writes each token, and how it joins them."""

    def __init__(self, content: bytes) -> None:
        file = orjson.loads(content)
        self._tokens: tuple[str | None, ...] = tuple(file["tokens"])
        self.special: dict[str, int] = file["special"]
        self._joiner = Tokenizer.from_str(file["joiner"])

    def has_text(self, token: int) -> bool:
        """Special tokens have none, nor do the spare rows at the end of many models' tables."""
        return token < len(self._tokens) and self._tokens[token] is not None

    def tokenizer_for(self, tokens: Sequence[int]) -> Tokenizer:
        """It decodes only these tokens, and only until the next call."""
        self._joiner.model = WordLevel({self._tokens[token] or "": token for token in tokens}, "")
        return self._joiner

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self.tokenizer_for(tokens).decode(list(tokens))
        return text


@lru_cache(KEPT_TOKENIZERS)
def load(file: TokenizerFile) -> Spelling:
    return Spelling(file.read())


class TextStream:
    """One answer's text. What may be the start of a stop string is held back until that is settled."""

    def __init__(self, spelling: Spelling, stops: Sequence[str], continued: Sequence[int] = ()) -> None:
        """`continued` has the tokens that the text goes on from. They decide whether it starts with a space."""
        self.stopped = False
        self._spelling, self._stops = spelling, stops
        self._special_stops = {spelling.special[stop] for stop in stops if stop in spelling.special}
        self._shown = self._lead_in(continued)
        """The tokens of the last text that was decoded, which the library still reads."""
        self._waiting: list[int] = []
        """The tokens since then."""
        self._stream = DecodeStream(self._shown)
        self._held = ""

    def add(self, token: int) -> str:
        """The text that this token settles."""
        if token in self._special_stops:
            rest, self.stopped = self.finish(), True
            return rest
        if not self._spelling.has_text(token):
            return ""
        self._waiting.append(token)
        tokenizer = self._spelling.tokenizer_for(self._shown + self._waiting)
        try:
            text = self._stream.step(tokenizer, token)
        except Exception:  # Stray bytes can change the text before them, and the library raises nothing more specific.
            text, self._stream = self._spelling.decode(self._waiting), DecodeStream(self._waiting)
        if text is None:
            return self._skip_ahead() if len(self._waiting) > _MOST_WAITING else ""
        self._shown, self._waiting = self._waiting, []
        return self._release(text)

    def finish(self) -> str:
        """All that is left. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._release(self._text_of(self._waiting)) + self._held

    def _text_of(self, tokens: list[int]) -> str:
        """As they read after the text so far."""
        before, whole = self._spelling.decode(self._shown), self._spelling.decode(self._shown + tokens)
        return whole.removeprefix(before) if whole.startswith(before) else self._spelling.decode(tokens)

    def _skip_ahead(self) -> str:
        """The library waits for as long as the text ends in U+FFFD, and reads all of it again for each token."""
        waiting = self._waiting
        # A cut inside a character would turn it into several.
        kept = min(_KEPT, key=lambda n: len(self._text_of(waiting[:-n]) + self._spelling.decode(waiting[-n:])))
        text = self._text_of(waiting[:-kept])
        self._shown, self._waiting, self._stream = [], waiting[-kept:], DecodeStream(waiting[-kept:])
        return self._release(text)

    def _lead_in(self, tokens: Sequence[int]) -> list[int]:
        """The fewest of the last tokens that are whole characters."""
        last = [token for token in tokens[-_LONGEST_LEAD_IN:] if self._spelling.has_text(token)]
        for start in reversed(range(len(last))):
            if (text := self._spelling.decode(last[start:])) and _BROKEN not in text:
                return last[start:]
        return []

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        end = min(_where_it_may_begin(stop, text) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _where_it_may_begin(stop: str, text: str) -> int:
    """The first place from which the rest of the text is the stop string's start, or else the text's end."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
