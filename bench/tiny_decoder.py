"""A decoder of one layer with seeded weights, in a folder as optimum exports it, for the service's tests and the soak.

Its tokens are mostly single bytes, so its answers are full of characters that span tokens, and of broken ones.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

START, END = "<|start|>", "<|end|>"
CONTEXT = 1 << 15
"""As the files give it. The option `max` must ask for more than the default."""
TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + '\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\n' }}{% endif %}"
)
_WIDTH, _PLACES = 32, 61
_MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("c", "a"), ("ca", "t"), ("Ã", "©")]
_GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
decoder (
    int64[batch_size, sequence_length] input_ids,
    int64[batch_size, "past_sequence_length + sequence_length"] attention_mask,
    int64[batch_size, sequence_length] position_ids,
    float[batch_size, 2, past_sequence_length, 16] "past_key_values.0.key",
    float[batch_size, 2, past_sequence_length, 16] "past_key_values.0.value"
) => (
    float[batch_size, sequence_length, ?] logits,
    float[?, 2, ?, 16] "present.0.key", float[?, 2, ?, 16] "present.0.value"
) <
    int64[4] split = {0, 0, 2, 16}, int64[3] joined = {0, 0, 32}, int64[2] middle = {1, 2}, int64[1] second = {1},
    int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 period = {61}, float hidden = {-1e9}
> {
    words = Gather (word_table, input_ids)
    cycle = Mod (position_ids, period)
    places = Gather (place_table, cycle)
    x = Add (words, places)
    q = MatMul (x, to_query)
    k = MatMul (x, to_key)
    v = MatMul (x, to_value)
    q_heads = Reshape (q, split)
    k_heads = Reshape (k, split)
    v_heads = Reshape (v, split)
    query = Transpose <perm = [0, 2, 1, 3]> (q_heads)
    key = Transpose <perm = [0, 2, 1, 3]> (k_heads)
    value = Transpose <perm = [0, 2, 1, 3]> (v_heads)
    "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", key)
    "present.0.value" = Concat <axis = 2> ("past_key_values.0.value", value)
    before = Shape ("past_key_values.0.key")
    after = Shape ("present.0.key")
    past = Gather (before, two)
    total = Gather (after, two)
    all = Range (zero, total, one)
    new = Range (past, total, one)
    askers = Unsqueeze (new, second)
    earlier = LessOrEqual (all, askers)
    real = Cast <to = 9> (attention_mask)
    unpadded = Unsqueeze (real, middle)
    seen = And (earlier, unpadded)
    keys = Transpose <perm = [0, 1, 3, 2]> ("present.0.key")
    scores = MatMul (query, keys)
    masked = Where (seen, scores, hidden)
    weights = Softmax (masked)
    heads = MatMul (weights, "present.0.value")
    by_token = Transpose <perm = [0, 2, 1, 3]> (heads)
    mixed = Reshape (by_token, joined)
    y = Add (x, mixed)
    product = MatMul (y, head)
    logits = Add (product, bias)
}"""


@cache
def tokenizer() -> Tokenizer:
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    made = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, _MERGES))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens([START, END])
    return made


def model(seed: int = 0) -> onnx.ModelProto:
    """Models that differ only in their seed share their kernels."""
    random, words = np.random.default_rng(seed), tokenizer().get_vocab_size()
    weights = {"word_table": random.normal(size=(words, _WIDTH)), "place_table": random.normal(size=(_PLACES, _WIDTH))}
    weights |= {f"to_{name}": random.normal(0, 0.12, (_WIDTH, _WIDTH)) for name in ("query", "key", "value")}
    weights |= {"head": random.normal(0, 0.2, (_WIDTH, words)), "bias": random.normal(0, 0.1, words)}
    made = onnx.parser.parse_model(_GRAPH)
    made.graph.initializer.extend(onnx.numpy_helper.from_array(w.astype(np.float32), n) for n, w in weights.items())
    return made


def files(seed: int = 0) -> dict[str, bytes]:
    settings = {
        "config.json": {"architectures": ["TinyForCausalLM"], "max_position_embeddings": CONTEXT},
        "generation_config.json": {"eos_token_id": tokenizer().token_to_id(END)},
        "tokenizer_config.json": {"bos_token": START, "eos_token": END, "chat_template": TEMPLATE},
    }
    made = {"model.onnx": model(seed).SerializeToString(), "tokenizer.json": tokenizer().to_str().encode()}
    return made | {name: json.dumps(content).encode() for name, content in settings.items()}


def write(folder: Path, seed: int = 0) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files(seed).items():
        (folder / name).write_bytes(content)
    return folder


class Reference:
    """The right answers, from onnxruntime with no cache."""

    def __init__(self, seed: int = 0) -> None:
        import onnxruntime

        self._session = onnxruntime.InferenceSession(model(seed).SerializeToString())

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """For the token after these."""
        row = np.array([ids])
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(len(ids))[None]}
        empty = {f"past_key_values.0.{kind}": np.zeros((1, 2, 0, 16), np.float32) for kind in ("key", "value")}
        return np.asarray(self._session.run(["logits"], inputs | empty)[0][0, -1])

    def tokens(self, prompt: Sequence[int], most: int) -> list[int]:
        """The greedy ones, with the stop token if that comes."""
        made: list[int] = []
        while len(made) < most and made[-1:] != [tokenizer().token_to_id(END)]:
            made.append(int(self.logits([*prompt, *made]).argmax()))
        return made

    def text(self, prompt: str, most: int) -> str:
        """What `/v1/completions` answers at temperature 0."""
        return str(tokenizer().decode(self.tokens(tokenizer().encode(prompt).ids, most)))
