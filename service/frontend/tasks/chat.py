"""Renders a chat's messages with the model's template, as transformers does.

A template is a program that came with an upload. It runs in Jinja's sandbox, in helpers of its own, under caps.
"""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from service.errors import ApiError, BadRequest, TooLarge, Unsupported, quote
from service.frontend.helpers import cap_memory
from service.frontend.tasks.tokenizing import KEPT_TOKENIZERS, MAX_CHARACTERS, PromptText
from service.task import ChatTemplate

Message = dict[str, str]

MAX_CPU_SECONDS = 2
MAX_SECONDS = 20
"""Then the helper is stopped. That ends a single operation that runs on, which the cap on CPU time cannot interrupt."""
MAX_MEMORY = 256 << 20
ADVICE = "send fewer or shorter messages, or the whole prompt to /v1/completions"
_MARKS = [chr(point) for point in range(0xFDD0, 0xFDF0)]
"""Unicode keeps these characters for a program's own use."""


class _OutOfTime(BaseException):
    """No `Exception`, as Jinja swallows those while it folds constants."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: object) -> NoReturn:
    raise BadRequest(f"the model's chat template refuses these messages: {quote(str(reason))}; change them to suit it")


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **style: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    separators, sort_keys = style.get("separators"), style.get("sort_keys", False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _sandbox() -> ImmutableSandboxedEnvironment:
    extensions = [_GenerationTag, loopcontrols]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    cap_memory(MAX_MEMORY)
    return sandbox


def prepare() -> None:
    _sandbox()


@lru_cache(KEPT_TOKENIZERS)
def _compiled(source: str) -> Template:
    return _sandbox().from_string(source)


@lru_cache(KEPT_TOKENIZERS)
def _any_of(tokens: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def render(template: ChatTemplate, messages: list[Message]) -> PromptText:
    """The prompt that asks for the assistant's next message.

    A message may spell a special token, such as the one that ends a turn. That must stay text, so it is marked on its
    way through the template.
    """
    reserved, said = _any_of(template.reserved), "\n".join(text for one in messages for text in one.values())
    if not reserved.search(said):
        return PromptText(_run(template, messages))
    if not (mark := next((mark for mark in _MARKS if mark not in said), None)):
        raise BadRequest("the messages have all of the noncharacters from U+FDD0 to U+FDEF; leave those out")
    marked = [
        {key: reserved.sub(lambda found: found[0][0] + mark + found[0][1:], text) for key, text in one.items()}
        for one in messages
    ]
    parts = _run(template, marked).split(mark)
    return PromptText("".join(parts), frozenset(end - 1 for end in accumulate(map(len, parts[:-1]))))


def _run(template: ChatTemplate, messages: list[Message]) -> str:
    variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    pieces, size = [], 0
    try:
        with _cpu_time_capped():
            for piece in _compiled(template.source).generate(template.special_tokens | variables):
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_CHARACTERS:
                    raise TooLarge(f"the chat's prompt is over the limit of {MAX_CHARACTERS} characters; {ADVICE}")
    except _OutOfTime:
        raise TooLarge(f"the chat template took over the limit of {MAX_CPU_SECONDS} s; {ADVICE}") from None
    except MemoryError:
        raise TooLarge(f"the chat template took over the limit of {MAX_MEMORY} bytes; {ADVICE}") from None
    except ApiError:
        raise
    except Exception as error:
        raise Unsupported(
            f"the model's chat template failed with {type(error).__name__} ({quote(str(error))}); "
            "upload it with a corrected template, or send the whole prompt to /v1/completions"
        ) from None
    return "".join(pieces)


@contextmanager
def _cpu_time_capped() -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise _OutOfTime

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
