"""Llama decoders with seeded weights, in folders as onnxruntime-genai's builder writes them. Token N is spelled `N`."""

import itertools
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data
from tokenizers import Tokenizer, models, pre_tokenizers

from gpu_runtime import host

CONTEXT, EPSILON = 2048, 1e-5
TYPES = {"fp16": np.float16, "fp32": np.float32}


class Sizes(NamedTuple):
    layers: int
    heads: int
    shared: int
    """The heads of keys and of values."""
    depth: int
    inner: int
    words: int

    @property
    def width(self) -> int:
        return self.heads * self.depth

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights that every step reads. The head is also the table of embeddings."""
        width, inner = self.width, self.inner
        layer = {"norm1": (width,), "qkv": (width, width + 2 * self.shared * self.depth), "out": (width, width)}
        layer |= {"norm2": (width,), "gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        layers = {f"{name}_{n}": shape for n in range(self.layers) for name, shape in layer.items()}
        return layers | {f"norm1_{self.layers}": (width,), "head": (width, self.words)}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


SIZES = {
    "tiny": Sizes(2, 4, 2, 16, 96, 300),
    "135m": Sizes(30, 9, 3, 64, 1536, 49152),  # SmolLM2-135M's
    "1b": Sizes(16, 32, 8, 64, 8192, 128256),  # Llama-3.2-1B's
}

_START = """
    ones = ReduceSum <keepdims = 0> (attention_mask, along)
    before = Sub (ones, along)
    last = Cast <to = 6> (before)
    shape = Shape (attention_mask)
    size = Gather (shape, one)
    total = Cast <to = 6> (size)
    table = Transpose (head)
    x_0 = Gather (table, input_ids)
    normed_0 = SimplifiedLayerNormalization <epsilon = {epsilon}> (x_0, norm1_0)
"""
_LAYER = """
    joined_{n} = MatMul (normed_{n}, qkv_{n})
    heads_{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
        <num_heads = {heads}, kv_num_heads = {shared}, do_rotary = 1>
        (joined_{n}, "", "", "past_key_values.{n}.key", "past_key_values.{n}.value", last, total, cosines, sines)
    mixed_{n} = MatMul (heads_{n}, out_{n})
    middle_{n}, "", "", y_{n} = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = {epsilon}>
        (x_{n}, mixed_{n}, norm2_{n})
    gates_{n} = MatMul (middle_{n}, gate_{n})
    ups_{n} = MatMul (middle_{n}, up_{n})
    open_{n} = Sigmoid (gates_{n})
    active_{n} = Mul (gates_{n}, open_{n})
    gated_{n} = Mul (active_{n}, ups_{n})
    change_{n} = MatMul (gated_{n}, down_{n})
    normed_{next}, "", "", x_{next} = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = {epsilon}>
        (y_{n}, change_{n}, norm1_{next})
"""


def weights(sizes: Sizes, precision: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each product keeps its input's variance, so the logits' is near 1."""

    def drawn(number: int, shape: tuple[int, ...]) -> np.ndarray:
        values = np.random.default_rng(number).random(shape, np.float32) - 0.5
        return (values * math.sqrt(12 / shape[0]) if len(shape) == 2 else 1 + values).astype(TYPES[precision])

    with ThreadPoolExecutor(host.cores()) as threads:
        yield from zip(sizes.shapes, threads.map(drawn, itertools.count(), sizes.shapes.values()), strict=True)
    angles = np.outer(np.arange(CONTEXT), 1e5 ** (-np.arange(0, sizes.depth, 2) / sizes.depth))
    yield "cosines", np.cos(angles).astype(TYPES[precision])
    yield "sines", np.sin(angles).astype(TYPES[precision])


def write(folder: Path, sizes: Sizes, precision: str) -> Path:
    folder.mkdir(parents=True)
    model = _graph(sizes, helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[precision])))
    with (folder / "model.onnx.data").open("wb") as data:
        for name, values in weights(sizes, precision):
            tensor = numpy_helper.from_array(values, name)
            set_external_data(tensor, "model.onnx.data", data.tell(), values.nbytes)
            tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
            values.tofile(data)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(sizes.words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"context_length": CONTEXT, "eos_token_id": 0, "decoder": {"head_size": sizes.depth}}
    (folder / "genai_config.json").write_text(
        json.dumps({"model": config, "search": {"past_present_share_buffer": True}})
    )
    return folder


def _graph(sizes: Sizes, kind: int) -> onnx.ModelProto:
    layers = (_LAYER.format(n=n, next=n + 1, epsilon=EPSILON, **sizes._asdict()) for n in range(sizes.layers))
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 22, "com.microsoft": 1]> llama () => () '
        "<int64[1] along = {1}, int64 one = {1}>"
        f"{{ {_START.format(epsilon=EPSILON)} {''.join(layers)} logits = MatMul (normed_{sizes.layers}, head) }}"
    )
    port, graph = helper.make_tensor_value_info, model.graph
    graph.input.append(port("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]))
    graph.input.append(port("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]))
    graph.output.append(port("logits", kind, ["batch_size", "sequence_length", sizes.words]))
    for cache in (f"{n}.{part}" for n in range(sizes.layers) for part in ("key", "value")):
        for ports, name, length in ((graph.input, "past_key_values", "past"), (graph.output, "present", "total")):
            shape = ["batch_size", sizes.shared, f"{length}_sequence_length", sizes.depth]
            ports.append(port(f"{name}.{cache}", kind, shape))
    return model
