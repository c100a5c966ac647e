"""Runs a version's task: helpers tokenize or decode, and the pool does the rest."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_runtime import Answer, Client
from gpu_runtime.client.concurrency import a_few_at_a_time
from gpu_runtime.host import cores
from service.catalog import ServedTask
from service.errors import ApiError, BadRequest, TooLarge, quote
from service.frontend.helpers import HelperPool
from service.frontend.tasks import chat, detokenizing, generating, pictures, submission, tokenizing
from service.frontend.tasks.generating import Controls, Pieces
from service.frontend.tasks.tokenizing import MAX_CHARACTERS, Item, PromptText, TokenizerFile, Truncation
from service.frontend.telemetry.record import RequestRecord
from service.task import PICTURE, RAW, SCALED, SPELLING_FILE, TOKENIZER_FILE, TextFormat

log = logging.getLogger(__name__)

Matrix = NDArray[np.float32]
Prompt = str | list[int] | tuple[chat.Message, ...]
"""A text, token ids, or a chat."""

MAX_LISTED_CHARACTERS = 1 << 18
"""For `/tokenize`, whose answer is up to 70 times as large."""
_PART_ITEMS = 256
_PART_CHARACTERS = 1 << 17
"""A large request is tokenized in parts of a few tens of milliseconds, and other requests take turns with those."""
_PARTS_IN_FLIGHT = 2
"""One is tokenized while another runs."""
TOKENIZING_HELPERS = 2
_MOST_THREADS = 4
_MOST_DECODERS = 8
_RENDERERS = 2


class Results(NamedTuple):
    rows: Matrix
    """A vector or the scores, for each input."""
    tokens: int


class TaskRunner:
    def __init__(self, client: Client, frontends: int) -> None:
        self._client = client
        self._threads = min(max(cores() // TOKENIZING_HELPERS, 1), _MOST_THREADS)
        self._tokenizers = HelperPool(TOKENIZING_HELPERS, advice="send shorter texts")
        decoders = min(max(cores() // frontends, 2), _MOST_DECODERS)
        self._decoders = HelperPool(decoders, pictures.MAX_SECONDS, "shrink the picture")
        self._renderers = HelperPool(_RENDERERS, chat.MAX_SECONDS, chat.ADVICE)
        self._preparing: set[asyncio.Task[None]] = set()

    def prepare(self, served: ServedTask) -> None:
        """Start helpers in the background, so that a new version's first request does not wait for them."""
        job = asyncio.create_task(self._prepare(served))
        self._preparing.add(job)
        job.add_done_callback(self._preparing.discard)

    async def _prepare(self, served: ServedTask) -> None:
        try:
            if served.task.text:
                await self._tokenizers.prepare(tokenizing.prepare, self._tokenizer(served))
            else:
                await self._decoders.run(pictures.prepare)
            if served.task.generation and served.task.generation.chat:
                await self._renderers.run(chat.prepare)
        except ApiError as error:
            log.warning("the helpers of %s could not be prepared: %s", served.key, error.message)

    async def embed(
        self,
        record: RequestRecord,
        served: ServedTask,
        inputs: Sequence[str | list[int]],
        cut: Truncation,
        prompt_name: str | None,
        dimensions: int | None,
        normalize: bool,
    ) -> Results:
        form, width = _text_format(served), served.task.width
        if dimensions and dimensions > width:
            raise BadRequest(f"dimensions is {dimensions}, but the model's vectors have {width}; ask for at most that")
        prompt, skipped = _prompt(form, prompt_name), 0
        has_ids = not all(isinstance(one, str) for one in inputs)
        if prompt and prompt_name and has_ids:
            raise BadRequest("prompt_name applies to texts, and not to token ids; send text, or give it to /tokenize")
        if prompt and "pooled" in form.feeds.values():
            if has_ids:
                raise BadRequest("the model leaves its prompt out of pooling, which token ids do not show; send text")
            skipped = await self._tokenizers.run(tokenizing.prompt_length, self._tokenizer(served), form, prompt)
        items = [(prompt + one,) if isinstance(one, str) else one for one in inputs]
        vectors, tokens = await self._run_texts(record, served, items, cut, SCALED if normalize else RAW, skipped)
        if dimensions and dimensions < width:
            vectors = vectors[:, :dimensions].copy()
            if normalize:
                vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return Results(vectors, tokens)

    async def score(
        self, record: RequestRecord, served: ServedTask, items: Sequence[tuple[str, ...]], cut: Truncation, raw: bool
    ) -> Results:
        """Each item is a text or a pair."""
        if prompt := _text_format(served).default_prompt:
            prompted = {first: prompt + first for first in {item[0] for item in items}}  # A query is copied once.
            items = [(prompted[first], *rest) for first, *rest in items]
        return await self._run_texts(record, served, items, cut, RAW if raw else SCALED)

    async def score_picture(self, record: RequestRecord, served: ServedTask, content: bytes | str, raw: bool) -> Matrix:
        pixels = await self._decoders.run(pictures.decode, content, served.task.picture)
        output = RAW if raw else SCALED
        record.submitted_ns = time.perf_counter_ns()
        record.answer = await self._client.infer(served.key, served.plan, {PICTURE: pixels}, outputs=[output])
        record.answered_ns = time.perf_counter_ns()
        return np.asarray(record.answer.outputs[output], np.float32)

    async def generate(self, record: RequestRecord, served: ServedTask, prompt: Prompt, controls: Controls) -> Pieces:
        """Nothing runs on the device until the first piece is asked for."""
        form, generation = _text_format(served), served.task.generation
        assert generation
        ids = await self._prompt_ids(served, prompt)
        if not ids:
            raise BadRequest("the prompt has no tokens, and the model has none to begin with; send some text")
        if len(ids) >= form.longest:
            raise _too_long(form)
        spelling = detokenizing.load(TokenizerFile(generation.spelling_digest, served.folder / SPELLING_FILE))
        text = detokenizing.TextStream(spelling, controls.stops, () if isinstance(prompt, tuple) else ids)
        return generating.generate(self._client, record, served, ids, controls, text)

    async def _prompt_ids(self, served: ServedTask, prompt: Prompt) -> list[int]:
        form, generation, file = _text_format(served), served.task.generation, self._tokenizer(served)
        if isinstance(prompt, list):
            if len(prompt) < form.longest and not 0 <= min(prompt) <= max(prompt) < form.vocabulary:
                raise BadRequest(
                    f"prompt has a token id outside 0 to {form.vocabulary - 1}; send text, or ids of /tokenize"
                )
            return prompt
        size = len(prompt) if isinstance(prompt, str) else sum(len(text) for one in prompt for text in one.values())
        if size > MAX_CHARACTERS:
            raise TooLarge(f"the prompt has {size} characters, over the limit of {MAX_CHARACTERS}; shorten it")
        if isinstance(prompt, str):
            before, after = form.single.special_ids
            ids = await self._tokenizers.run(tokenizing.encode_prompt, file, PromptText(prompt), form.longest)
            return [*before, *ids, *after]
        if not (generation and generation.chat):
            raise BadRequest(
                "the model has no chat template; send a prompt to /v1/completions, "
                "or upload the model with a chat_template.jinja"
            )
        rendered = await self._renderers.run(chat.render, generation.chat, list(prompt))
        return await self._tokenizers.run(tokenizing.encode_prompt, file, rendered, form.longest)

    async def tokenize(self, served: ServedTask, texts: list[str], special: bool, prompt_name: str | None) -> bytes:
        """As JSON."""
        prompt = _prompt(_text_format(served), prompt_name)
        if (size := sum(len(prompt) + len(text) for text in texts)) > MAX_LISTED_CHARACTERS:
            raise TooLarge(f"the texts have {size} characters, over the limit of {MAX_LISTED_CHARACTERS}; send fewer")
        texts = [prompt + text for text in texts]
        return await self._tokenizers.run(tokenizing.describe, self._tokenizer(served), texts, special)

    async def _run_texts(
        self,
        record: RequestRecord,
        served: ServedTask,
        items: Sequence[Item],
        cut: Truncation,
        output: str,
        prompt_length: int = 0,
    ) -> Results:
        tokenizer, form = self._tokenizer(served), _text_format(served)
        results = np.empty((len(items), served.task.width), np.float32)
        answers: list[Answer] = []
        tokens = 0

        async def run(part: slice) -> None:
            nonlocal tokens
            rows = await self._tokenizers.run(tokenizing.encode, tokenizer, form, items[part], cut, part.start)
            tokens += len(rows.ids)
            record.submitted_ns = record.submitted_ns or time.perf_counter_ns()
            answer = await submission.run_rows(self._client, served, rows, prompt_length, output)
            results[part] = answer.outputs.pop(output)
            answers.append(answer)

        await a_few_at_a_time(run, list(_parts(items)), _PARTS_IN_FLIGHT)
        record.answer, record.answered_ns = submission.together(answers, {}), time.perf_counter_ns()
        return Results(results, tokens)

    def _tokenizer(self, served: ServedTask) -> TokenizerFile:
        return TokenizerFile(_text_format(served).tokenizer_digest, served.folder / TOKENIZER_FILE, self._threads)


