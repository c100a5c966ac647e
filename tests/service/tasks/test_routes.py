"""Texts and pictures through a real server, with the clients that applications use."""

import base64
import io
import json

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from numpy.testing import assert_allclose
from PIL import Image

from tests.service.support import together
from tests.service.tasks import folders
from tests.service.tasks.folders import LONGEST, TEXTS, unit, vectors

QUERY = "Lima, Peru?"


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def close(found, expected, tolerance=1e-5):
    assert_allclose(found, expected, rtol=0, atol=tolerance)


def relevance(texts, query=QUERY):
    return 1 / (1 + np.exp(-np.ravel(folders.run_alone(folders.encoder(1), [(query, text) for text in texts]))))


def moods(item):
    (logits,) = folders.run_alone(folders.encoder(3), [item])
    return dict(zip(["sad", "calm", "glad"], folders.softmax(logits), strict=True))


def check_labels(answer, expected, tolerance=1e-5):
    assert [entry["label"] for entry in answer] == sorted(expected, key=expected.get, reverse=True)
    close([entry["score"] for entry in answer], sorted(expected.values(), reverse=True), tolerance)


def photo(size=(60, 40)):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, 2)


def saved(picture, kind="PNG", **how):
    picture.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def test_openai(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    for how in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="vectors", input=TEXTS, **how)
        close([item.embedding for item in answer.data], unit(vectors(TEXTS)))
        assert [item.index for item in answer.data] == list(range(len(TEXTS)))
        assert answer.usage.total_tokens == sum(folders.tensors(text)["input_ids"].size for text in TEXTS)
    short = client.embeddings.create(model="someone/vectors:1", input="cat", dimensions=5)
    close([short.data[0].embedding], unit(vectors(["cat"])[:, :5]))
    assert [model.id for model in client.models.list()] == ["compass", "moods", "ranker", "vectors"]
    assert client.models.retrieve("vectors").created > 10**9
    with pytest.raises(openai.NotFoundError, match=r"those that embed texts are \[.?'vectors"):
        client.embeddings.create(model="text-embedding-3-small", input="cat")


