"""A text model's task: what its inputs are fed, and the stages from its tokens' vectors to one result."""

import hashlib
from typing import Any

import onnx
import safetensors.numpy
from numpy import zeros
from numpy.typing import NDArray

from service.errors import BadRequest, quote
from service.supervisor.planning_child.tasks.configuration import (
    DenseConfig,
    EncoderConfig,
    Folder,
    ModelConfig,
    Module,
    NoTask,
    PoolingConfig,
    PromptsConfig,
    TokenizerConfig,
)
from service.supervisor.planning_child.tasks.draft import Draft
from service.supervisor.planning_child.tasks.graph import TaskGraph, sizes_of
from service.supervisor.planning_child.tasks.tokenizer import load_tokenizer, template_of
from service.task import Feed, TextFormat

FEEDS: dict[str, Feed] = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "input_mask": "mask",
    "token_type_ids": "types",
    "segment_ids": "types",
    "position_ids": "positions",
}
_POOLED_INPUT = "pooling_mask"
_POOLINGS = {
    "mean": "MeanPooling",
    "cls": "FirstPooling",
    "last": "LastPooling",
    "max": "MaxPooling",
    "mean_sqrt_len_tokens": "RootMeanPooling",
    "weightedmean": "WeightedMeanPooling",
}
_ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "GELU": "Gelu"}
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POSITIONS_AFTER_PADDING = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta", "xmod")
"""These count positions from the padding token's id plus one, so the first rows of their tables are never used."""
_ASSUMED_LONGEST = 512
NO_LIMIT = 1 << 20
"""transformers writes a huge number for a length that it does not know."""


def draft_text(draft: Draft, folder: Folder) -> None:
    graph = draft.graph
    settings = folder.read("tokenizer_config.json", TokenizerConfig)
    encoder = folder.read("sentence_bert_config.json", EncoderConfig)
    usage = folder.read("config_sentence_transformers.json", PromptsConfig)
    tokenizer = load_tokenizer(folder, settings, encoder.do_lower_case)
    if others := [name for name, value in graph.inputs.items() if name not in FEEDS or len(sizes_of(value)) != 2]:
        raise NoTask(
            f"a tokenizer cannot fill the input {quote(others[0])}; give it a value with fix, or export the model "
            "with only input_ids, attention_mask, token_type_ids and position_ids, each as [batch, length]"
        )
    prompts = {name: prompt or "" for name, prompt in (usage.prompts or {}).items()}
    if usage.default_prompt_name and usage.default_prompt_name not in prompts:
        raise BadRequest(
            f"config_sentence_transformers.json has the default prompt {quote(usage.default_prompt_name)}, "
            f"but its prompts are {quote(list(prompts))}; correct it"
        )
    _add_stages(draft, folder, usage.model_type == "CrossEncoder", any(prompts.values()))
    has_types = draft.config.type_vocab_size != 1
    pad_id = tokenizer.token_to_id(settings.pad_token) if settings.pad_token else None
    draft.tokenizer = tokenizer.to_str().encode()
    draft.text = TextFormat(
        tokenizer_digest=hashlib.sha256(draft.tokenizer).hexdigest(),
        vocabulary=tokenizer.get_vocab_size(),
        single=template_of(tokenizer, 1, has_types),
        pair=template_of(tokenizer, 2, has_types),
        pad_id=max(draft.config.pad_token_id or 0, 0) if pad_id is None else pad_id,
        longest=_longest(draft.config, settings, encoder, draft.notes),
        truncation_side=settings.truncation_side,
        feeds={name: FEEDS.get(name, "pooled") for name in graph.inputs},
        prompts=prompts,
        default_prompt=prompts.get(usage.default_prompt_name or "", ""),
        first_position=_first_position(draft.config),
    )


def _first_position(config: ModelConfig) -> int:
    if config.model_type not in _POSITIONS_AFTER_PADDING:
        return 0
    return 1 + (1 if config.pad_token_id is None else config.pad_token_id)


def _longest(config: ModelConfig, settings: TokenizerConfig, encoder: EncoderConfig, notes: list[str]) -> int:
    positions = config.max_position_embeddings and config.max_position_embeddings - _first_position(config)
    stated = (encoder.max_seq_length or settings.model_max_length, positions)
    if limits := [int(limit) for limit in stated if limit and 0 < limit < NO_LIMIT]:
        return min(limits)
    notes.append(
        f"the files give no longest input, so {_ASSUMED_LONGEST} tokens are assumed; "
        "model_max_length in tokenizer_config.json sets it"
    )
    return _ASSUMED_LONGEST


