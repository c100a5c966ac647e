"""The task routes that run a model. They are on bare ASGI, as `infer` is, and are counted and timed like it."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from service.frontend.operations import Operations
from service.frontend.rest.answering import AS_JSON, Reply
from service.frontend.rest.body import Buffers
from service.frontend.rest.events import AS_EVENTS, Events, Stream
from service.frontend.rest.exchange import Exchange
from service.frontend.rest.tasks import answers, completions, handlers
from service.frontend.rest.tasks.call import Call
from service.frontend.telemetry.record import RequestRecord
from service.protocol import task_requests as requests
from service.protocol.generation_requests import ChatRequest, CompletionRequest


class Route(NamedTuple):
    handle: Callable[[Call], Awaitable[bytes | Events]]
    request: type[requests.TaskRequest]
    answer: Any
    """The answer's type, for the API reference. None leaves the route out of it."""


_RANK_DOCUMENTS = Route(handlers.rank_documents, requests.RankDocumentsRequest, answers.RankedDocuments)
ROUTES = {
    "/v1/embeddings": Route(handlers.embeddings, requests.EmbeddingsRequest, answers.Embeddings),
    "/v1/completions": Route(completions.completions, CompletionRequest, answers.Completion),
    "/v1/chat/completions": Route(completions.chat_completions, ChatRequest, answers.ChatCompletion),
    "/v1/rerank": _RANK_DOCUMENTS,
    "/v2/rerank": _RANK_DOCUMENTS,
    "/embed": Route(handlers.embed, requests.EmbedRequest, list[list[float]]),
    "/rerank": Route(handlers.rerank, requests.RerankRequest, list[answers.Rank]),
    "/predict": Route(handlers.predict, requests.PredictRequest, list[answers.Label] | list[list[answers.Label]]),
    "/tokenize": Route(handlers.tokenize, requests.TokenizeRequest, list[list[answers.Token]]),
    "/embeddings": Route(handlers.embeddings, requests.EmbeddingsRequest, None),
    "/": Route(handlers.by_task, requests.TaskRequest, None),
}


async def run_task(operations: Operations, buffers: Buffers, exchange: Exchange, record: RequestRecord) -> Reply:
    body = bytes(await buffers.read_whole(exchange))
    record.received_ns = time.perf_counter_ns()
    try:
        call = Call(operations, record, dict(parse_qsl(exchange.query)), body)
        result = await ROUTES[exchange.path].handle(call)
        return ([result], AS_JSON) if isinstance(result, bytes) else (Stream(await anext(result), result), AS_EVENTS)
    finally:
        buffers.release(body)
