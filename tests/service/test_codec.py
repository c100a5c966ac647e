"""The tensor codec on its own."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2

from service.errors import BadRequest
from service.protocol import http_codec, tensors
from service.protocol.classification import classify
from service.protocol.known_headers import KnownHeaders
from service.protocol.protobuf import MESSAGES
from service.protocol.request import InferRequest
from tests.switches import ALL_KERNELS


def body(data, datatype="FP32", shape=(2, 2), **more):
    return json.dumps({"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data, **more}]}).encode()


def read(*arguments, **more):
    return http_codec.decode(body(*arguments, **more), None).inputs["x"]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(tensors.DTYPES)), arrays.array_shapes(min_dims=0, min_side=0, max_side=3), st.data())
def test_any_tensor_survives_both_forms(datatype, shape, data):
    dtype = tensors.DTYPES[datatype]
    size = math.prod(shape) * dtype.itemsize
    tensor = tensors.from_bytes("x", dtype, shape, data.draw(st.binary(min_size=size, max_size=size)))
    (text,) = http_codec.encode("m", "1", InferRequest(), {"x": tensor})
    (entry,) = json.loads(text, parse_constant=pytest.fail)["outputs"]
    assert (entry["datatype"], entry["shape"]) == (datatype, list(shape))
    back = read(entry["data"], datatype, shape)
    assert back.dtype == dtype
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(*(t.astype(float) if "F" in datatype else t for t in (back, tensor)))
    _, binary = http_codec.encode("m", "1", InferRequest(binary=True), {"x": tensor})
    assert binary == tensor.tobytes()


@pytest.mark.parametrize(
    "data", [[1, 2, 3, 4], [[1, 2], [3, 4]], [1.0, 2.0, 3, 4e0], [[[1, 2], [3, 4]]], ["1", "2", "3", "4"]]
)
@pytest.mark.parametrize("datatype", ["INT64", "UINT8", "FP16", "BF16", "FP64"])
def test_spellings_of_the_same_numbers(data, datatype):
    assert read(data, datatype).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_byte_order_marks_and_crlf(encoding):
    text = json.dumps(json.loads(body([1, 2, 3, 4])), indent=2).replace("\n", "\r\n")
    assert http_codec.decode(text.encode(encoding), None).inputs["x"].tolist() == [[1, 2], [3, 4]]


def test_scalars_and_empty_tensors():
    assert [read(data, "INT32", []).tolist() for data in (7, [7])] == [7, 7]
    assert [read(data, "FP32", [2, 0]).shape for data in (None, [], [[], []])] == [(2, 0)] * 3


def test_special_floats_come_in_every_spelling_and_leave_as_strings():
    tensor = read([math.nan, None, "NaN", math.inf, "Infinity", "-Infinity", "-inf", 0.5], shape=[8])
    assert json.loads(tensors.to_json(tensor)) == ["NaN"] * 3 + ["Infinity"] * 2 + ["-Infinity"] * 2 + [0.5]


def test_large_integers_stay_exact_beside_floats():
    assert read([2**63 - 1, 1.0], "INT64", [2]).tolist() == [2**63 - 1, 1]
    assert read([2**64 - 1, 1.0], "UINT64", [2]).tolist() == [2**64 - 1, 1]


def spelled(number, datatype, padding):
    text = body([1, "NUMBER"], datatype, [2]).replace(b'"NUMBER"', number.encode())
    return http_codec.decode(text + b" " * padding, None).inputs["x"].tolist()[1]


@pytest.mark.parametrize("padding", [0, 300_000])
def test_integers_are_read_from_their_digits(padding):
    for text, number in {"1e18": 10**18, "9007199254740993.0": 2**53 + 1, "-9.223372036854775808E18": -(2**63)}.items():
        assert spelled(text, "INT64", padding) == number
    assert spelled("1.8446744073709551615e19", "UINT64", padding) == 2**64 - 1
    for text in ("4503599627370497.5", "1.00000000000000000001", "1e-400", "1e19", "1e99999999999999999999", "NaN"):
        with pytest.raises(BadRequest, match=f"holds '?({text}|{10**19})'? at position 1"):
            spelled(text, "INT64", padding)


def test_json_longer_than_one_slice():
    tensor = np.arange(200_001, dtype=np.float32)
    tensor[[0, 65_536, 200_000]] = np.inf
    assert np.array_equal(np.array(json.loads(tensors.to_json(tensor)), np.float32), tensor)


def test_any_nonzero_byte_is_true():
    assert tensors.from_bytes("x", np.dtype(bool), (3,), b"\x00\x02\xff").tobytes() == b"\x00\x01\x01"


@pytest.mark.parametrize(
    ("data", "datatype", "shape", "words"),
    [
        ([1, 2, 3], "FP32", [2, 2], "3 values"),
        ([[1, 2, 3], [4]], "FP32", [2, 2], "different lengths"),
        ([1, [2]], "FP32", [2], "position 1"),
        ([[1, 2], [3, 4], [5, 6]], "FP32", [2, 3], "nested as [3, 2]"),
        ([1.5], "INT32", [1], "1.5"),
        ([128], "INT8", [1], "-128 to 127"),
        ([-1], "UINT32", [1], "from 0"),
        ([2**63], "INT64", [1], "position 0"),
        ([-(2**63) - 1], "INT64", [1], "position 0"),
        ([None], "INT64", [1], "None"),
        ([2], "BOOL", [1], "true or false"),
        (["1,5"], "FP32", [1], "'1,5'"),
        ([1e39], "FP32", [1], "1e+39"),
        ([70000], "FP16", [1], "70000"),
        ([10**400], "FP64", [1], "position 0"),
        ([], "FP32", [2**32, 2**32], "too large"),
        ([], "FP32", [0, 2**62, 2**62], "too large"),
        ([1], "FP32", [-1], "-1 in its shape"),
        ([1], "FP32", [True], "True in its shape"),
        ([1], "FP32", [1] * 33, "33 dimensions"),
        ([1], "FP32", None, "needs a shape"),
        (["a"], "STRING", [1], "datatype 'STRING'"),
        (["a", None], "BYTES", [2], "None at position 1, but BYTES takes strings"),
        ([7], "BYTES", [1], "takes strings"),
        (["\ud800"], "BYTES", [1], "UTF-8"),
        ([1], ["FP32"], [1], "datatype"),
    ],
)
def test_bad_tensors_are_named(data, datatype, shape, words):
    with pytest.raises(BadRequest, match="input 'x'") as raised:
        read(data, datatype, shape)
    assert words in raised.value.message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", 'no "inputs"'),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"inputs": [3]}', "entry 0"),
        (b'{"inputs": []}\x80\xff', "Inference-Header-Content-Length"),
        (b'{"inputs": [], "id": 5}', "must be a string"),
        (b'{"inputs": [], "parameters": {"timeout": -1}}', "timeout"),
        (b'{"inputs": [], "parameters": {"sequence_id": -4}}', "sequence_id -4; use a whole number from 1"),
        (b'{"inputs": [], "parameters": {"sequence_id": "%b"}}' % (b"x" * 257), "up to 256 characters"),
        (b'{"inputs": [], "parameters": {"sequence_id": 4, "sequence_end": "no"}}', "use true or false"),
        (b'{"inputs": [], "outputs": [{"name": "y"}, {"name": "y"}]}', "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_documents(text, words):
    with pytest.raises(BadRequest, match=words):
        http_codec.decode(text, None)


@pytest.mark.parametrize(
    ("declared", "sent", "words"), [(16, 12, "only 12 bytes"), (12, 12, "takes 16"), (16, 20, "ends with 4 bytes")]
)
def test_binary_sizes_must_add_up(declared, sent, words):
    header = body(None, parameters={"binary_data_size": declared})
    with pytest.raises(BadRequest, match=words):
        http_codec.decode(header + bytes(sent), len(header))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "config", "file:"]), inner),
    max_leaves=5,
)


@settings(max_examples=500 if ALL_KERNELS else 250, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(tensors.DTYPES)), st.data())
def test_any_value_in_any_place_is_read_or_refused(datatype, data):
    document = json.loads(body([[1, 0], [0, 1]], datatype, parameters={"binary_data_size": None}))
    document |= {"id": "r", "outputs": [{"name": "y", "parameters": {"binary_data": True, "classification": 1}}]}
    document |= {"ready": True, "parameters": {"timeout": 1, "priority": 1, "config": "{}", "file:1/m": "AA=="}}

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    owner, key = data.draw(st.sampled_from(list(places(document))))
    owner[key] = data.draw(JSON)
    for decode in (partial(http_codec.decode, header_length=None), http_codec.decode_index, http_codec.decode_load):
        try:
            decode(json.dumps(document).encode())
        except BadRequest as error:
            assert len(error.message.encode()) < 500


def test_classification():
    scores = np.array([[0.5, 2, np.nan], [3, 1, 3]], np.float32)
    assert classify("y", scores, 2, True, ("a", "b")).tolist() == [
        ["2.000000:1:b", "0.500000:0:a"],
        ["3.000000:0:a", "3.000000:2"],
    ]
    assert classify("y", np.array([[1, 9], [4, 0]], np.uint8), 3, False, ()).tolist() == ["9:1", "4:2", "1:0"]


def test_classification_ranks_large_integers_exactly():
    scores = np.array([2**53, -(2**63), 2**53 + 1])
    assert classify("y", scores, 3, False, ()).tolist() == [f"{scores[i]}:{i}" for i in (2, 0, 1)]


def test_every_protobuf_field_is_tritons():
    def compare(ours, theirs):
        for field in ours.fields:
            twin = theirs.fields_by_name[field.name]
            facts = [
                (f.number, f.type, f.is_repeated, f.containing_oneof and f.containing_oneof.name) for f in (field, twin)
            ]
            assert facts[0] == facts[1], field.full_name
            if field.enum_type:
                values = [{value.name: value.number for value in f.enum_type.values} for f in (field, twin)]
                assert values[0] == values[1]
            if field.message_type:
                compare(field.message_type, twin.message_type)

    calls = [name for name in MESSAGES if name.endswith(("Request", "Response"))]
    assert len(calls) == 23
    for name in calls:
        compare(MESSAGES[name].DESCRIPTOR, service_pb2.DESCRIPTOR.message_types_by_name[name])


def test_the_descriptors_are_those_of_the_proto_file(tmp_path):
    folder, fresh = Path(tensors.__file__).parent, tmp_path / "fresh.binpb"
    assert protoc.main(["protoc", f"--proto_path={folder}", f"--descriptor_set_out={fresh}", "inference.proto"]) == 0
    shipped = folder / "inference.binpb"
    sets = [FileDescriptorSet.FromString(path.read_bytes()) for path in (fresh, shipped)]
    assert sets[0] == sets[1], "run scripts/compile-proto"


@pytest.mark.parametrize("datatype", ["INT64", "BF16", "BOOL"])
@pytest.mark.parametrize("data", [None, [], [7]])
@pytest.mark.parametrize("more", [{}, {"id": "r"}, {"parameters": {"priority": 2}, "outputs": [{"name": "y"}]}])
def test_a_known_header_is_read_as_a_new_one_is(datatype, data, more):
    size, known = 6 * tensors.DTYPES[datatype].itemsize, KnownHeaders()
    binary = {"datatype": datatype, "shape": [2, 3], "parameters": {"binary_data_size": size}}
    inputs = [{"name": "a", **binary}, {"name": "b", **binary}]
    if data is not None:
        inputs.insert(1, {"name": "listed", "datatype": "INT8", "shape": [len(data)], "data": data})
    header = json.dumps({"inputs": inputs, **more}).encode()

    def described(request):
        return replace(request, inputs=[(n, t.dtype, t.shape, t.tobytes()) for n, t in request.inputs.items()])

    for seed in range(3):
        sent = header + np.random.default_rng(seed).bytes(2 * size)
        assert described(known.decode(sent, len(header))) == described(http_codec.decode(sent, len(header)))
    for wrong in (sent[:-1], sent + b"\0", header[:-1]):
        with pytest.raises(BadRequest):
            known.decode(wrong, len(header))
