"""Plans a model together with its task."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import TensorProto, helper

import planner
from planner import Compiled, InvalidOptions, ModelPlan, Options, PlannerError, Target
from planner.importer.dimensions import DEFAULT_TOKENS
from service.errors import BadRequest, TooLarge, quote
from service.supervisor.planning_child.tasks.configuration import Folder, ModelConfig, NoTask
from service.supervisor.planning_child.tasks.decoder import PAST, Decoder, has_cache
from service.supervisor.planning_child.tasks.draft import Draft
from service.supervisor.planning_child.tasks.generation import GenerationDraft, draft_generation
from service.supervisor.planning_child.tasks.graph import TaskGraph, names_of, sizes_of
from service.supervisor.planning_child.tasks.picture import draft_picture
from service.supervisor.planning_child.tasks.text import draft_text
from service.task import RAW, SCALED, TOKENIZER_FILE, Kind, Task, TextFormat


@dataclass(frozen=True)
class PlannedTask:
    task: Task
    compiled: Compiled
    model: Path
    """The ONNX file with the task's stages."""
    options: Options
    files: dict[str, bytes]
    """What frontends read, by name."""
    decoder: Decoder | None = None

    def save(self, folder: Path, weights_folder: Path) -> None:
        self.compiled.save_beside(folder, weights_folder)
        self.task.save(folder)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def plan_with_task(
    model: Path, companions: Mapping[str, Path], options: Options, target: Target
) -> tuple[Compiled, PlannedTask | None]:
    """`companions` are the files that came with the model. The task's graph is written beside `model`."""
    demanded = options.task != "auto" or options.pooling != "auto"
    if not companions and not demanded:
        return planner.compile_model(model, options, target), None
    try:
        return _plan_both(model, Folder(companions), options, target)
    except (NoTask, PlannerError) as error:
        if demanded:
            raise
        reason = str(error)
    compiled = planner.compile_model(model, options, target)
    notes = (*compiled.plan.notes, f"it takes only tensors, under /v2: {reason}")
    return replace(compiled, plan=replace(compiled.plan, notes=notes)), None


def _plan_both(model: Path, folder: Folder, options: Options, target: Target) -> tuple[Compiled, PlannedTask]:
    graph = TaskGraph(model, options)
    if options.task == "generate" or (options.task == "auto" and has_cache(graph)):
        generation = _draft_generation(graph, model, folder, options)
        del graph  # It holds a copy of the weights.
        return _plan_generation(model, options, generation, target)
    path = model.with_name(f"{uuid.uuid4().hex}.onnx")
    draft = _draft(graph, folder, options)
    scaled = draft.graph.add("Normalize" if draft.embeds else _scoring(draft.config), draft.result)
    bounded = _with_longest(draft)
    names = [graph.add("Identity", result, output=name) for result, name in ((draft.result, RAW), (scaled, SCALED))]
    graph.save(path, [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names])
    del graph, draft.graph
    both = None
    if bounded != draft.options:
        # The graph may allow less than the files claim. Its own bound then holds.
        with suppress(InvalidOptions):
            both, draft.options = planner.compile_together([(model, options), (path, bounded)], target), bounded
    own, compiled = both or planner.compile_together([(model, options), (path, draft.options)], target)
    files = {TOKENIZER_FILE: draft.tokenizer} if draft.tokenizer else {}
    return own, PlannedTask(_describe(draft, compiled.plan), compiled, path, draft.options, files)


def _draft_generation(graph: TaskGraph, model: Path, folder: Folder, options: Options) -> GenerationDraft:
    """A file that only generation reads does not keep the model from taking tensors."""
    try:
        return draft_generation(graph, model, folder, options)
    except (BadRequest, TooLarge) as error:
        if options.task == "generate":
            raise
        raise NoTask(error.message) from None


def _plan_generation(
    model: Path, options: Options, draft: GenerationDraft, target: Target
) -> tuple[Compiled, PlannedTask]:
    # The option `sequences` counts answers here. As many slots again for tensors could take far more memory than those.
    own_options = options if options.state else replace(options, sequences=None)

    def plan(task_options: Options) -> tuple[Compiled, PlannedTask]:
        files = [(model, own_options), (draft.model, task_options)]
        own, compiled = planner.compile_together(files, target, sequences_only={draft.model})
        task = draft.within(compiled.plan)
        return own, PlannedTask(task, compiled, draft.model, task_options, draft.files, draft.decoder)

    try:
        return plan(draft.options)
    except InvalidOptions:
        if PAST in draft.decoder.bounds:
            raise
    # The graph may allow less than the files claim. Its own bound then holds.
    return plan(replace(draft.options, max={name: size for name, size in draft.options.max.items() if name != PAST}))


