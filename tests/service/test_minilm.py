"""A real model, uploaded from the hub with no options, and called with Triton's client and with text."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.http
from huggingface_hub import hf_hub_download
from tokenizers import BertWordPieceTokenizer

from service.cli import main


@pytest.fixture(scope="module")
def minilm():
    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"Xenova/all-MiniLM-L6-v2 could not be downloaded: {error}")


def test_fifty_shapes_neither_compile_nor_allocate(minilm, start):
    server = start()
    assert main(["upload", "hf:Xenova/all-MiniLM-L6-v2", "--name", "minilm", "--url", server.url]) == 0
    assert server.get("/api/models")[0]["versions"][0]["bounds"]["sequence_length"] == 512
    client = tritonclient.http.InferenceServerClient(server.address)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Others would spin while the server works.
    reference = onnxruntime.InferenceSession(minilm, options)
    random = np.random.default_rng(0)
    shapes = [(1 + position % 5, length) for position, length in enumerate(range(1, 96, 2))] + [(1, 512), (17, 12)]
    assert len(set(shapes)) == 50

    def infer(tensors):
        inputs = [
            tritonclient.http.InferInput(name, t.shape, "INT64").set_data_from_numpy(t) for name, t in tensors.items()
        ]
        return client.infer("minilm", inputs).as_numpy("last_hidden_state")

    before = server.worker()
    for batch, length in shapes:
        mask = (np.arange(length) < random.integers(1, length + 1, (batch, 1))).astype(np.int64)
        ids = random.integers(1000, 30522, (batch, length)) * mask
        tensors = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (expected,) = reference.run(None, tensors)
        assert np.linalg.norm(infer(tensors) - expected) / np.linalg.norm(expected) < 1e-4, (batch, length)
    texts = ["Où est la gare ?", "", "A sentence of some more words, 今日."]
    vectors = server.http.post("/embed", json={"inputs": texts, "normalize": False}).json()
    tokenizer = BertWordPieceTokenizer(str(minilm.parents[1] / "vocab.txt"))
    for text, vector in zip(texts, vectors, strict=True):
        row = np.array([tokenizer.encode(text).ids])
        (tokens,) = reference.run(None, {"input_ids": row, "attention_mask": row * 0 + 1, "token_type_ids": row * 0})
        np.testing.assert_allclose(vector, tokens[0].mean(0), atol=1e-4)
    after = server.worker()
    assert (after["compilations"], after["allocations"]) == (before["compilations"], before["allocations"])

    with pytest.raises(tritonclient.http.InferenceServerException, match=r"\[400\]"):
        infer(tensors | {"input_ids": np.full_like(ids, 30522)})

    operation = server.get("/openapi.json")["paths"]["/v2/models/{name}/infer"]["post"]
    (name,) = operation["parameters"][0]["schema"]["examples"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    assert server.http.post(f"/v2/models/{name}/infer", json=example).json()["outputs"][0]["shape"] == [1, 4, 384]
