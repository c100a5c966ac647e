"""Large JSON is read a slice at a time: to the same result as small JSON, in little memory, and for a limited time."""

import asyncio
import contextlib
import json
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from service.errors import ApiError, TooLarge
from service.frontend import helpers
from service.protocol import http_codec, large_json, task_requests
from tests.runtime.rig import until
from tests.service.support import descendants, refusal
from tests.switches import ALL_KERNELS


def outcome(text):
    try:
        request = http_codec.decode(text, None)
    except ApiError as error:
        return error.status
    return request.id, [(name, x.dtype, x.shape, x.tobytes()) for name, x in request.inputs.items()]


def in_slices(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(http_codec, "LARGE_JSON", 0)
        patch.setattr(large_json, "_SLICE", size)
        return outcome(text)


@settings(max_examples=600 if ALL_KERNELS else 300, deadline=None, derandomize=True)
@given(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3), st.integers(1, 20), st.data())
def test_slices_read_as_the_whole_does_whatever_is_typed_into_it(shape, size, data):
    datatype = data.draw(st.sampled_from(["FP32", "INT64"]))
    odd = [None, "NaN", float("inf")] if datatype == "FP32" else ["7", 1e18, 2**63 - 1]
    values = data.draw(arrays.arrays(object, shape, elements=st.sampled_from([0, -12, 3.0, *odd])))
    nested = json.dumps(data.draw(st.sampled_from([values, values.ravel()])).tolist(), indent=data.draw(st.booleans()))
    for _ in range(data.draw(st.integers(0, 2))):
        at = data.draw(st.integers(0, len(nested)))
        typed = data.draw(st.sampled_from(["", *'[],"{}\\1', '"],["', "[]", ",1"]))
        nested = nested[:at] + typed + nested[at + data.draw(st.integers(0, 1)) :]
    fields = data.draw(
        st.permutations(['"name": "x"', f'"datatype": "{datatype}"', f'"shape": {list(shape)}', f'"data" : {nested}'])
    )
    text = '{"id": %s, "inputs": [{%s}]}' % (json.dumps('\\"data": [1]\\'), ", ".join(fields))  # noqa: UP031
    text = text.encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    assert in_slices(text, size) == outcome(text)


def test_a_bad_value_is_named_by_its_place_in_the_whole_tensor():
    text = b'{"inputs": [{"name": "x", "datatype": "INT8", "shape": [200001], "data": [%b300]}]}' % (b"1," * 200_000)
    with pytest.raises(ApiError, match="holds 300 at position 200000"):
        http_codec.decode(text, None)


@pytest.mark.parametrize(
    ("decode", "text", "words"),
    [
        (lambda text: http_codec.decode(text, None), b'{"inputs": [], "note": [%b[]]}', "beside its tensors' data"),
        (http_codec.decode_load, b'{"note": [%b[]]}', "JSON values"),
        (http_codec.decode_index, b'{"note": [%b[]]}', "JSON values"),
    ],
)
def test_json_that_is_not_tensors_has_a_limit(decode, text, words):
    with pytest.raises(TooLarge, match=words):
        decode(text % (b"[]," * 400_000))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_call_has_a_limit_on_its_values_but_not_on_the_commas_in_its_texts(encoding, monkeypatch):
    monkeypatch.setattr(task_requests, "_MAX_VALUES", 1000)
    decode, text = task_requests.EmbeddingsRequest.decode, '"[a], {b}\\' * 30_000
    assert decode(json.dumps({"input": [text, text]}).encode(encoding)).input == [text, text]
    with pytest.raises(TooLarge, match="over 1000 JSON values"):
        decode(json.dumps({"input": text, "note": [[]] * 1000}).encode(encoding))


def resident(process, field):
    (line,) = [line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) << 10


def test_a_large_body_takes_at_most_four_times_its_size_and_its_tensors(start):
    def post(rows):
        data = b",".join([b"[0.5,1.5,2.5,3.5]"] * rows)
        body = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [%d, 4], "data": [%b]}]}' % (rows, data)
        assert "no model" in refusal(server.http.post("/v2/models/absent/infer", content=body), 404)
        return len(body)

    server = start()
    post(50_000)
    processes = [*descendants(server, "service.frontend.main"), *descendants(server, "service.frontend.helpers")]
    assert len(processes) == 2
    before = sum(resident(process, "VmRSS") for process in processes)
    rows = 1_500_000
    allowed = 4 * post(rows) + np.empty((rows, 4), np.float32).nbytes
    assert sum(resident(process, "VmHWM") for process in processes) - before < allowed


def test_a_helper_that_takes_too_long_is_replaced(monkeypatch, no_collector):
    async def scenario():
        pool = helpers.HelperPool()
        with monkeypatch.context() as patch, pytest.raises(TooLarge, match="send its tensors as binary"):
            patch.setattr(helpers, "MAX_SECONDS", 0.1)
            await pool.run(time.sleep, 600)
        assert await pool.run(len, b"four") == 4
        body = np.frombuffer(b"{", np.uint8)
        kept = weakref.ref(body)
        with contextlib.suppress(ApiError):
            await pool.run(http_codec.decode, body, None)
        del body
        await until(lambda: kept() is None, 5)  # The thread that made the call lets go of it in its own time.
        (helper,) = pool._idle
        helper.connection.close()
        assert await helper.process.wait() == 0

    asyncio.run(scenario())
