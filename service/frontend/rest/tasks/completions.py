"""OpenAI's completions and chat completions, whole or as a stream of events."""

import time
import uuid
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

import orjson

from planner.plan.seeds import LARGEST_SEED
from service.catalog import ServedTask
from service.frontend.rest.events import DONE, Events, event
from service.frontend.rest.tasks.call import Call
from service.frontend.tasks import choice
from service.frontend.tasks.choice import Need
from service.frontend.tasks.generating import Controls, Piece, Pieces
from service.frontend.tasks.runner import Prompt
from service.frontend.telemetry.record import RequestRecord
from service.protocol.generation_requests import ChatRequest, CompletionRequest, GenerationRequest

Json = dict[str, Any]


async def completions(call: Call) -> bytes | Events:
    """OpenAI's completions: the text that follows a prompt."""
    request = await call.read(CompletionRequest)
    if request.stream:
        return _events(call, request, request.prompt, choice.GENERATING, "text_completion", lambda text: {"text": text})
    whole = await _whole(call, request, request.prompt, choice.GENERATING)
    return _answer(call.record, "text_completion", {"text": whole.text}, whole)


async def chat_completions(call: Call) -> bytes | Events:
    """OpenAI's chat completions: the assistant's next message. The model's chat template makes the prompt."""
    request = await call.read(ChatRequest)
    messages = tuple(message.for_template() for message in request.messages)
    if request.stream:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return _events(call, request, messages, choice.CHATTING, "chat.completion.chunk", _delta, opening)
    whole = await _whole(call, request, messages, choice.CHATTING)
    message = {"role": "assistant", "content": whole.text, "refusal": None}
    return _answer(call.record, "chat.completion", {"message": message}, whole)


def _delta(text: str) -> Json:
    return {"delta": {"content": text} if text else {}}


async def _begin(call: Call, request: GenerationRequest, prompt: Prompt, need: Need) -> tuple[Piece, Pieces]:
    """The first piece, and the rest. Until it has come, an error is an ordinary refusal."""
    sampling = request.model_dump(include={"temperature", "top_k", "top_p"}, exclude_none=True)
    seed = request.seed and request.seed & LARGEST_SEED
    controls = Controls(sampling, seed, request.most_tokens, request.stop, request.ignore_eos)

    async def work(served: ServedTask) -> tuple[Piece, Pieces]:
        pieces = await call.runner.generate(call.record, served, prompt, controls)
        return await anext(pieces), pieces

    return await call.run(request.model, need, work)


async def _whole(call: Call, request: GenerationRequest, prompt: Prompt, need: Need) -> Piece:
    first, rest = await _begin(call, request, prompt, need)
    async with aclosing(rest):
        pieces = [first, *[piece async for piece in rest]]
    return Piece("".join(piece.text for piece in pieces), pieces[-1].finish)


def _answer(record: RequestRecord, kind: str, content: Json, last: Piece) -> bytes:
    return orjson.dumps(_heading(record, kind) | _choices(content, last.finish) | _usage(record))


async def _events(
    call: Call,
    request: GenerationRequest,
    prompt: Prompt,
    need: Need,
    kind: str,
    content: Callable[[str], Json],
    opening: Json | None = None,
) -> Events:
    piece, rest = await _begin(call, request, prompt, need)
    async with aclosing(rest):
        counted = request.stream_options.include_usage
        heading = _heading(call.record, kind) | ({"usage": None} if counted else {})
        ready = event(heading | _choices(opening)) if opening else b""
        while True:
            if piece.text:
                ready += event(heading | _choices(content(piece.text)))
            if piece.finish:
                break
            yield ready
            piece, ready = await anext(rest), b""
    ready += event(heading | _choices(content(""), piece.finish))
    if counted:
        ready += event(heading | {"choices": []} | _usage(call.record))
    yield ready + DONE


def _heading(record: RequestRecord, kind: str) -> Json:
    name = f"{'chatcmpl' if kind.startswith('chat') else 'cmpl'}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": record.model}


def _choices(content: Json, finish: str | None = None) -> Json:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish}]}


def _usage(record: RequestRecord) -> Json:
    prompt, generated = record.prompt_tokens, record.generated_tokens
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}}
