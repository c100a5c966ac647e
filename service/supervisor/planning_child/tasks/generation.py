"""The generate task: a decoder's graph, and what its files say of lengths, stop tokens, sampling and chats."""

import hashlib
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from planner import ModelPlan, Options
from planner.plan.state import TOKEN_IDS
from service.errors import quote
from service.supervisor.planning_child.tasks.configuration import (
    ChatConfig,
    DecoderConfig,
    Folder,
    GenAIConfig,
    GenerationConfig,
    NoTask,
    SpecialTokens,
    TokenizerConfig,
)
from service.supervisor.planning_child.tasks.decoder import EXPORT_WITH_CACHE, LENGTH, PAST, Decoder
from service.supervisor.planning_child.tasks.graph import TaskGraph, names_of
from service.supervisor.planning_child.tasks.text import NO_LIMIT
from service.supervisor.planning_child.tasks.tokenizer import load_tokenizer, special_tokens, spelling_of, template_of
from service.task import SPELLING_FILE, TOKENIZER_FILE, ChatTemplate, Generation, Sampling, Task, TextFormat

DEFAULT_CONTEXT = 2048
"""Each slot has room for a whole context, so a longer one must be asked for."""
LONGEST_TEMPLATE = 1 << 17
_TEMPLATE_FILE = "chat_template.jinja"


@dataclass(frozen=True)
class GenerationDraft:
    """The task, before its plan has had its say on the context."""

    task: Task
    decoder: Decoder
    model: Path
    options: Options
    files: dict[str, bytes]

    def within(self, plan: ModelPlan) -> Task:
        if plan.state is None:
            raise NoTask(f"its caches do not come back in the type and shape in which they go in; {EXPORT_WITH_CACHE}")
        text, most, notes = self.task.text, plan.state.most_positions, list(self.task.notes)
        assert text
        if most < text.longest:
            notes.append(
                f"the context is {most} tokens and not {text.longest}, as the graph or the device allows no more"
            )
        notes += [f"in generation, {note}" for note in plan.notes if "caches are copied" in note]
        notes.append(
            f"the most answers that a device generates at once is {plan.state.slots}, in "
            f"{plan.state.bytes // plan.state.slots} bytes each; the option sequences sets it"
        )
        return replace(self.task, text=replace(text, longest=min(most, text.longest)), notes=tuple(notes))


def draft_generation(graph: TaskGraph, model: Path, folder: Folder, options: Options) -> GenerationDraft:
    """Writes the task's graph beside `model`."""
    if options.pooling != "auto":
        raise NoTask(f"pooling is {options.pooling}, but a model that generates pools nothing; drop it")
    if options.sequences == 0:
        raise NoTask("sequences is 0, and each answer that is generated needs a sequence")
    genai = folder.read("genai_config.json", GenAIConfig)
    decoder = Decoder.of(graph, model, options, genai.model.decoder.head_size)
    settings = folder.read("tokenizer_config.json", TokenizerConfig)
    tokenizer = load_tokenizer(folder, settings, lower_case=False)
    config = folder.read("config.json", DecoderConfig)
    notes: list[str] = []
    stated = genai.model.context_length or config.positions or settings.model_max_length
    context = _context(graph, decoder, int(stated) if stated and 0 < stated < NO_LIMIT else None, notes)
    bounds = decoder.bounds | {PAST: context}
    if bounds.get(LENGTH) != 1 and not decoder.takes_several_tokens():
        bounds[LENGTH] = 1
    if bounds.get(LENGTH) == 1:
        notes.append("a prompt is read one token at a time, which is slow; a newer export takes many beside its cache")

    special = _named_tokens(folder)
    usage = folder.read("generation_config.json", GenerationConfig) if "generation_config.json" in folder else None
    stops = (usage and usage.eos_token_id) or genai.model.eos_token_id or config.eos_token_id
    spelling = spelling_of(tokenizer)
    generation = Generation(
        _stop_tokens(stops, special.get("eos_token"), tokenizer, notes),
        _sampling(usage or genai.search, notes),
        _chat_template(folder, special, tokenizer, notes),
        hashlib.sha256(spelling).hexdigest(),
    )
    content, single = tokenizer.to_str().encode(), template_of(tokenizer, 1, has_types=False)
    text = TextFormat(
        tokenizer_digest=hashlib.sha256(content).hexdigest(),
        vocabulary=max(tokenizer.get_vocab().values()) + 1,
        single=single,
        pair=single,
        pad_id=0,
        longest=context,
        truncation_side=settings.truncation_side,
        feeds={TOKEN_IDS: "ids"},
        prompts={},
        default_prompt="",
        first_position=0,
    )
    path = model.with_name(f"{uuid.uuid4().hex}.onnx")
    graph.save(path, decoder.rewrite(graph))
    task = Task("generate", text.vocabulary, text, None, None, (), tuple(notes), generation)
    own_options = replace(options, max=bounds, hot=(), pad=(), override=(), state=())
    return GenerationDraft(task, decoder, path, own_options, {TOKENIZER_FILE: content, SPELLING_FILE: spelling})


