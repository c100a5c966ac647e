"""Small models in folders as the hub lays them out, and their right answers from onnxruntime and `tokenizers`."""

import json
import string

import numpy as np
import onnx
import onnxruntime
from tokenizers import Tokenizer
from tokenizers.implementations import BertWordPieceTokenizer

WIDTH, LONGEST, SIDE = 16, 24, 16
WORDS = ["the", "cat", "dog", "sat", "on", "mat", "query", "lima", "peru", "猫", "##s", "##ing"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.ascii_lowercase, *".,:?"]
VOCABULARY += [f"##{letter}" for letter in string.ascii_lowercase if letter != "s"]
TEXTS = [
    "The cat sat.",
    "",
    "Dogs",
    "猫 и собака 🐕",
    " a b  c ",
    "the dog sat on the mat, " * 40,
    "cat\0\n\t[SEP] mat?",
]
MEAN, DEVIATION = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]

_ENCODER = """
encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask, int64[batch, length] token_type_ids)
    => (OUTPUT) <int64[1] zero = {0}, int64[1] one = {1}, float big = {-10000}, float unit = {1}, int64 first = {0}> {
    length = Shape <start = 1> (input_ids)
    places = Slice (position_table, zero, length, zero)
    words = Gather (word_table, input_ids)
    types = Gather (type_table, token_type_ids)
    typed = Add (words, types)
    x = Add (typed, places)
    keys = Transpose <perm = [0, 2, 1]> (x)
    scores = MatMul (x, keys)
    mask = Cast <to = 1> (attention_mask)
    hidden = Sub (unit, mask)
    penalty = Mul (hidden, big)
    row = Unsqueeze (penalty, one)
    masked = Add (scores, row)
    weights = Softmax (masked)
    mixed = MatMul (weights, x)
    last_hidden_state = Add (mixed, x)
    start = Gather <axis = 1> (last_hidden_state, first)
    logits = MatMul (start, head)
}"""
_PICTURES = """
pictures (float[batch, 3, 16, 16] pixel_values) => (float[batch, 4] logits) {
    flat = Flatten (pixel_values)
    logits = MatMul (flat, head)
}"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def _model(text, **shapes):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        scale = shape[0] ** -0.5 if name == "head" else 0.3
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, scale, shape).astype("f4"), name))
    return model.SerializeToString()


def encoder(labels=0, length="length", positions=32):
    """Without `labels` it gives each token's vector, and with them logits."""
    output = f"float[batch, {labels}] logits" if labels else f"float[batch, length, {WIDTH}] last_hidden_state"
    tables = {"word_table": (len(VOCABULARY), WIDTH), "type_table": (2, WIDTH), "position_table": (positions, WIDTH)}
    return _model(
        _ENCODER.replace("OUTPUT", output).replace("batch, length", f"batch, {length}"),
        **tables,
        head=(WIDTH, labels or 1),
    )


def tokenizer():
    return Tokenizer.from_str(BertWordPieceTokenizer({token: n for n, token in enumerate(VOCABULARY)}).to_str())


def text_files(labels=(), length="length"):
    """The tokenizer pads and truncates by itself, as many on the hub do. That must have no effect."""
    own = tokenizer()
    own.enable_padding(length=8)
    own.enable_truncation(8)
    config = {"architectures": ["BertForSequenceClassification" if labels else "BertModel"]}
    return {
        "onnx/model.onnx": encoder(len(labels), length),
        "config.json": config | {"max_position_embeddings": 32, "id2label": dict(enumerate(labels))},
        "tokenizer.json": own.to_str().encode(),
        "tokenizer_config.json": {"model_max_length": LONGEST},
    }


def module(kind, path):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


def embedder_files():
    return text_files() | {
        "modules.json": [module("Transformer", ""), module("Pooling", "1_Pooling"), module("Normalize", "2_Normalize")],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
    }


def picture_files():
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": SIDE, "crop_pct": 0.8, "resample": 3}
    return {
        "model.onnx": _model(_PICTURES, head=(3 * SIDE * SIDE, 4)),
        "config.json": {"architectures": ["ResNetForImageClassification"], "id2label": dict(enumerate("nesw"))},
        "preprocessor_config.json": processor | {"image_mean": MEAN, "image_std": DEVIATION},
    }


def tensors(item, side="right"):
    """One text or pair, as the library truncates it."""
    reference = tokenizer()
    reference.enable_truncation(LONGEST, direction=side)
    found = reference.encode(*([item] if isinstance(item, str) else item))
    columns = {"input_ids": found.ids, "attention_mask": found.attention_mask, "token_type_ids": found.type_ids}
    return {name: np.array([values]) for name, values in columns.items()}


def run_alone(model, items, side="right"):
    session = onnxruntime.InferenceSession(model)
    return [session.run(None, tensors(item, side))[0][0] for item in items]


def vectors(texts, side="right"):
    return np.array([tokens.mean(0) for tokens in run_alone(encoder(), texts, side)])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def picture_scores(picture):
    """`picture` is upright, and in RGB."""
    width, height = (int(SIDE / 0.8) * side // min(picture.size) for side in picture.size)
    top, left = (height - SIDE) // 2, (width - SIDE) // 2
    middle = np.asarray(picture.resize((width, height), 3))[top : top + SIDE, left : left + SIDE]
    pixels = ((middle / 255 - MEAN) / DEVIATION).transpose(2, 0, 1).astype("f4")
    session = onnxruntime.InferenceSession(picture_files()["model.onnx"])
    return dict(zip("nesw", softmax(session.run(None, {"pixel_values": pixels[None]})[0][0]), strict=True))