def test_langchain(server):
    embeddings = OpenAIEmbeddings(
        model="vectors", base_url=f"{server.url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    close(embeddings.embed_documents(TEXTS), unit(vectors(TEXTS)))
    close([embeddings.embed_query("cat")], unit(vectors(["cat"])))


def test_only_the_models_own_token_ids_are_embedded(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    ids = [token["id"] for token in post(server, "/tokenize", model="vectors", inputs="the cats")[0]]
    close([client.embeddings.create(model="vectors", input=ids).data[0].embedding], unit(vectors(["the cats"])))
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="vectors", input=[ids, ids[1:-1]])


def test_cohere(server):
    expected = relevance(TEXTS)
    best = np.argsort(-expected).tolist()
    answer = cohere.ClientV2("unused", base_url=server.url).rerank(
        model="ranker", query=QUERY, documents=TEXTS, top_n=3
    )
    assert [result.index for result in answer.results] == best[:3]
    close([result.relevance_score for result in answer.results], expected[best[:3]])
    first = cohere.Client("unused", base_url=server.url)
    answer = first.rerank(query=QUERY, documents=[{"text": text} for text in TEXTS], return_documents=True)
    assert [result.document.text for result in answer.results] == [TEXTS[index] for index in best]
    cut = post(server, "/v2/rerank", query=QUERY, documents=["the cat sat"], max_tokens_per_doc=2)
    close(cut["results"][0]["relevance_score"], relevance(["the cat"]))
    end = {"max_tokens_per_doc": 2, "truncation_direction": "left"}
    cut = post(server, "/v2/rerank", query=QUERY, documents=["dog " * 1000 + "the cat"], **end)
    close(cut["results"][0]["relevance_score"], relevance(["the cat"]))
    with pytest.raises(cohere.BadRequestError, match="does not rerank"):
        first.rerank(model="vectors", query=QUERY, documents=TEXTS)


def test_huggingface_hub(server):
    for url in (f"{server.url}/embed", f"{server.url}?model=vectors"):
        close(InferenceClient(url).feature_extraction(TEXTS), unit(vectors(TEXTS)))
    how = {"normalize": False, "prompt_name": "query", "truncation_direction": "left"}
    found = InferenceClient(f"{server.url}/embed").feature_extraction(TEXTS, **how)
    close(found, vectors([f"query: {text}" for text in TEXTS], "left"))
    client = InferenceClient(f"{server.url}/predict")
    check_labels(client.text_classification("cat"), moods("cat"))
    assert len(client.text_classification("cat", top_k=2)) == 2
    for how in ({}, {"top_k": 4}, {"function_to_apply": "softmax"}):
        check_labels(client.image_classification(saved(photo()), **how), folders.picture_scores(photo()), 1e-3)
    assert InferenceClient(server.url, provider="hf-inference").health_check()


def test_rerank_and_predict(server):
    for query in (QUERY, "dog " * 11, "dog " * 50):
        ranks = post(server, "/rerank", query=query, texts=TEXTS, return_text=True)
        assert sorted(ranks, key=lambda rank: -rank["score"]) == ranks
        close([rank["score"] for rank in ranks], relevance([rank["text"] for rank in ranks], query))
    (raw,) = post(server, "/rerank", query=QUERY, texts=["cat"], raw_scores=True)
    close(1 / (1 + np.exp(-raw["score"])), relevance(["cat"]))
    check_labels(post(server, "/predict", inputs="cat"), moods("cat"))
    check_labels(post(server, "/predict", inputs=["cat", "dog"]), moods(("cat", "dog")))
    alone, pair = post(server, "/predict", inputs=[["cat"], ["cat", "dog"]])
    check_labels(alone, moods("cat"))
    check_labels(pair, moods(("cat", "dog")))


def test_tokenize_and_info(server):
    (tokens,) = post(server, "/tokenize?model=vectors", inputs="猫 Cats")
    assert [(t["text"], t["special"], t["start"], t["stop"]) for t in tokens] == [
        ("[CLS]", True, None, None),
        ("猫", False, 0, 3),
        ("Cat", False, 4, 7),
        ("s", False, 7, 8),
        ("[SEP]", True, None, None),
    ]
    info = server.get("/info?model=vectors")
    assert (info["max_input_length"], info["model_type"]["embedding"]["pooling"]) == (LONGEST, "mean")
    assert server.get("/info?model=moods")["model_type"]["classifier"]["label2id"]["glad"] == 2


def test_a_full_call_is_counted_and_neither_compiles_nor_allocates(server):
    random = np.random.default_rng(0)
    distinct = [" ".join(random.choice(folders.WORDS[:9], length)) for length in range(32)]
    chosen = random.integers(0, 32, 2048)
    before, rows = server.worker(), server.stats("vectors")["inference_count"]
    close(post(server, "/embed", inputs=[distinct[n] for n in chosen]), unit(vectors(distinct))[chosen])
    assert all(server.worker()[count] == before[count] for count in ("compilations", "allocations"))
    assert server.stats("vectors")["inference_count"] == rows + 2048
    assert f'nv_inference_count{{model="vectors",version="1"}} {rows + 2048}.0' in server.http.get("/metrics").text


def test_the_files_own_tensors_stay_under_v2_and_share_the_weights(server):
    (expected,) = folders.run_alone(folders.encoder(), ["the cat"])
    close(server.infer("vectors", folders.tensors("the cat"))["last_hidden_state"][0], expected)
    versions = [version for model in server.get("/api/models") for version in model["versions"]]
    assert [version["task"] for version in versions] == ["classify", "classify", "rerank", "embed"]
    assert server.get("/api/models/vectors/plan?task=true")["packing"]
    assert server.worker()["persistent_bytes"] == sum(version["memory"]["persistent"] for version in versions)
    assert "ReduceL2" in server.http.get("/api/models/vectors/plan?task=true").text
    assert "ReduceL2" not in server.http.get("/api/models/vectors/plan").text


def test_bodies_as_people_save_them(server):
    text = json.dumps(
        {"inputs": "猫", "truncate": None, "truncation_direction": "Right", "user": 1}, ensure_ascii=False
    )
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        close(server.http.post("/embed", content=text.encode(encoding)).json(), unit(vectors(["猫"])))
    close(post(server, "/embed", inputs="the cat " * 500_000), unit(vectors(["the cat " * 20])))


def test_pictures_as_people_save_them(server):
    upright, exif = photo(), Image.Exif()
    exif[0x0112] = 6
    grey, clear = upright.convert("L"), upright.convert("RGBA")
    clear.putalpha(grey)
    lossy = [saved(upright, "JPEG"), saved(upright.convert("CMYK"), "JPEG"), saved(upright.quantize(), transparency=0)]
    cases = [(content, Image.open(io.BytesIO(content))) for content in lossy]
    cases += [
        (saved(upright, "WEBP", lossless=True), upright),
        (saved(upright.rotate(90, expand=True), exif=exif), upright),
        (saved(clear), upright),
        (saved(grey), grey),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        *((saved(photo(size)), photo(size)) for size in [(1, 1), (3, 500), (301, 499), (2000, 1500), (1, 50_000)]),
    ]
    for content, picture in cases:
        expected = folders.picture_scores(picture.convert("RGB"))
        check_labels(
            server.http.post("/predict", content=content).json(), expected, 1e-5 if picture.height < 50_000 else 1e-2
        )
    assert len(server.http.post("/predict?top_k=1", content=saved(upright)).json()) == 1
    url = f"data:image/png;base64,{base64.b64encode(saved(upright)).decode()}"
    for inputs in (url, [url]):
        check_labels(post(server, "/predict", inputs=inputs), folders.picture_scores(upright), 1e-3)
    best = server.http.post("/predict?raw_scores=true", content=saved(upright)).json()[:2]
    assert post(server, "/predict?top_k=2&raw_scores=true", inputs=url) == best
    form = server.http.post("/predict", files={"file": saved(upright)})
    assert (form.status_code, "--data-binary" in form.json()["error"]) == (400, True)


BAD = [
    ("/v1/embeddings", {}, 400, "input is missing"),
    ("/v1/embeddings", {"input": []}, 400, "at least 1"),
    ("/v1/embeddings", {"input": ["a", None]}, 400, "input[1] is None"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, 413, "2048"),
    ("/v1/embeddings", {"input": "a", "dimensions": 17}, 400, "have 16"),
    ("/v1/embeddings", {"input": "a", "model": "vectors:7"}, 404, "no version '7'"),
    ("/v1/embeddings", {"input": [[2, 10**30, 3]]}, 400, "input"),
    ("/v1/embeddings", b'{"input": "\\ud83d"}', 400, "surrogate"),
    ("/v1/chat", {}, 404, "/docs"),
    ("/embed", b"a cat", 400, "not valid JSON"),
    ("/embed", '{"inputs": "café"}'.encode("cp1252"), 400, "not UTF-8"),
    (
        "/embed",
        {"inputs": ["a", "a " * LONGEST], "truncate": False},
        413,
        f"input 1 is longer than the model's {LONGEST}",
    ),
    ("/embed", {"inputs": "a", "prompt_name": "passage"}, 400, "['query']"),
    ("/embed", {"inputs": "a" * (32 << 20)}, 413, "several calls"),
    ("/embed", saved(photo()), 400, "/predict"),
    ("/tokenize", {"inputs": "a"}, 400, "several models"),
    ("/tokenize?model=vectors", {"inputs": "a" * 300_000}, 413, "characters"),
    ("/rerank", {"query": "a", "texts": "b"}, 400, "texts is 'b'"),
    ("/v2/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "rank_fields"),
    ("/v2/rerank", b'{"query": "a", "documents": [{"x": %b}]}' % (b"[" * 900 + b"]" * 900), 400, "64 levels"),
    ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, 400, "top_n is 0"),
    ("/predict", {"inputs": [["a", "b", "c"]]}, 400, "inputs[0]"),
    ("/predict?model=compass", {"inputs": "a"}, 400, "send pictures"),
    ("/predict", {"inputs": [base64.b64encode(saved(photo())).decode()] * 2}, 400, "2 pictures"),
    ("/predict", {"inputs": base64.b64encode(saved(photo(), "GIF")).decode()}, 400, "JPEG, PNG or WebP"),
    ("/embed", {"inputs": [2, 6, 3], "prompt_name": "query"}, 400, "not to token ids"),
    ("/predict?model=moods", saved(photo()), 400, "does not classify pictures"),
    ("/predict?top_k=few", saved(photo()), 400, "top_k"),
    ("/predict", saved(photo())[:300], 400, "cut short"),
    ("/predict", saved(photo(), "GIF"), 400, "JPEG, PNG or WebP"),
    ("/predict", saved(Image.new("1", (9000, 9000))), 413, "9000 by 9000"),
]


def test_bad_input_fails_alone_in_the_routes_own_form(server):
    def send(path, body):
        return lambda: server.http.post(path, **{"content" if isinstance(body, bytes) else "json": body})

    good, *responses = together(send("/embed", {"inputs": TEXTS}), *(send(path, body) for path, body, *_ in BAD))
    close(good.json(), unit(vectors(TEXTS)))
    for (path, _, status, words), response in zip(BAD, responses, strict=True):
        error = response.json()
        assert response.status_code == status, error
        if path.endswith(("1/rerank", "2/rerank")):
            assert words in error["message"] == error["detail"]
        elif path.startswith("/v1"):
            assert words in error["error"]["message"]
        else:
            assert words in error["error"]
            assert error["error_type"] == "Validation"