def _scoring(config: ModelConfig) -> str:
    """The stage from logits to scores. transformers also calls a reranker's one logit a regression."""
    if config.problem_type == "regression" and len(config.id2label or ()) != 1:
        return "Identity"
    return "Sigmoid" if config.problem_type == "multi_label_classification" else "Scores"


def _draft(graph: TaskGraph, folder: Folder, options: Options) -> Draft:
    draft = Draft(graph, folder.read("config.json", ModelConfig), options)
    shapes = [sizes_of(value) for value in graph.inputs.values()]
    if rows := [shape[0] for shape in shapes if shape and shape[0] not in (None, 1)]:
        raise NoTask(f"the model takes exactly {rows[0]} rows at a time; export it with a variable batch size")
    if "input_ids" in graph.inputs:
        draft_text(draft, folder)
    elif [len(shape) for shape in shapes] == [4]:
        draft_picture(draft, folder)
    else:
        raise NoTask(
            f"its inputs {quote(list(graph.inputs))} have no input_ids, and are not one batch of pictures; "
            "export it with the names that transformers uses"
        )
    return draft


def _with_longest(draft: Draft) -> Options:
    """The options, with the length's bound raised to the longest input that the files give, unless `max` has set it.

    It is never lowered, because with equal bounds the task shares its kernels with the file's own plan.
    """
    if draft.text is None or draft.text.longest <= DEFAULT_TOKENS:
        return draft.options
    if sizes_of(draft.graph.inputs["input_ids"])[1] is not None:
        return draft.options
    if any(names_of(value, 1) & draft.options.max.keys() for value in draft.graph.inputs.values()):
        return draft.options
    return replace(
        draft.options, max=draft.options.max | {f"{name}.1": draft.text.longest for name in draft.text.feeds}
    )


def _describe(draft: Draft, plan: ModelPlan) -> Task:
    *rows, width = next(port.shape for port in plan.outputs if port.name == SCALED)
    if len(rows) != 1 or not isinstance(width, int):
        raise NoTask("its result is not one row of a fixed size for each input; export it with a pooling or a head")
    if plan.general is None:
        raise NoTask("it runs only at its hot shapes; export it with a variable batch size and length")
    kind = _kind(draft, width)
    names = draft.config.id2label or {}
    labels = () if draft.embeds else tuple(str(names.get(number, f"LABEL_{number}")) for number in range(width))
    if kind == "classify" and not names.keys() >= set(range(width)):
        draft.notes.append(f"config.json's id2label does not name all {width} labels, so LABEL_0 and so on stand in")
    text = draft.text and _within_bounds(draft.text, plan, draft.notes)
    return Task(kind, width, text, draft.picture, draft.pooling, labels, tuple(draft.notes))


def _kind(draft: Draft, width: int) -> Kind:
    asked = draft.options.task
    if asked == "rerank" and width > 2:
        raise NoTask(f"task is rerank, but the model gives {width} scores for a pair; use task=classify")
    reranks = asked == "rerank" or (asked == "auto" and width == 1 and draft.text is not None)
    kind: Kind = "embed" if draft.embeds else "rerank" if reranks else "classify"
    if asked == "auto" and not draft.config.architectures:
        draft.notes.append(f"no config.json names the model's kind, so its outputs suggest {kind}; task sets it")
    return kind


def _within_bounds(text: TextFormat, plan: ModelPlan, notes: list[str]) -> TextFormat:
    length = next(port.shape[1] for port in plan.inputs if port.name == "input_ids")
    bound = length if isinstance(length, int) else next(s.high for s in plan.symbols if s.name == length)
    if isinstance(length, int) and "mask" not in text.feeds.values():
        raise NoTask(f"it takes exactly {length} tokens and no mask; export it with a variable length")
    if min(bound, text.longest) < text.pair.size + 2:
        raise NoTask(f"{min(bound, text.longest)} tokens leave no room for text; raise the length's bound")
    if bound < text.longest:
        notes.append(f"texts are cut at {bound} tokens, the length's bound, although the files allow {text.longest}")
    return replace(text, longest=min(bound, text.longest))
