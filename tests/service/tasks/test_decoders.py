"""What is read from a decoder's files, and the graph that is made of it. These run in the interpreter."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import planner
from bench import tiny_decoder
from bench.generation import llama
from service.errors import BadRequest, Unsupported
from service.model_files.files import companions
from service.model_files.hub_layout import choose_model, read_companions
from service.supervisor.models.continuation import Continuation
from service.supervisor.planning_child.sampling import make_continuation
from service.supervisor.planning_child.tasks.configuration import Folder
from service.supervisor.planning_child.tasks.generation import draft_generation
from service.supervisor.planning_child.tasks.graph import TaskGraph
from service.supervisor.planning_child.tasks.planning import plan_with_task
from service.task import Sampling
from tests.service.tasks import folders

PROMPT, END = [5, 80, 17, 200], tiny_decoder.tokenizer().token_to_id(tiny_decoder.END)
CACHES = ("past_key_values.0.key", "past_key_values.0.value")


@pytest.fixture
def given(tmp_path):
    def write(changes=None, **options):
        files = tiny_decoder.files() | (changes or {})
        folders.write(tmp_path, {name: content for name, content in files.items() if content is not None})
        return tmp_path / "model.onnx", companions(read_companions(tmp_path)), planner.Options(**options)

    return write


@pytest.fixture
def draft(given):
    def make(changes=None, **options):
        model, files, options = given(changes, **options)
        return draft_generation(TaskGraph(model, options), model, Folder(files), options)

    return make


def greedy(draft, count):
    """Through the task's graph, which gets as much of the prompt at once as it takes."""
    caches, size = dict.fromkeys(CACHES, np.zeros((1, 2, 0, 16), "f4")), draft.options.max.get("sequence_length", 99)
    waiting, made = PROMPT, []
    while len(made) < count:
        inputs = {"input_ids": np.array([waiting[:size]])} | caches | Sampling(0).inputs()
        outputs = planner.interpret(draft.model, draft.options, inputs)
        caches = {name: outputs[name.replace("past_key_values", "present")] for name in CACHES}
        if not (waiting := waiting[size:]):
            waiting = outputs["token"].tolist()
            made += waiting
    return made


def without_positions():
    model = tiny_decoder.model()
    del model.graph.input[2]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2**62]), "far"))
    nodes = [
        helper.make_node("CumSum", ["attention_mask", "one"], ["counted"], exclusive=1),
        helper.make_node("Shape", [CACHES[0]], ["first"], start=2, end=3),
        helper.make_node("Slice", ["counted", "first", "far", "second"], ["position_ids"]),
    ]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    return model


def merged(causal=True):
    """One If, as optimum joins the graphs with and without a cache."""
    model = tiny_decoder.model()
    sides = {
        side: helper.make_graph(model.graph.node, side, [], model.graph.output)
        for side in ("then_branch", "else_branch")
    }
    if not causal:
        next(node for node in sides["then_branch"].node if node.op_type == "And").input[0] = "unpadded"
    del model.graph.node[:]
    model.graph.node.append(helper.make_node("If", ["use_cache_branch"], [v.name for v in model.graph.output], **sides))
    model.graph.input.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    return model


@pytest.mark.parametrize(
    ("export", "one_at_a_time"),
    [(tiny_decoder.model, False), (without_positions, False), (merged, False), (lambda: merged(causal=False), True)],
)
def test_each_export_gives_onnxruntimes_tokens(draft, export, one_at_a_time):
    made = draft({"model.onnx": export().SerializeToString()})
    assert greedy(made, 3) == tiny_decoder.Reference().tokens(PROMPT, 3)
    assert (made.options.max.get("sequence_length") == 1) == one_at_a_time
    assert any("one token at a time" in note for note in made.task.notes) == one_at_a_time


def test_the_plan_keeps_its_cache_in_place_and_makes_one_row_of_logits(given):
    model, files, options = given(max={"attention_mask.1": 100})
    own, planned = plan_with_task(model, files, options, planner.Target())
    plan = planned.compiled.plan
    assert (planned.task.kind, planned.task.text.longest, plan.state.most_positions) == ("generate", 100, 100)
    assert plan.state.caches
    assert [port.name for port in plan.outputs] == ["token"]
    assert [port.name for port in own.plan.outputs] == ["logits", "present.0.key", "present.0.value"]
    (product,) = (tensor for tensor in plan.general.tensors if tensor.name == "product")
    assert product.shape == ("batch_size", 1, planned.task.width)

    trial = make_continuation(planned.decoder, plan)
    assert [best for best, *_ in trial.choices] == tiny_decoder.Reference().tokens(trial.prompt, 2)


