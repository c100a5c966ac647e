"""A stream's text equals what the whole tokenizer decodes at once."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from bench import tiny_decoder
from service.frontend.tasks.detokenizing import Spelling, TextStream
from service.supervisor.planning_child.tasks.tokenizer import spelling_of

TEXT = "the café 猫 🐕‍🦺 sat"


def llamas():
    """Spaces are marks in front of words, and a character that it lacks is spelled in bytes."""
    tokens = ["▁", "a", "t", "▁a", "▁at", *(f"<0x{byte:02X}>" for byte in range(256))]
    numbers = {token: number for number, token in enumerate(tokens)}
    made = Tokenizer(models.BPE(numbers, [("▁", "a"), ("▁a", "t")], byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return made


def pieces(tokenizer, ids, stops=(), continued=()):
    stream, made = TextStream(Spelling(spelling_of(tokenizer)), stops, continued), []
    for token in ids:
        made.append(stream.add(token))
        if stream.stopped:
            break
    return [*made, stream.finish()]


@pytest.mark.parametrize("tokenizer", [tiny_decoder.tokenizer(), llamas()])
def test_characters_stay_whole_wherever_the_prompt_ends(tokenizer):
    ids = tokenizer.encode(TEXT).ids
    for cut in range(len(TEXT)):
        prompt = tokenizer.encode(TEXT[:cut]).ids
        if prompt == ids[: len(prompt)]:
            assert "".join(pieces(tokenizer, ids[len(prompt) :], continued=prompt)) == TEXT[cut:]


def test_stray_bytes_and_tokens_without_text():
    tokenizer, random = tiny_decoder.tokenizer(), np.random.default_rng(0)
    for ids in random.integers(tokenizer.get_vocab_size() + 9, size=(200, 12)).tolist():
        assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids)
    tokenizer = llamas()
    ids = [tokenizer.token_to_id(token) for token in ("<0xE2>", "<0x82>", "<0xAC>", "<0xE2>", "a", "▁at", "<0xE2>")]
    assert "".join(pieces(tokenizer, ids)) == "€\ufffda at\ufffd"


def test_no_part_of_a_stop_string_is_let_out():
    tokenizer, random = tiny_decoder.tokenizer(), np.random.default_rng(0)
    for _ in range(300):
        text, stop = ("".join(random.choice(["a", "the", "猫"], count)) for count in (12, 3))
        assert "".join(pieces(tokenizer, tokenizer.encode(text).ids, [stop[1:], "never"])) == text.split(stop[1:])[0]
    assert pieces(tokenizer, tokenizer.encode("xabxa").ids, ["abc"]) == ["x", "", "", "abx", "", "a"]


@pytest.mark.parametrize("tokenizer", [tiny_decoder.tokenizer(), llamas()])
def test_a_run_of_replacement_characters_is_not_held_back(tokenizer):
    for count in range(30, 40):
        text = "a" + "\ufffd" * count + "🐕 at"
        made = pieces(tokenizer, tokenizer.encode(text).ids)
        assert "".join(made) == text
        assert max(map(len, made)) < 10


def test_a_special_token_can_be_a_stop_string():
    tokenizer = tiny_decoder.tokenizer()
    ids = tokenizer.encode(f"a{tiny_decoder.END}b<{tiny_decoder.START}c").ids
    assert "".join(pieces(tokenizer, ids, [tiny_decoder.START])) == "ab<"
