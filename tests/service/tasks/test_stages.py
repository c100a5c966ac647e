"""What is read from a model's files, and the stages that it adds. These run in the interpreter."""

import asyncio
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import planner
from gpu_runtime import Answer
from service.catalog import ServedTask
from service.errors import BadRequest, Unsupported
from service.frontend.tasks import runner, submission
from service.frontend.tasks.tokenizing import Rows
from service.model_files.files import companions
from service.model_files.hub_layout import read_companions
from service.supervisor.planning_child.tasks.planning import plan_with_task
from service.task import RAW, SCALED
from tests.service.tasks import folders
from tests.service.tasks.folders import WIDTH, module, unit

TEXTS = ["the cat sat on the mat", "dogs"]
TOKENS = folders.run_alone(folders.encoder(), TEXTS)
POOLINGS = {
    "mean": lambda tokens: tokens.mean(0),
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
}


@pytest.fixture
def plan(tmp_path):
    def plan_folder(files, **options):
        folders.write(tmp_path, {name: content for name, content in files.items() if content is not None})
        given = companions(read_companions(tmp_path))
        return plan_with_task(next(tmp_path.rglob("model.onnx")), given, planner.Options(**options), planner.Target())

    return plan_folder


def run(planned, skipped=0):
    """Both texts in one padded batch."""
    rows = [folders.tensors(text) for text in TEXTS]
    inputs = {name: np.array([np.pad(row[name][0], (0, 9 - row[name].size)) for row in rows]) for name in rows[0]}
    if skipped:
        inputs["pooling_mask"] = (inputs["attention_mask"] * (np.arange(9) >= skipped)).astype(np.int32)
    return planner.interpret(planned.model, planned.options, inputs)


@pytest.mark.parametrize("skipped", [0, 2])
def test_every_pooling_with_and_without_the_prompt(plan, skipped):
    modes = [mode for mode in POOLINGS if not (skipped and mode == "weightedmean")]
    config = {"pooling_mode": modes, "include_prompt": not skipped}
    _, planned = plan(folders.embedder_files() | {"1_Pooling/config.json": config})
    expected = np.array([np.concatenate([POOLINGS[mode](tokens[skipped:]) for mode in modes]) for tokens in TOKENS])
    outputs = run(planned, skipped)
    assert_allclose(outputs[RAW], expected, atol=1e-5)
    assert_allclose(outputs[SCALED], unit(expected), atol=1e-5)
    assert planned.task.notes == ()


def test_dense_layers_and_the_pooling_option(plan):
    weight, bias = np.random.default_rng(0).normal(size=(5, WIDTH)).astype("f4"), np.ones(5, "f4")
    files = {
        "modules.json": [module("Transformer", ""), module("Pooling", "1_Pooling"), module("Dense", "2_Dense")],
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "2_Dense/model.safetensors": safetensors.numpy.save({"linear.weight": weight, "linear.bias": bias}),
        "sentence_bert_config.json": {"max_seq_length": 12},
    }
    _, planned = plan(folders.embedder_files() | files, pooling="cls")
    assert_allclose(run(planned)[RAW], [np.tanh(weight @ tokens[0] + bias) for tokens in TOKENS], atol=1e-5)
    assert (planned.task.width, planned.task.text.longest) == (5, 12)


def test_what_was_assumed_is_said(plan):
    vocabulary = "\r\n".join(folders.VOCABULARY).encode("utf-8-sig")
    _, planned = plan({"model.onnx": folders.encoder(), "vocab.txt": vocabulary})
    assert (planned.task.kind, planned.task.text.longest) == ("embed", 32)
    notes = " ".join(planned.task.notes)
    assert all(words in notes for words in ("mean is assumed", "no longest input", "cut at 32", "suggest embed"))
    assert planned.task.text.pair.special_ids == ((2,), (3,), (3,))


@pytest.mark.parametrize(("claimed", "positions", "longest"), [(24, 32, 24), (4000, 4096, 4000), (4000, 300, 300)])
def test_the_longest_input_is_what_the_files_and_the_graph_allow(plan, claimed, positions, longest):
    files = {"onnx/model.onnx": folders.encoder(positions=positions), "config.json": {}}
    own, planned = plan(folders.embedder_files() | files | {"tokenizer_config.json": {"model_max_length": claimed}})
    assert planned.task.text.longest == longest
    assert planned.compiled.plan.packing.most_tokens >= longest
    assert (planned.compiled.plan.symbols == own.plan.symbols) == (longest != 4000)