def _text_format(served: ServedTask) -> TextFormat:
    assert served.task.text
    return served.task.text


def _too_long(form: TextFormat) -> BadRequest:
    """OpenAI's status and words, by which clients know to shorten a chat."""
    return BadRequest(
        f"the prompt leaves no room for an answer: this model's maximum context length is {form.longest} tokens; "
        "shorten it, or see the model's notes for a longer context"
    )


def _prompt(form: TextFormat, name: str | None) -> str:
    if name is None:
        return form.default_prompt
    if name not in form.prompts:
        advice = f"use one of {quote(list(form.prompts))}" if form.prompts else "it has none, so leave that out"
        raise BadRequest(f"prompt_name is {quote(name)}, which is not a prompt of the model; {advice}")
    return form.prompts[name]


def _parts(items: Sequence[Item]) -> Iterator[slice]:
    """A query that is paired with each document is sent and tokenized once for a part, so it is counted only once."""
    start = characters = 0
    previous = None
    for position, item in enumerate(items):
        if position - start == _PART_ITEMS or characters > _PART_CHARACTERS:
            yield slice(start, position)
            start, characters = position, 0
        if isinstance(item, tuple):
            characters += sum(len(text) for text in item if text is not previous)
            previous = item[0]
        else:
            characters += len(item)
    yield slice(start, len(items))
