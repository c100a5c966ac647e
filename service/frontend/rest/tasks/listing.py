"""The task routes that only describe models."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from planner.plan.state import State
from service.catalog import Entry
from service.errors import Unavailable
from service.frontend.operations import Operations
from service.frontend.rest.reference import errors
from service.frontend.rest.tasks import answers
from service.frontend.rest.tasks.call import find
from service.frontend.tasks import choice
from service.frontend.tasks.runner import TOKENIZING_HELPERS
from service.protocol.error_forms import OpenAIError, TypedError
from service.protocol.task_requests import MAX_INPUTS
from service.task import Generation
from service.version import VERSION

TAG = "Text and pictures"


def routes(operations: Operations) -> APIRouter:
    router = APIRouter(tags=[TAG])

    @router.get("/v1/models", responses=errors(401, 403, form=OpenAIError))
    async def models() -> answers.ModelList:
        """OpenAI's list of the models that serve."""
        return answers.ModelList(data=[_listed(entry) for entry in operations.catalog.defaults()])

    @router.get("/v1/models/{name:path}", responses=errors(401, 403, 404, 503, form=OpenAIError))
    async def model(name: str) -> answers.ListedModel:
        """One entry of that list."""
        return _listed(await operations.find(*choice.split_name(name)))

    @router.get("/info", responses=errors(400, 401, 403, 404, 503, form=TypedError))
    async def info(
        model: Annotated[str, Query(description="It can be left out where only one model has a task.")] = "",
    ) -> answers.Info:
        """A model's task and limits, as text-embeddings-inference gives them."""
        entry = await find(operations, model, choice.ANY_TASK)
        assert entry.task
        task, plan = entry.task.task, entry.task.plan
        labels = {"id2label": dict(enumerate(task.labels)), "label2id": {n: i for i, n in enumerate(task.labels)}}
        kinds: dict[str, dict[str, Any]] = {
            "embed": {"embedding": {"pooling": task.pooling, "dimensions": task.width}},
            "rerank": {"reranker": labels},
            "classify": {"classifier": labels},
            "generate": {"generator": _generator(task.generation, plan.state)},
        }
        return answers.Info(
            model_id=entry.name,
            model_sha=entry.version,
            model_dtype="float16" if plan.precision in ("fp16", "fp8") else "float32",
            served_model_name=entry.name,
            model_type=kinds[task.kind],
            max_concurrent_requests=operations.settings.queue_requests,
            max_input_length=task.text.longest if task.text else None,
            max_batch_tokens=plan.packing.most_tokens if plan.packing else None,
            max_client_batch_size=MAX_INPUTS if task.text and not task.generation else 1,
            tokenization_workers=TOKENIZING_HELPERS,
            version=VERSION,
        )

    @router.get("/health", include_in_schema=False)
    async def health() -> None:
        """text-embeddings-inference's name for `/v2/health/ready`."""
        if reason := operations.not_ready():
            raise Unavailable(reason)

    return router


def _generator(generation: Generation | None, state: State | None) -> dict[str, Any]:
    if not (generation and state):
        return {}
    facts = {"chat": generation.chat is not None, "stop_tokens": generation.stop_tokens, "sequences": state.slots}
    return facts | vars(generation.sampling)


def _listed(entry: Entry) -> answers.ListedModel:
    return answers.ListedModel(
        id=entry.name, created=int(entry.created), task=entry.task.task.kind if entry.task else None
    )
