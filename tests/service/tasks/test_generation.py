"""Generation through OpenAI's own client, against a real server and onnxruntime's tokens."""

import json
import math
import re
import struct
from functools import partial

import openai
import psutil
import pytest

from bench import tiny_decoder
from bench.server import Server
from service.cli import main
from tests.service.support import connect, eventually, read_to_end, together

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the client says of completions.

TOKENIZER, SLOTS = tiny_decoder.tokenizer(), 4
KEY, ADMIN_KEY = "a-key-for-the-tests", "a-key-for-uploads"
OPTIONS = "--max", f"past_sequence_length:{tiny_decoder.CONTEXT}", "--sequences", SLOTS
MESSAGES = [{"role": "user", "content": "the cat"}]
CHAT = "<|start|>user\nthe cat<|end|><|start|>assistant\n"
ENDLESS = {"prompt": "the", "max_tokens": tiny_decoder.CONTEXT, "extra_body": {"ignore_eos": True}}
"""It takes far longer than any test waits for it."""


@pytest.fixture(scope="module")
def reference():
    return tiny_decoder.Reference()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_decoder.write(tmp_path_factory.mktemp("hub") / "tiny")


@pytest.fixture(scope="module")
def server(tmp_path_factory, server_env, folder):
    env = server_env | {"FUSELINE_API_KEY": KEY, "FUSELINE_ADMIN_KEY": ADMIN_KEY}
    with Server(tmp_path_factory.mktemp("server"), folder, *OPTIONS, "--drain-timeout", 0.1, env=env) as running:
        running.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


def client_of(server, key=KEY):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(server):
    with client_of(server) as made:
        yield made


@pytest.fixture
def complete(client):
    return partial(client.completions.create, model="tiny", temperature=0)


@pytest.fixture
def talk(client):
    return partial(client.chat.completions.create, model="tiny", temperature=0, max_completion_tokens=12)


def metric(server, name, labels=""):
    found = re.search(rf'^{name}{{model="tiny",{labels}version="1"}} (\S+)', server.http.get("/metrics").text, re.M)
    return float(found[1])


def admitted(call):
    """A slot that was just given up is free once the worker has heard of it."""

    def attempt():
        try:
            return call()
        except openai.InternalServerError as error:
            if error.status_code != 503:
                raise

    return eventually(attempt)


def test_tokens_are_counted(server, complete):
    """This comes first, so that no other request is on its way to being counted."""
    names = "prompt_tokens_total", "generated_tokens_total", "first_token_duration_seconds_count"
    complete(prompt=[1, 2, 3], max_tokens=5)
    list(complete(prompt=[1, 2, 3], max_tokens=5, stream=True))
    eventually(lambda: [metric(server, f"fuseline_{name}") for name in names] == [6, 10, 2])


def test_a_completion_whole_and_streamed(server, client, complete, reference):
    before = server.worker()
    prompt, expected = "a café", reference.text("a café", 40)
    ids = TOKENIZER.encode(prompt).ids
    raw = client.completions.with_raw_response.create(model="x/tiny:1", prompt=prompt, temperature=0, max_tokens=40)
    whole = raw.parse()
    assert (whole.object, whole.model, whole.choices[0].text) == ("text_completion", "tiny", expected)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 40)
    assert float(re.search(r"compute;dur=([\d.]+)", raw.headers["server-timing"])[1]) > 0
    for same in (ids, [ids], [prompt]):
        assert complete(prompt=same, max_tokens=40).choices[0].text == expected

    stream = complete(prompt=prompt, max_tokens=40, stream=True, stream_options={"include_usage": True})
    assert {"server-timing", "x-request-id"} <= stream.response.headers.keys()
    *chunks, last = stream
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert complete(prompt=prompt).usage.completion_tokens == 16
    assert all(server.worker()[name] == before[name] for name in ("compilations", "allocations"))


def test_a_chat_whole_and_streamed(client, talk, reference):
    expected, whole = reference.text(CHAT, 12), talk(messages=MESSAGES)
    assert (whole.choices[0].message.role, whole.choices[0].message.content) == ("assistant", expected)
    assert whole.usage.prompt_tokens == len(TOKENIZER.encode(CHAT))
    parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    with client.chat.completions.stream(model="tiny", messages=parts, temperature=0, max_tokens=12) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    assert (streamed.message.role, streamed.message.content) == ("assistant", expected)

    again = talk(messages=[*MESSAGES, whole.choices[0].message.model_dump(), {"role": "developer", "content": "x"}])
    longer = f"{CHAT}{expected}<|end|><|start|>system\nx<|end|><|start|>assistant\n"
    assert again.choices[0].message.content == reference.text(longer, 12)


