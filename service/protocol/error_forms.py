"""An error's body. Each family of routes has the form that its clients read."""

from typing import Any

from pydantic import BaseModel, Field

_TEXT_EMBEDDINGS_INFERENCE = ("/embed", "/rerank", "/predict", "/tokenize", "/info", "/health", "/")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class Error(BaseModel):
    error: str = Field(description="What is wrong, where, and what to do.")

    @staticmethod
    def of(status: int, message: str) -> dict[str, Any]:
        return {"error": message}


class TypedError(Error):
    """text-embeddings-inference's."""

    error_type: str

    @staticmethod
    def of(status: int, message: str) -> dict[str, Any]:
        kind = "Validation" if status < 500 else "Overloaded" if status == 503 else "Backend"
        return {"error": message, "error_type": kind}


class RerankError(Error):
    """One text under the keys of Cohere, of Jina, and of the other routes under `/v2`."""

    message: str
    detail: str

    @staticmethod
    def of(status: int, message: str) -> dict[str, Any]:
        return dict.fromkeys(("message", "detail", "error"), message)


class OpenAIProblem(BaseModel):
    message: str
    type: str
    param: None
    code: None


class OpenAIError(BaseModel):
    error: OpenAIProblem

    @staticmethod
    def of(status: int, message: str) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_form(path: str) -> type[Error | OpenAIError]:
    if path in ("/v1/rerank", "/v2/rerank"):
        return RerankError
    if path.startswith("/v1/") or path == "/embeddings":
        return OpenAIError
    return TypedError if path in _TEXT_EMBEDDINGS_INFERENCE else Error