def _add_stages(draft: Draft, folder: Folder, cross_encoder: bool, has_prompts: bool) -> None:
    """The graph's outputs say more than `config.json`, which names the head that a model was trained with."""
    graph, options = draft.graph, draft.options
    modules = folder.read("modules.json", list[Module])
    if not modules and "1_Pooling/config.json" in folder:
        modules = [Module(type="Pooling", path="1_Pooling")]
    pools = options.pooling != "auto" or any(module.kind == "Pooling" for module in modules)
    # Where the graph already has sentence-transformers' later layers, their weights need not be uploaded again.
    layers = any(module.kind not in ("Transformer", "Pooling", "Normalize") for module in modules)
    ranks = {name: len(sizes_of(value)) for name, value in graph.outputs.items()}
    unnamed = [name for name in ranks if ranks[name] == 3 and "logits" not in name]
    tokens = next((name for name in (*_TOKEN_OUTPUTS, *unnamed) if name in ranks), None)
    rows = [name for name in ranks if ranks[name] in (0, 2)]
    classifier = any(name.endswith("SequenceClassification") for name in draft.config.architectures or ())
    scores = options.task in ("rerank", "classify") or (
        options.task == "auto" and (cross_encoder or (not pools and ("logits" in rows or (classifier and not tokens))))
    )
    draft.embeds = not scores
    if scores and not (tokens and any(module.kind == "Dense" for module in modules)):
        if not (candidates := [name for name in rows if name not in ("pooler_output", "sentence_embedding")]):
            raise NoTask(
                f"none of the outputs {quote(list(ranks))} is logits as [batch, labels]; export the model with its "
                "classification head, or use task=embed"
            )
        draft.result = graph.add("Float", "logits" if "logits" in candidates else candidates[0])
    elif tokens and ("sentence_embedding" not in ranks or options.pooling != "auto" or (pools and not layers)):
        _add_modules(draft, folder, modules, graph.add("Float", tokens), has_prompts)
    elif pooled := [name for name in ("sentence_embedding", *rows) if name in ranks and name != "logits"]:
        draft.result = graph.add("Float", pooled[0])
        draft.notes.append(f"the output {quote(pooled[0])} is taken as the vector, so no pooling is added")
    else:
        raise NoTask(
            f"none of the outputs {quote(list(ranks))} is a vector for each token, or scores for a whole text; "
            "export the model for feature-extraction or text-classification"
        )
    if options.pooling != "auto" and draft.pooling is None:
        raise NoTask(f"pooling is {options.pooling}, but the model's result is not pooled from its tokens; drop it")


def _add_modules(draft: Draft, folder: Folder, modules: list[Module], tokens: str, has_prompts: bool) -> None:
    """Pooling, and what sentence-transformers runs after it."""
    graph = draft.graph
    stages = [module for module in modules if module.kind not in ("Transformer", "Dropout")]
    pooling = PoolingConfig()
    if stages and stages[0].kind == "Pooling":
        pooling = folder.read(f"{stages.pop(0).path}/config.json", PoolingConfig, draft.options.pooling == "auto")
    elif any(module.kind == "Pooling" for module in stages):
        raise NoTask(f"modules.json has {quote(stages[0].type)} before its pooling; export the whole model to ONNX")
    modes: list[str] = pooling.modes if draft.options.pooling == "auto" else [draft.options.pooling]
    if not modes:
        modes = ["mean"]
        draft.notes.append("the files do not say how tokens are pooled, so mean is assumed; the option pooling sets it")
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise NoTask(f"the files ask for the pooling {quote(unknown[0])}; choose another with the option pooling")
    draft.pooling = "+".join(modes)
    vector = _pool(graph, tokens, modes, has_prompts and not pooling.include_prompt)
    # Each request chooses whether the result is normalised.
    while stages and stages[-1].kind == "Normalize":
        stages.pop()
    for module in stages:
        vector = _add_module(graph, folder, module, vector)
    draft.result = vector


def _pool(graph: TaskGraph, tokens: str, modes: list[str], skips_prompt: bool) -> str:
    mask = pooled = next((name for name in graph.inputs if FEEDS[name] == "mask"), "") or graph.add("Ones", "input_ids")
    stages = _POOLINGS
    if skips_prompt:
        pooled, stages = _POOLED_INPUT, stages | {"cls": "FirstAfterPromptPooling"}
        graph.add_input(pooled, onnx.TensorProto.INT32, like="input_ids")
    vector, *others = (graph.add(stages[mode], tokens, mask, pooled) for mode in modes)
    for other in others:
        vector = graph.add("Join", vector, other)
    return vector


def _add_module(graph: TaskGraph, folder: Folder, module: Module, vector: str) -> str:
    if module.kind == "Normalize":
        return graph.add("Normalize", vector)
    if module.kind == "LayerNorm":
        weights = _weights(folder, module, "norm.weight", "norm.bias")
        return graph.add("LayerNorm", vector, weights["norm.weight"], weights["norm.bias"])
    if module.kind != "Dense":
        raise NoTask(f"modules.json has the stage {quote(module.type)}, which is not built in; export it to ONNX too")
    config = folder.read(f"{module.path}/config.json", DenseConfig, required=True)
    activation = _ACTIVATIONS.get(config.activation_function.rpartition(".")[2])
    if activation is None:
        raise NoTask(
            f"{quote(module.path)} has the activation {quote(config.activation_function)}, and those built in are "
            f"{', '.join(_ACTIVATIONS)}; export the whole model to ONNX"
        )
    weights = _weights(folder, module, "linear.weight")
    no_bias = zeros(weights["linear.weight"].shape[:1])
    product = graph.add("Dense", vector, weights["linear.weight"], weights.get("linear.bias", no_bias))
    result = graph.add(activation, product)
    if not config.use_residual:
        return result
    if "residual.weight" in weights:
        vector = graph.add("Dense", vector, weights["residual.weight"], no_bias)
    return graph.add("Add", result, vector)


def _weights(folder: Folder, module: Module, *needed: str) -> dict[str, NDArray[Any]]:
    name = f"{module.path}/model.safetensors"
    if name not in folder:
        raise NoTask(
            f"the upload has no {quote(name)}, and a pickle is never read; send that file, which "
            "sentence-transformers writes with SentenceTransformer(FOLDER).save(FOLDER)"
        )
    try:
        weights = safetensors.numpy.load(folder.content(name))
    except (safetensors.SafetensorError, KeyError) as error:
        raise BadRequest(f"{quote(name)} cannot be read ({quote(str(error))}); save it in float32") from None
    if missing := [key for key in needed if key not in weights]:
        raise BadRequest(f"{quote(name)} has no {quote(missing[0])}; send the file that belongs to this stage")
    return weights