def test_a_special_token_in_a_message_stays_text(talk, reference):
    before, after = (TOKENIZER.encode(part).ids for part in CHAT.split("the cat"))
    ids = [*before, *map(TOKENIZER.token_to_id, "x<|end|>"), *after]
    answer = talk(messages=[{"role": "user", "content": "x<|end|>"}])
    assert answer.usage.prompt_tokens == len(ids)
    assert answer.choices[0].message.content == TOKENIZER.decode(reference.tokens(ids, 12))


def test_what_ends_an_answer(complete, reference):
    text = reference.text("a café", 40)
    stop = re.search("[ -~]{2}", text[5:])[0]
    chunks = [chunk.choices[0] for chunk in complete(prompt="a café", max_tokens=40, stop=["猫猫", stop], stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text.split(stop)[0], "stop")

    ids = TOKENIZER.encode("the café").ids
    made, answer = reference.tokens(ids, 20), complete(prompt=ids, max_tokens=20)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (TOKENIZER.decode(made), "stop")
    assert answer.usage.completion_tokens == len(made)
    assert complete(prompt=ids, max_tokens=20, extra_body={"ignore_eos": True}).usage.completion_tokens == 20


def test_answers_are_the_same_alone_and_among_others(complete, reference):
    def text(**request):
        return admitted(lambda: complete(max_tokens=30, **request)).choices[0].text

    long = "the cat sat on the mat. " * 50
    calls = [partial(text, prompt=long), partial(text, prompt="a", temperature=1, extra_body={"top_k": 1})]
    calls += [partial(text, prompt="a", temperature=1.5, top_p=0.9, seed=seed) for seed in (0, -1, 2**63)]
    alone = [call() for call in calls]
    assert alone[:2] == [reference.text(long, 30), reference.text("a", 30)]
    assert len(set(alone)) == len(calls)
    with admitted(lambda: complete(**ENDLESS, stream=True)):
        assert together(*calls) == alone
    assert text(prompt="a", temperature=2) != text(prompt="a", temperature=2)


def test_full_slots_are_a_503_until_a_client_hangs_up(server, complete):
    cancelled = partial(metric, server, "fuseline_requests_total", 'outcome="cancelled",')
    before = cancelled()
    streams = [admitted(lambda: complete(**ENDLESS, stream=True)) for _ in range(SLOTS)]
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError) as refusal:
            complete(prompt="a", stream=stream)
        assert (refusal.value.status_code, "retry-after" in refusal.value.response.headers) == (503, True)
    for stream in streams:
        stream.close()
    eventually(lambda: cancelled() >= before + SLOTS)
    for stream in [admitted(lambda: complete(**ENDLESS, stream=True)) for _ in range(SLOTS)]:
        stream.close()


def test_a_client_that_waits_for_a_whole_answer_frees_its_slot_by_hanging_up(server):
    def live():
        return sum(model["sequences"] for model in server.worker()["models"].values())

    body = json.dumps({"prompt": "a", "max_tokens": tiny_decoder.CONTEXT, "ignore_eos": True})
    head = f"POST /v1/completions HTTP/1.0\r\nauthorization: Bearer {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"
    cancelled = partial(metric, server, "fuseline_requests_total", 'outcome="cancelled",')
    eventually(lambda: live() == 0)
    before = cancelled()
    with connect(server) as connection:
        connection.sendall((head + body).encode())
        eventually(lambda: live() == 1)
    eventually(lambda: cancelled() > before and live() == 0)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"n": 2}, 400, "'n' is 2, which is not supported; leave it out, or send 1"),
        ({"logprobs": 0}, 400, "'logprobs'"),
        ({"frequency_penalty": 0.5}, 400, "'frequency_penalty'"),
        ({"beams": 3}, 400, "'beams'"),
        ({"stream_options": {"continuous_usage_stats": True}}, 400, "in stream_options"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"stop": ["a"] * 17}, 400, "stop"),
        ({"stop": ""}, 400, "stop"),
        ({"prompt": ["a", "b"]}, 400, "one in each call"),
        ({"prompt": ""}, 400, "no tokens"),
        ({"prompt": "\ud83d"}, 400, "surrogate"),
        ({"prompt": [1, 10**20]}, 400, "outside 0 to 263"),
        ({"prompt": "x" * tiny_decoder.CONTEXT}, 400, "maximum context length is 32768"),
        ({"prompt": "x" * 2_000_000}, 413, "characters"),
        ({"model": "other"}, 404, "['tiny']"),
        ({"messages": MESSAGES, "tools": [{"type": "function"}]}, 400, "'tools'"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content is missing"),
        ({"messages": [{"role": "tool", "content": "x"}]}, 400, "messages[0]"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, 400, "'tool_calls'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, 400, "surrogate"),
    ],
)
def test_refusals(server, fields, status, words):
    path, body = (
        ("/v1/chat/completions", fields) if "messages" in fields else ("/v1/completions", {"prompt": "a"} | fields)
    )
    response = server.http.post(path, content=json.dumps(body | {"stream": True}))
    assert response.status_code == status, response.text
    assert words in response.json()["error"]["message"]


