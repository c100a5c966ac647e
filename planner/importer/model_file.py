"""Reading an ONNX file and its external data, neither of which is trusted."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from planner.errors import InvalidModel, UnreadableFile, UnsupportedModel
from planner.importer.strings import Vocabulary
from planner.ir.dtypes import DType
from planner.ir.scalar import Array

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, perhaps a PyTorch checkpoint; export the model with torch.onnx.export",
    b"\x80\x02": "a Python pickle, perhaps a PyTorch checkpoint; export the model with torch.onnx.export",
    b"\x80\x04": "a Python pickle, perhaps a PyTorch checkpoint; export the model with torch.onnx.export",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x89HDF": "an HDF5 file, perhaps from Keras; convert it to ONNX first",
    b"GGUF": "a GGUF file; export the model to ONNX instead",
    b"<": "an HTML or XML page; download the raw model file, not the page that shows it",
    b"{": "JSON text; send the .onnx file itself",
}
_FLATBUFFERS = {
    b"ORTM": "in onnxruntime's own .ort format; send the .onnx file that it was converted from",
    b"TFL3": "a TensorFlow Lite model; convert it with tf2onnx",
}
"""By the identifier in bytes 4 to 7."""
_GET_IT_AGAIN = "download or export it again"


def element_type(code: int) -> DType:
    """The type that an ONNX `TensorProto.DataType` names."""
    if code == onnx.TensorProto.UNDEFINED or code not in onnx.TensorProto.DataType.values():
        raise InvalidModel(f"{code} is not an ONNX element type")
    try:
        return DType.of(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)))
    except (ValueError, KeyError):
        raise UnsupportedModel(f"the type {onnx.TensorProto.DataType.Name(code).lower()} is not supported") from None


class ModelFile:
    """A parsed model. External data is mapped, not read, and only from the model's own folder."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self.proto = _parse(path.read_bytes())
        self.vocabulary = Vocabulary()
        """It outlasts each import, so that a string has one code in all of the model's plans."""
        self._arrays: dict[int, tuple[onnx.TensorProto, Array]] = {}
        self._maps: dict[str, Array] = {}

    def external_locations(self) -> list[str]:
        nodes = [*self.proto.graph.node, *(node for function in self.proto.functions for node in function.node)]
        tensors = _tensors(self.proto.graph, nodes)
        return list(dict.fromkeys(_entries(t).get("location", "") for t in tensors if t.data_location == t.EXTERNAL))

    def array(self, tensor: onnx.TensorProto) -> Array:
        """The tensor's values. Each is decoded once, however often the graph is imported."""
        if id(tensor) not in self._arrays:
            self._arrays[id(tensor)] = tensor, self._decode(tensor)
        return self._arrays[id(tensor)][1]

    def _decode(self, tensor: onnx.TensorProto) -> Array:
        dtype = element_type(tensor.data_type)
        if any(size < 0 for size in tensor.dims):
            raise InvalidModel(f"tensor {tensor.name!r} has a negative size in its shape {list(tensor.dims)}")
        if dtype is DType.STRING and tensor.data_location == tensor.EXTERNAL:
            raise InvalidModel(f"tensor {tensor.name!r} holds strings, which cannot be external data")
        try:
            if dtype.bits < 8:
                return _unpacked(self._packed(tensor, dtype), dtype, math.prod(tensor.dims)).reshape(tensor.dims)
            if tensor.data_location != tensor.EXTERNAL:
                return numpy_helper.to_array(tensor)
            return self._external(tensor, math.prod(tensor.dims) * dtype.size).view(dtype.numpy).reshape(tensor.dims)
        except (ValueError, TypeError, OverflowError):
            raise InvalidModel(
                f"the data of tensor {tensor.name!r} does not fill its shape {list(tensor.dims)}"
            ) from None

    def _packed(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        """The bytes of a tensor that has several elements in each."""
        size = -(-math.prod(tensor.dims) * dtype.bits // 8)
        if tensor.data_location == tensor.EXTERNAL:
            return self._external(tensor, size)
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, np.uint8).reshape(size)
        return np.array(tensor.int32_data, np.int32).astype(np.uint8).reshape(size)

    def _external(self, tensor: onnx.TensorProto, size: int) -> Array:
        entries = _entries(tensor)
        location = entries.get("location", "")
        if location not in self._maps:
            path = self.locate(location)
            empty = path.stat().st_size == 0
            self._maps[location] = np.zeros(0, np.uint8) if empty else np.asarray(np.memmap(path, np.uint8, "r"))
        data = self._maps[location]
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        except ValueError:
            raise InvalidModel(f"the offset or length of tensor {tensor.name!r} is not a number") from None
        if length != size or not 0 <= offset <= len(data) - size:
            raise UnreadableFile(
                f"tensor {tensor.name!r} needs {size} bytes, but names {length} at offset {offset} of {location!r}, "
                f"which has {len(data)}; the data file is cut off or belongs to another export, so {_GET_IT_AGAIN}"
            )
        return data[offset : offset + size]

    def locate(self, location: str) -> Path:
        """The file at the relative path given, or else under its bare name, which is all that an upload keeps."""
        relative = PurePosixPath(location.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or not relative.name or "\0" in location:
            raise InvalidModel(f"external data {location!r} must be a relative path within the model's folder")
        for path in (self.folder / relative, self.folder / relative.name):
            try:
                if path.is_file():
                    return path
            except OSError:
                continue
        raise UnreadableFile(f"the external data file {relative.name!r} is missing; send it along with the model")


def _unpacked(data: Array, dtype: DType, count: int) -> Array:
    """Each element in a byte of its own. A packed byte has its first element in its lowest bits."""
    codes = np.empty((data.size, 8 // dtype.bits), np.uint8)
    for place, column in enumerate(codes.T):
        np.bitwise_and(data >> place * dtype.bits, 2**dtype.bits - 1, out=column)
    return codes.reshape(-1)[:count].view(dtype.numpy)


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: text(entry.value) for entry in tensor.external_data}


def text(name: str | bytes) -> str:
    """Protobuf hands back bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def _tensors(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g, list(attribute.g.node))


def _parse(data: bytes) -> onnx.ModelProto:
    if not data:
        raise UnreadableFile(f"the file is empty; {_GET_IT_AGAIN}")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
        if model.graph.output and model.opset_import:
            return model
        problem = "it has no graph with outputs and an opset"
    except DecodeError:
        problem = "it cannot be parsed"
    head = data[:256].removeprefix(b"\xef\xbb\xbf").lstrip()
    kind = _FLATBUFFERS.get(data[4:8]) or next(
        (kind for magic, kind in _IMPOSTORS.items() if head.startswith(magic)), ""
    )
    if kind:
        raise UnreadableFile(f"the file is not an ONNX model: it is {kind}")
    if data[8:10] == b'{"':
        raise UnreadableFile("the file is not an ONNX model: it holds safetensors weights; export the model to ONNX")
    raise UnreadableFile(
        f"the file is not an ONNX model: {problem}; if it is cut off or damaged, {_GET_IT_AGAIN}, and if it is a "
        "model's data file, send it together with the .onnx file"
    )
