"""The task routes that run a model. They are on bare ASGI, as `infer` is, and are counted and timed like it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from service.errors import ClientGone, Unavailable, as_api_error
from service.frontend.operations import Operations
from service.frontend.rest.body import Buffers
from service.frontend.rest.infer import ON_DISCONNECT
from service.frontend.rest.replies import JSON, send_body, send_error
from service.frontend.rest.tasks import answers, handlers
from service.frontend.rest.tasks.call import Call
from service.frontend.telemetry.record import RequestRecord
from service.protocol import task_requests as requests


class Route(NamedTuple):
    handle: Callable[[Call], Awaitable[bytes]]
    request: type[requests.TaskRequest]
    answer: Any
    """The answer's type, for the API reference. None leaves the route out of it."""


_RANK_DOCUMENTS = Route(handlers.rank_documents, requests.RankDocumentsRequest, answers.RankedDocuments)
ROUTES = {
    "/v1/embeddings": Route(handlers.embeddings, requests.EmbeddingsRequest, answers.Embeddings),
    "/v1/rerank": _RANK_DOCUMENTS,
    "/v2/rerank": _RANK_DOCUMENTS,
    "/embed": Route(handlers.embed, requests.EmbedRequest, list[list[float]]),
    "/rerank": Route(handlers.rerank, requests.RerankRequest, list[answers.Rank]),
    "/predict": Route(handlers.predict, requests.PredictRequest, list[answers.Label] | list[list[answers.Label]]),
    "/tokenize": Route(handlers.tokenize, requests.TokenizeRequest, list[list[answers.Token]]),
    "/embeddings": Route(handlers.embeddings, requests.EmbeddingsRequest, None),
    "/": Route(handlers.by_task, requests.TaskRequest, None),
}


async def run_task(
    operations: Operations, buffers: Buffers, headers: Mapping[bytes, bytes], scope: Scope, receive: Receive, send: Send
) -> None:
    record = RequestRecord("http", headers)
    call = Call(operations, record, dict(parse_qsl(scope["query_string"].decode("latin-1"))))
    task = asyncio.current_task()
    assert task
    reply = b""
    scope[ON_DISCONNECT] = task.cancel
    try:
        call.body = await buffers.read(headers, receive)
        reply = await ROUTES[scope["path"]].handle(call)
    except asyncio.CancelledError:
        stopping = operations.phase == "draining"
        record.error = (
            Unavailable("the server is stopping; try again") if stopping else ClientGone("the client went away")
        )
    except Exception as error:
        record.error = as_api_error(error)
    del scope[ON_DISCONNECT]
    buffers.release(call.body)
    if record.error or record.answer:  # /tokenize runs no model.
        operations.recorder.finish(record)
    if record.error:
        await send_error(send, record.error, record.reply_headers, scope["path"])
    else:
        await send_body(send, 200, JSON, reply, record.reply_headers)
