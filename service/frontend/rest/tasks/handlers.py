"""What each task route does with its body, and the JSON that it answers with."""

import binascii
import uuid
from typing import Any

import numpy as np
import orjson

from service.catalog import ServedTask
from service.errors import BadRequest, quote
from service.frontend.rest.tasks.call import Call, dumps, find, list_rows, truncation
from service.frontend.tasks import choice
from service.frontend.tasks.pictures import SIGNATURE_IN_BASE64
from service.frontend.tasks.runner import Matrix, Results
from service.protocol.task_requests import (
    Embedding,
    EmbeddingsRequest,
    EmbedRequest,
    PipelineParameters,
    PredictRequest,
    RankDocumentsRequest,
    RerankRequest,
    TaskRequest,
    TokenizeRequest,
    Truncating,
)


async def embeddings(call: Call) -> bytes:
    """OpenAI's embeddings. Each vector has length 1."""
    request = await call.read(EmbeddingsRequest)
    vectors, tokens = await _embed(call, request, request.input, normalize=True)
    binary = request.encoding_format == "base64"

    def describe(index: int, vector: Matrix) -> object:
        embedding = orjson.Fragment(b'"%b"' % binascii.b2a_base64(vector.data, newline=False)) if binary else vector
        return {"object": "embedding", "embedding": embedding, "index": index}

    data = orjson.Fragment(await list_rows(vectors, describe))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return dumps({"object": "list", "data": data, "model": call.record.model, "usage": usage})


async def embed(call: Call) -> bytes:
    """A vector for each text."""
    request = await call.read(EmbedRequest)
    vectors, _ = await _embed(call, request, request.inputs, request.normalize)
    return await list_rows(vectors, lambda _, vector: vector)


async def _embed(call: Call, request: Embedding, inputs: list[str | list[int]], normalize: bool) -> Results:
    how = truncation(request), request.prompt_name, request.dimensions, normalize
    return await call.run(
        request.model, choice.EMBEDDING, lambda served: call.runner.embed(call.record, served, inputs, *how)
    )


async def rerank(call: Call) -> bytes:
    """Each text's score as an answer to the query, best first."""
    request = await call.read(RerankRequest)
    ranked, _ = await _rank(call, request, request.query, request.texts, request.raw_scores)
    return dumps(
        [
            {"index": index, "score": score} | ({"text": request.texts[index]} if request.return_text else {})
            for index, score in ranked
        ]
    )


async def rank_documents(call: Call) -> bytes:
    """Cohere's and Jina's rerank: each document's score from 0 to 1, best first."""
    request = await call.read(RankDocumentsRequest)
    texts = [_text_of(document, request.rank_fields, index) for index, document in enumerate(request.documents)]
    ranked, tokens = await _rank(call, request, request.query, texts, False, request.max_tokens_per_doc)
    results: list[dict[str, Any]] = []
    for index, score in ranked[: request.top_n]:
        results.append({"index": index, "relevance_score": score})
        if request.return_documents:
            document = request.documents[index]
            results[-1]["document"] = {"text": texts[index]} | (document if isinstance(document, dict) else {})
    answer = {"id": str(uuid.uuid4()), "model": call.record.model, "results": results}
    try:
        return dumps(answer | {"usage": {"total_tokens": tokens}})
    except orjson.JSONEncodeError as error:
        raise BadRequest(f"a document cannot be sent back ({error}); turn return_documents off") from None


def _text_of(document: str | dict[str, Any], fields: list[str], index: int) -> str:
    if isinstance(document, str):
        return document
    texts = [document[field] for field in dict.fromkeys(fields) if field in document]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise BadRequest(f"documents[{index}] has no text under {quote(fields)}; send a string, or set rank_fields")
    return "\n".join(texts)


