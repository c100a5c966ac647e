"""The shapes of the task routes' answers, for the API reference."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class Vector(BaseModel):
    object: Literal["embedding"]
    embedding: list[float] | str = Field(description="As a string, it is little-endian float32 in base64.")
    index: int


class Usage(BaseModel):
    prompt_tokens: int | None = None
    total_tokens: int = Field(description="After truncation, with the special tokens.")


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[Vector]
    model: str
    usage: Usage


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class RankedDocuments(BaseModel):
    id: str
    model: str
    results: list[RankedDocument]
    usage: Usage


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


class Label(BaseModel):
    label: str
    score: float


class Token(BaseModel):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class TokenCounts(BaseModel):
    prompt_tokens: int
    completion_tokens: int = Field(description="With the stop token, or those of the stop string.")
    total_tokens: int


class _Choice(BaseModel):
    index: int
    logprobs: None
    finish_reason: Literal["stop", "length"]


class TextChoice(_Choice):
    text: str


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    refusal: None


class ChatChoice(_Choice):
    message: AssistantMessage


class _Generated(BaseModel):
    id: str
    created: int = Field(description="Seconds since the Unix epoch.")
    model: str
    usage: TokenCounts


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ListedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(description="Seconds since the Unix epoch.")
    owned_by: str = "fuseline"
    task: str | None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ListedModel]


class Info(BaseModel):
    model_id: str
    model_sha: str = Field(description="The version's number.")
    model_dtype: str
    served_model_name: str
    model_type: dict[str, dict[str, Any]] = Field(description="`embedding`, `reranker`, `classifier` or `generator`.")
    max_concurrent_requests: int
    max_input_length: int | None = Field(description="In tokens. A model of pictures has none.")
    max_batch_tokens: int | None = Field(description="Of a packed batch, if the model has those.")
    max_client_batch_size: int
    auto_truncate: bool = True
    tokenization_workers: int
    version: str