def test_settings_that_are_null_or_infinite(plan):
    settings = {"model_max_length": float("inf"), "do_lower_case": None, "truncation_side": None}
    _, planned = plan(folders.embedder_files() | {"tokenizer_config.json": settings})
    assert (planned.task.text.longest, planned.task.text.truncation_side) == (32, "right")


@pytest.mark.parametrize(("labels", "score"), [("abc", lambda x: x), ("a", lambda x: 1 / (1 + np.exp(-x)))])
def test_a_regression_keeps_its_values_unless_it_reranks(plan, labels, score):
    files = folders.text_files(labels)
    files["config.json"]["problem_type"] = "regression"
    logits = np.array(folders.run_alone(folders.encoder(len(labels)), TEXTS))
    assert_allclose(run(plan(files)[1])[SCALED], score(logits), atol=1e-5)


@pytest.mark.parametrize(("family", "first"), [("bert", 0), ("roberta", 2)])
def test_positions_count_as_in_the_models_family(plan, tmp_path, family, first):
    model = onnx.load_from_string(folders.encoder())
    model.graph.input.add().CopyFrom(model.graph.input[0])
    model.graph.input[-1].name = "position_ids"
    model.graph.node[1].CopyFrom(onnx.helper.make_node("Gather", ["position_table", "position_ids"], ["places"]))
    files = {"onnx/model.onnx": model.SerializeToString(), "config.json": {"model_type": family, "pad_token_id": 1}}
    _, planned = plan(folders.embedder_files() | files)
    sent = {}

    async def infer_packed(key, plan, inputs, lengths, outputs):
        sent.update(inputs)
        return Answer({RAW: np.zeros((2, WIDTH))}, *[0] * 7)

    rows = Rows(np.array([2, 6, 3, 2, 3]), np.zeros(5, np.int8), np.array([3, 2]))
    served = ServedTask(planned.task, "key", planned.compiled.plan, tmp_path)
    asyncio.run(submission.run_rows(SimpleNamespace(infer_packed=infer_packed), served, rows, 0, RAW))
    assert (sent["position_ids"] - first).tolist() == [0, 1, 2, 0, 1]


def test_a_long_query_is_not_tokenized_again_for_each_document():
    query = "cat " * 100_000
    assert len(list(runner._parts([(query, str(number)) for number in range(2048)]))) <= 9
    assert len(list(runner._parts([(query + str(number), "dog") for number in range(20)]))) == 20


def test_a_stage_is_never_imported(plan):
    files = folders.embedder_files() | {"modules.json": [module("Pooling", "1_Pooling"), {"type": "os.abort"}]}
    compiled, planned = plan(files)
    assert planned is None
    assert "only tensors" in compiled.plan.notes[-1]
    with pytest.raises(Unsupported, match=r"'os\.abort', which is not built in"):
        plan(files, task="embed")


@pytest.mark.parametrize(
    ("changes", "options", "error", "words"),
    [
        ({"tokenizer.json": b"version https://git-lfs"}, {}, BadRequest, "git lfs pull"),
        ({"tokenizer.json": {"model": 1}}, {}, BadRequest, "not a working tokenizer"),
        ({"config.json": b"{"}, {}, BadRequest, "'config.json' is not valid JSON"),
        ({"sentence_bert_config.json": {"max_seq_length": "long"}}, {}, BadRequest, "max_seq_length"),
        ({"1_Pooling/config.json": None}, {}, BadRequest, "filename=1_Pooling/config.json"),
        ({"tokenizer.json": None}, {"task": "embed"}, Unsupported, "no tokenizer.json"),
        ({}, {"task": "rerank"}, Unsupported, "classification head"),
        ({}, {"task": "generate"}, Unsupported, "text-generation-with-past"),
    ],
)
def test_refusals(plan, changes, options, error, words):
    with pytest.raises(error, match=words):
        plan(folders.embedder_files() | changes, **options)
