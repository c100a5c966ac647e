"""The bodies of OpenAI's completions and chat completions.

`null` means the default. A parameter that is not supported is refused, unless its value asks for nothing.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, model_validator

from service.errors import BadRequest, quote
from service.protocol.task_requests import Count, Ids, TaskRequest

MAX_MESSAGES = 4096
MAX_STOPS = 16
LONGEST_STOP = 256

_Neutral = Mapping[str, tuple[object, ...]]
"""Parameters that are not supported, each with the values at which it changes nothing."""
_NEUTRAL: _Neutral = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "store": (False,),
    "service_tier": ("auto", "default"),
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
"""These say whose request it is, and ask nothing of the answer."""
_NEUTRAL_IN_A_MESSAGE: _Neutral = {"tool_calls": ([],), "annotations": ([],)}


def _supported(fields: object, schema: type[BaseModel], neutral: _Neutral, where: str = "") -> object:
    if not isinstance(fields, dict):
        return fields
    given = {key: value for key, value in fields.items() if value is not None}
    for key, value in given.items():
        allowed = neutral.get(key, ())
        # In Python, False equals 0. But `logprobs: 0` asks for something.
        if key not in schema.model_fields and (isinstance(value, bool), value) not in _with_kinds(allowed):
            advice = f", or send {json.dumps(allowed[0])}" if allowed else ""
            raise BadRequest(f"{where}{quote(key)} is {quote(value)}, which is not supported; leave it out{advice}")
    return given


def _with_kinds(values: tuple[object, ...]) -> list[tuple[bool, object]]:
    return [(isinstance(value, bool), value) for value in values]


def _one_prompt(prompt: object) -> object:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        raise BadRequest(f"prompt has {len(prompt)} prompts; send one in each call, and the calls at the same time")
    return prompt[0]


def _text_of_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise BadRequest(f'a message has the part {quote(part)}; send only {{"type": "text", "text": "..."}}')
    return "\n".join(part["text"] for part in content)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"] = Field(description="`developer` means `system`.")
    content: Annotated[str, BeforeValidator(_text_of_parts, json_schema_input_type=str | list[TextPart])]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_supported(cls, fields: object) -> object:
        return _supported(fields, cls, _NEUTRAL_IN_A_MESSAGE, "a message's ")

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class StreamOptions(BaseModel):
    include_usage: bool = Field(False, description="Send a last chunk that has `usage` and no choices.")

    @model_validator(mode="before")
    @classmethod
    def _only_supported(cls, fields: object) -> object:
        neutral = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}
        return _supported(fields, cls, neutral, "in stream_options, ")


Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_FROM_THE_FILES = "The model's files give the default."


class GenerationRequest(TaskRequest):
    max_tokens: Count | None = Field(None, description="The answer also ends where the model's context is full.")
    temperature: Annotated[float, Field(ge=0, le=2)] | None = Field(None, description=f"0 is greedy. {_FROM_THE_FILES}")
    top_p: Annotated[float, Field(ge=0, le=1)] | None = Field(None, description=f"After top_k. {_FROM_THE_FILES}")
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = Field(None, description=f"0 keeps all. {_FROM_THE_FILES}")
    seed: Annotated[StrictInt, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[
        Stops,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=Stop | Stops),
    ] = Field([], description="The answer ends before the first of these.")
    ignore_eos: bool = Field(False, description="Go on past the model's stop tokens, as a benchmark needs.")
    stream: bool = Field(False, description="Send server-sent events, and then `data: [DONE]`.")
    stream_options: StreamOptions = StreamOptions(include_usage=False)

    @classmethod
    def check(cls, fields: dict[str, Any]) -> Self:
        _supported({key: value for key, value in fields.items() if key not in _LABELS}, cls, _NEUTRAL)
        return super().check(fields)

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens


class CompletionRequest(GenerationRequest):
    example: ClassVar = {"prompt": "Once upon a time", "max_tokens": 16}

    prompt: Annotated[str | Ids, BeforeValidator(_one_prompt, json_schema_input_type=str | Ids)] = Field(
        description="A text or the model's token ids, alone or in a list of one."
    )
    max_tokens: Count = Field(16, description="The answer also ends where the model's context is full.")


class ChatRequest(GenerationRequest):
    example: ClassVar = {"messages": [{"role": "user", "content": "What is the capital of Peru?"}], "max_tokens": 16}

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Count | None = Field(None, description="The newer name of `max_tokens`, which it overrules.")

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