def _context(graph: TaskGraph, decoder: Decoder, stated: int | None, notes: list[str]) -> int:
    """The most tokens of a prompt and its answer together."""
    if asked := decoder.bounds.get(PAST):
        if stated and asked > stated:
            notes.append(f"the context is {stated} tokens, as the files allow no more, although max gives {asked}")
        return min(asked, stated or asked)
    cache, shape = next(iter(decoder.caches.items()))
    name = min(filter(None, names_of(graph.inputs[cache], shape.index(PAST))), key=lambda name: name != PAST)
    if stated is None:
        notes.append(f"the files give no context length, so {DEFAULT_CONTEXT} tokens are assumed; max={name}:N sets it")
    elif stated > DEFAULT_CONTEXT:
        notes.append(f"the context is {DEFAULT_CONTEXT} tokens, to save memory; max={name}:{stated} gives all of it")
    return min(stated or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def _named_tokens(folder: Folder) -> dict[str, str]:
    """By the names that templates know them by."""
    files = (folder.read(name, SpecialTokens) for name in ("special_tokens_map.json", "tokenizer_config.json"))
    return {name: token for file in files for name, token in file.model_dump(exclude_none=True).items()}


def _stop_tokens(stated: list[int], last: str | None, tokenizer: Tokenizer, notes: list[str]) -> tuple[int, ...]:
    """A model that was tuned for chats may name the end of a turn only as its tokenizer's last token."""
    own = tokenizer.token_to_id(last) if last else None
    tokens = {token for token in (*stated, own) if token is not None and token >= 0}
    if not tokens:
        notes.append("the files give no eos_token_id, so only max_tokens, stop or the context ends an answer")
    return tuple(sorted(tokens))


def _sampling(config: GenerationConfig, notes: list[str]) -> Sampling:
    if config.repetition_penalty != 1:
        notes.append(f"the files ask for a repetition_penalty of {config.repetition_penalty:g}, which is not applied")
    usual = Sampling(0.0) if config.do_sample is False else Sampling(config.temperature, config.top_k, config.top_p)
    notes.append(
        f"requests default to temperature {usual.temperature:g}, top_k {usual.top_k} and top_p {usual.top_p:g}"
    )
    return usual


def _chat_template(
    folder: Folder, special: dict[str, str], tokenizer: Tokenizer, notes: list[str]
) -> ChatTemplate | None:
    if _TEMPLATE_FILE in folder:
        source = folder.content(_TEMPLATE_FILE).decode("utf-8-sig", errors="replace")
    else:
        source = folder.read("tokenizer_config.json", ChatConfig).default_template
    if len(source) > LONGEST_TEMPLATE:
        problem = f"its chat template, {quote(source)}, is over the limit of {LONGEST_TEMPLATE} characters"
    elif source:
        return ChatTemplate(source, special, tuple(filter(None, special_tokens(tokenizer).values())))
    else:
        problem = "the files have no chat template"
    notes.append(f"{problem}, so it takes prompts only at /v1/completions")
    return None