def test_a_file_in_halves_keeps_its_caches_in_place(tmp_path):
    folder = llama.write(tmp_path / "llama", llama.SIZES["tiny"]._replace(layers=1), "fp16")
    files = companions(read_companions(folder))
    plan = plan_with_task(folder / "model.onnx", files, planner.Options(), planner.Target())[1].compiled.plan
    assert {tensor.dtype for tensor in plan.general.tensors if tensor.memory == "state"} == {"float16"}
    assert len(plan.state.caches) == 2


def test_the_check_allows_a_near_tie_and_nothing_else():
    trial = Continuation([1], [[7, 9], [3]])
    trial.compare([7, 3], "fp32")
    trial.compare([9, 100], "fp32")  # After another token, the interpreter's next one says nothing.
    for wrong in ([8, 3], [7, 9]):
        with pytest.raises(Unsupported, match="no near tie; upload it with precision=fp32"):
            trial.compare(wrong, "fp16")


def test_onnxruntime_genais_files(draft):
    model = tiny_decoder.model()
    for value in model.graph.input[3:]:
        value.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    config = {
        "model": {"context_length": 300, "eos_token_id": [4, 9], "decoder": {"head_size": 16}},
        "search": {"do_sample": False, "top_k": 50},
    }
    absent = dict.fromkeys(("config.json", "generation_config.json"))
    made = draft({"model.onnx": model.SerializeToString(), "genai_config.json": config} | absent)
    generation = made.task.generation
    assert (made.task.text.longest, generation.stop_tokens, generation.sampling) == (300, (4, 9, END), Sampling(0))
    assert greedy(made, 2) == tiny_decoder.Reference().tokens(PROMPT, 2)


@pytest.mark.parametrize(
    ("config", "bounds", "context", "words"),
    [
        ({"n_positions": 64}, {}, 64, None),
        ({"max_position_embeddings": 8192}, {}, 2048, "max=past_sequence_length:8192 gives all"),
        ({"max_position_embeddings": 8192}, {"past_sequence_length": 4096}, 4096, None),
        ({"n_positions": 64}, {"past_key_values.0.key.2": 99}, 64, "the files allow no more"),
        ({}, {}, 2048, "2048 tokens are assumed"),
    ],
)
def test_the_context(draft, config, bounds, context, words):
    task = draft({"config.json": config}, max=bounds).task
    assert task.text.longest == context
    assert [words in note for note in task.notes if "context" in note] == ([True] if words else [])


def test_defaults_and_templates(draft):
    usage = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    settings = {"chat_template": named, "bos_token": {"content": tiny_decoder.START}}
    task = draft({"generation_config.json": usage, "tokenizer_config.json": settings}).task
    assert task.generation.sampling == Sampling(0.6, 20, 0.9)
    assert (task.generation.chat.source, task.generation.chat.special_tokens) == ("usual", {"bos_token": "<|start|>"})
    assert all(words in " ".join(task.notes) for words in ("repetition_penalty of 1.1", "no eos_token_id"))
    assert draft({"chat_template.jinja": b"own"}).task.generation.chat.source == "own"
    task = draft({"chat_template.jinja": b"x" * 200_000}).task
    assert task.generation.chat is None
    assert "over the limit" in task.notes[-1]


@pytest.mark.parametrize(
    ("changes", "refusal", "words"),
    [
        ({"generation_config.json": b"{"}, BadRequest, "not valid JSON"),
        ({"generation_config.json": json.dumps({"top_p": 7}).encode()}, BadRequest, "top_p"),
        ({"tokenizer.json": None}, Unsupported, "no tokenizer.json"),
    ],
)
def test_a_decoder_that_cannot_generate_still_takes_tensors(given, changes, refusal, words):
    own, planned = plan_with_task(*given(changes), planner.Target())
    assert planned is None
    assert words in own.plan.notes[-1]
    with pytest.raises(refusal, match=words):
        plan_with_task(*given(changes, task="generate"), planner.Target())


def test_an_older_export_is_found_by_its_merged_file():
    names = [f"onnx/decoder_{kind}.onnx" for kind in ("model", "model_merged", "with_past_model")]
    assert choose_model(names, None) == names[1]
    with pytest.raises(BadRequest, match="several ONNX files"):
        choose_model([*names, "onnx/encoder_model.onnx"], None)