async def _rank(
    call: Call, request: Truncating, query: str, texts: list[str], raw: bool, text_tokens: int | None = None
) -> tuple[list[tuple[int, np.float32]], int]:
    """Positions and scores, best first, and the number of tokens. Of two labels, the second means relevant."""
    pairs, cut = [(query, text) for text in texts], truncation(request, text_tokens)
    rows, tokens = await call.run(
        request.model, choice.RERANKING, lambda served: call.runner.score(call.record, served, pairs, cut, raw)
    )
    scores = rows[:, 1] - rows[:, 0] if raw and rows.shape[1] == 2 else rows[:, -1]
    return [(index, scores[index]) for index in np.argsort(-scores, kind="stable").tolist()], tokens


async def predict(call: Call) -> bytes:
    """Labels and their scores, best first, for texts or for a JPEG, PNG or WebP that is the whole body."""
    in_query = PredictRequest.check(call.query | {"inputs": "", "parameters": call.query})
    request, picture = (in_query, call.body) if call.is_picture else (await call.read(PredictRequest), b"")
    items, many = _items(request.inputs)
    if call.is_picture:
        need = choice.CLASSIFYING_PICTURES
    else:
        need = choice.CLASSIFYING_EITHER if SIGNATURE_IN_BASE64.match(items[0][0]) else choice.CLASSIFYING_TEXTS
    given = (one.parameters.model_dump(exclude_none=True) for one in (request, in_query) if one.parameters)
    parameters = PipelineParameters(**{key: value for one in given for key, value in one.items()})
    raw = request.raw_scores or in_query.raw_scores or parameters.function_to_apply is not None

    async def work(served: ServedTask) -> bytes:
        if served.task.picture:
            if (count := sum(map(len, items))) > 1:
                raise BadRequest(f"inputs has {count} pictures; send one in each call, and the calls at the same time")
            rows = await call.runner.score_picture(call.record, served, picture or items[0][0], raw)
        else:
            rows, _ = await call.runner.score(call.record, served, items, truncation(request), raw)
        rows = _apply(parameters.function_to_apply, rows)

        def describe(_: int, scores: Matrix) -> object:
            best = np.argsort(-scores, kind="stable")[: parameters.top_k]
            return [{"label": served.task.labels[label], "score": scores[label]} for label in best.tolist()]

        nested = many or (served.task.text and request.parameters is not None)
        return await list_rows(rows, describe) if nested else dumps(describe(0, rows[0]))

    return await call.run(request.model, need, work)


def _items(inputs: str | list[str | list[str]]) -> tuple[list[tuple[str, ...]], bool]:
    """Texts and pairs, and whether the answer is a list of them. As in text-embeddings-inference, two texts pair up."""
    if isinstance(inputs, str):
        return [(inputs,)], False
    texts = tuple(item for item in inputs if isinstance(item, str))
    if len(texts) == len(inputs) <= 2:
        return [texts], False
    return [(item,) if isinstance(item, str) else tuple(item) for item in inputs], True


def _apply(function: str | None, logits: Matrix) -> Matrix:
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits), dtype=np.float32)
    if function == "softmax":
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), dtype=np.float32)
    return logits


async def tokenize(call: Call) -> bytes:
    """Each text's tokens, with their offsets in bytes. Nothing is truncated."""
    request = await call.read(TokenizeRequest)
    how = request.inputs, request.add_special_tokens, request.prompt_name
    return await call.run(request.model, choice.TOKENIZING, lambda served: call.runner.tokenize(served, *how))


async def by_task(call: Call) -> bytes:
    """The server's root is where huggingface_hub posts. It does what the model is for."""
    if call.is_picture:
        return await predict(call)
    named = call.query.get("model") or (await call.read(TaskRequest)).model
    entry = await find(call.operations, named, choice.ANY_TASK, call.record)
    assert entry.task
    if entry.task.task.generation:
        raise BadRequest(
            f"model {quote(entry.name)} generates text; send it to /v1/completions or /v1/chat/completions"
        )
    return await {"embed": embed, "rerank": rerank, "classify": predict}[entry.task.task.kind](call)