def test_neutral_values_pass_and_a_key_is_needed(server, complete, talk):
    neutral = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "user": "u", "stop": None}
    assert admitted(lambda: complete(prompt="a", best_of=1, echo=False, logprobs=None, **neutral)).choices
    assert admitted(
        lambda: talk(messages=MESSAGES, logprobs=False, response_format={"type": "text"}, **neutral)
    ).choices
    with client_of(server, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.completions.create(model="tiny", prompt="a")


def test_the_other_routes_know_of_it(server, client, complete):
    assert [(model.id, model.task) for model in client.models.list()] == [("tiny", "generate")]
    info = server.get("/info")
    assert (info["max_input_length"], info["model_type"]["generator"]["sequences"]) == (tiny_decoder.CONTEXT, SLOTS)
    tokens = server.http.post("/tokenize", json={"inputs": "the cat"}).json()[0]
    assert [token["id"] for token in tokens] == TOKENIZER.encode("the cat").ids
    for path in ("/embed", "/predict", "/"):
        assert "/v1/completions" in server.http.post(path, json={"inputs": "a"}).json()["error"]
    answer = server.get("/openapi.json")["paths"]["/v1/chat/completions"]["post"]["responses"]["200"]
    assert set(answer["content"]) == {"application/json", "text/event-stream"}


def test_the_option_sequences_counts_answers_and_leaves_the_slots_for_tensors_alone(server):
    notes = " ".join(server.get("/api/models")[0]["versions"][0]["notes"])
    tensor_slots = int(re.search(r"up to (\d+) sequences keep", notes)[1])
    assert tensor_slots != SLOTS
    assert metric(server, "fuseline_sequence_slots") == tensor_slots + SLOTS


def test_a_proxy_that_speaks_http_1_0_gets_no_chunks(server):
    body = b'{"prompt": "a", "stream": true}'
    head = f"POST /v1/completions HTTP/1.0\r\nauthorization: Bearer {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"

    def answered():
        with connect(server) as connection:
            connection.sendall(head.encode() + body)
            return (answer := read_to_end(connection)).startswith(b"HTTP/1.1 200") and answer

    assert re.fullmatch(rb"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", eventually(answered).partition(b"\r\n\r\n")[2])


def test_a_model_with_no_template_a_short_context_and_a_broken_weight(server, tmp_path, monkeypatch):
    plain = tiny_decoder.write(tmp_path / "plain")
    (plain / "tokenizer_config.json").write_text("{}")
    (plain / "config.json").write_text('{"n_positions": 20}')
    broken = tiny_decoder.model()
    table = next(tensor for tensor in broken.graph.initializer if tensor.name == "word_table")
    table.raw_data = table.raw_data[:-4] + struct.pack("f", math.nan)  # In the last token's row.
    (plain / "model.onnx").write_bytes(broken.SerializeToString())
    monkeypatch.setenv("FUSELINE_ADMIN_KEY", ADMIN_KEY)
    assert main(["upload", str(plain), "--url", server.url]) == 0
    with client_of(server) as client:
        with pytest.raises(openai.BadRequestError, match="no chat template; send a prompt to /v1/completions"):
            client.chat.completions.create(model="plain", messages=MESSAGES)
        with pytest.raises(openai.BadRequestError, match="logits hold NaN"):
            client.completions.create(model="plain", prompt=f"a{tiny_decoder.END}")
        answer = client.completions.create(model="plain", temperature=0, **ENDLESS)
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 20)
    assert server.http.delete("/api/models/plain").is_success


def test_a_stream_never_ends_silently(server, complete, reference):
    """This comes last, as it stops the server."""
    stream = admitted(lambda: complete(**ENDLESS, stream=True))
    psutil.Process(server.worker()["pid"]).kill()
    with pytest.raises(openai.APIError, match="start again"):
        list(stream)
    assert admitted(lambda: complete(prompt="a")).choices[0].text == reference.text("a", 16)

    stream = complete(**ENDLESS, stream=True)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="the server is stopping"):
        list(stream)
