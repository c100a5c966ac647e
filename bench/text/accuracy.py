"""Public models' answers in fp32, from text and from pictures, against the libraries that they were published for."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from bench.load.run import Run
from bench.server import Server
from bench.text import folders

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "sentence-transformers/all-mpnet-base-v2": "embed",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify",
    "microsoft/resnet-50": "pictures",
}
_QUERY = "How do I get my money back?"
_TEXTS = [
    "Refunds are paid to the original card within five days.",
    "A dull film, though the ending is not bad.",
    "",
    "  Spaces\taround,\r\nand a line's end \n",
    "Où est la gare ? Größe, naïve, ﬁn.",
    "Привет, мир. 今日は良い天気です。 مرحبا بالعالم नमस्ते",
    "🙂👍🏽 [SEP] </s> <mask> \u200b\x00",
    folders.PROSE[:300],
    folders.PROSE[:20_000],
]


def measure(run: Run) -> None:
    with run.server() as server:
        for model in run.arguments.model or MODELS:
            run.announce(model)
            folder, kind = folders.folder_for(model), MODELS.get(model, "embed")
            folders.export(run, folder, kind)
            inputs: list[Any] = [(_QUERY, text) for text in _TEXTS] if kind == "rerank" else _TEXTS
            if kind == "pictures":
                (run.folder / "photos").mkdir(exist_ok=True)
                inputs = folders.peer(run, "photos", run.folder / "photos", kind)
            (run.folder / "inputs.json").write_text(json.dumps(inputs))
            expected = folders.peer(run, "answer", folder, kind, run.folder / "inputs.json")
            folders.upload(server, folder, "fp32")
            if kind in ("embed", "rerank"):
                error = float(np.abs(np.array(_numbers(server, kind)) - expected).max())
                run.expect(error <= 1e-4, f"{'vectors' if kind == 'embed' else 'logits'} within 1e-4: {error:.1e}")
            else:
                _compare_labels(run, _labels(server, kind, inputs), expected)
            server.http.delete(f"/api/models/{folder.name}").raise_for_status()


def _post(server: Server, path: str, **how: Any) -> Any:
    return server.http.post(path, **how).raise_for_status().json()


def _numbers(server: Server, kind: str) -> list[Any]:
    if kind == "embed":
        return [item["embedding"] for item in _post(server, "/v1/embeddings", json={"input": _TEXTS})["data"]]
    ranks = _post(server, "/rerank", json={"query": _QUERY, "texts": _TEXTS, "raw_scores": True})
    return [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]


def _labels(server: Server, kind: str, inputs: list[str]) -> list[Any]:
    if kind == "pictures":
        return [_post(server, "/predict?top_k=5", content=Path(path).read_bytes()) for path in inputs]
    return list(_post(server, "/predict", json={"inputs": [[text] for text in inputs]}))


def _compare_labels(run: Run, found: list[Any], expected: list[Any]) -> None:
    pairs = [pair for rows in zip(found, expected, strict=True) for pair in zip(*rows, strict=True)]
    run.expect(all(ours["label"] == theirs["label"] for ours, theirs in pairs), "the same labels, in the same order")
    error = float(np.max([abs(ours["score"] - theirs["score"]) for ours, theirs in pairs]))
    run.expect(error <= 1e-3, f"scores within 1e-3: {error:.1e}")
