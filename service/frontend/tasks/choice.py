"""Which version answers a request that may name its model loosely, or not at all."""

from collections.abc import Callable
from dataclasses import dataclass

from service.catalog import Catalog, Entry
from service.errors import BadRequest, NotFound, Unavailable, quote
from service.frontend.tasks.pictures import HOW_TO_SEND
from service.task import Task

_ADD_ONE = "`fuseline upload FOLDER` or `fuseline upload hf:ORG/NAME` adds one"
_ROUTES = {
    "embed": "/v1/embeddings or /embed",
    "rerank": "/v1/rerank or /rerank",
    "classify": "/predict",
    "generate": "/v1/completions or /v1/chat/completions",
}
_SCORING = ("rerank", "classify")


@dataclass(frozen=True)
class Need:
    """What a route needs of a model."""

    verb: str
    fits: Callable[[Task], bool]
    prefers: Callable[[Task], bool] = lambda _: True
    """Among several that fit, where the request names none."""

    def among(self, catalog: Catalog) -> list[str]:
        tasks = {entry.name: entry.task.task for entry in catalog.defaults() if entry.task}
        fitting = [name for name, task in tasks.items() if self.fits(task)]
        return [name for name in fitting if self.prefers(tasks[name])] or fitting


EMBEDDING = Need("embed texts", lambda task: task.kind == "embed")
RERANKING = Need("rerank texts", lambda task: task.kind == "rerank")
CLASSIFYING_TEXTS = Need(
    "classify texts", lambda task: task.kind in _SCORING and not task.picture, lambda task: task.kind == "classify"
)
CLASSIFYING_PICTURES = Need("classify pictures", lambda task: task.picture is not None)
CLASSIFYING_EITHER = Need("classify pictures", lambda task: task.kind in _SCORING, CLASSIFYING_PICTURES.fits)
"""For a text that looks like a picture in base64."""
GENERATING = Need("generate text", lambda task: task.kind == "generate")
CHATTING = Need("generate text", GENERATING.fits, lambda task: bool(task.generation and task.generation.chat))
TOKENIZING = Need("take texts", lambda task: task.text is not None, lambda task: task.kind != "generate")
ANY_TASK = Need("take texts or pictures", lambda _: True, TOKENIZING.prefers)
"""These two are routes of text-embeddings-inference, so they mean a decoder only where there is nothing else."""


def split_name(named: str) -> tuple[str, str]:
    """Read `NAME[:VERSION]`. `ORG/NAME` means `NAME`, which is what an upload of `hf:ORG/NAME` is called."""
    name, _, version = named.strip().rpartition("/")[2].partition(":")
    return name, version


def choose(catalog: Catalog, named: str | None, need: Need) -> tuple[str, str]:
    """A name, and a version or nothing."""
    if named and named.strip():
        return split_name(named)
    names = need.among(catalog)
    if len(names) > 1:
        raise BadRequest(
            f"several models {need.verb}; choose one with `model`, in the body or the query: {quote(names)}"
        )
    if names:
        return names[0], ""
    if any(entry.state == "loading" for entry in catalog):
        raise Unavailable(f"no model can {need.verb} yet, but some are still loading; try again")
    if len(serving := [entry.name for entry in catalog.defaults()]) == 1:
        return serving[0], ""  # It is the one that was meant, and `check_fit` says what it takes.
    raise NotFound(f"no model can {need.verb}; {_ADD_ONE}")


def unknown(catalog: Catalog, name: str, need: Need) -> NotFound:
    names = need.among(catalog)
    advice = f"those that {need.verb} are {quote(names)}" if names else _ADD_ONE
    return NotFound(f"there is no model {quote(name)}; {advice}")


def check_fit(entry: Entry, need: Need) -> None:
    if entry.task is None:
        raise BadRequest(
            f"model {quote(entry.name)} takes only tensors, at /v2/models/{entry.name}/infer; upload its folder, with "
            "the tokenizer or preprocessor_config.json, and see the notes in the answer"
        )
    task = entry.task.task
    if not need.fits(task):
        advice = f"pictures to /predict, each {HOW_TO_SEND}" if task.picture else f"texts to {_ROUTES[task.kind]}"
        raise BadRequest(
            f"model {quote(entry.name)} does not {need.verb}: its task is {task.kind}, so send {advice}, "
            "or use another model"
        )
