"""A model's tokenizer, in the one form that frontends load: with no padding or truncation of its own."""

import json

from tokenizers import Tokenizer, models, normalizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from service.errors import BadRequest, quote
from service.supervisor.planning_child.tasks.configuration import Folder, NoTask, TokenizerConfig
from service.task import Template

_WORD_PIECE = ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
"""The tokenizer classes that `vocab.txt` and `tokenizer_config.json` describe in full."""
_MOST_TOKENS = 1 << 21
_ADVICE = (
    "upload the model's folder with its tokenizer.json; transformers writes one with "
    "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
)


def load_tokenizer(folder: Folder, config: TokenizerConfig, lower_case: bool) -> Tokenizer:
    name = next((name for name in ("tokenizer.json", "vocab.txt") if name in folder), None)
    family = (config.tokenizer_class or "Bert").partition("Tokenizer")[0]
    if name is None or (name == "vocab.txt" and family not in _WORD_PIECE):
        raise NoTask(f"the model has no tokenizer.json; {_ADVICE}")
    try:
        if name == "vocab.txt":
            tokenizer = _word_piece(folder.content(name).decode("utf-8-sig"), config)
        else:
            tokenizer = Tokenizer.from_str(json.dumps(folder.json(name)))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode("A trial, with an unknown word: \U0010fffd\u2fd5")
    except Exception as error:  # The library raises nothing more specific.
        if type(error) not in (Exception, TypeError, UnicodeDecodeError):
            raise
        raise BadRequest(f"{name} is not a working tokenizer ({quote(str(error))}); {_ADVICE}") from None
    if lower_case:
        own = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer


def _word_piece(vocabulary: str, config: TokenizerConfig) -> Tokenizer:
    # Not `splitlines`: some tokens are characters that it takes for the end of a line.
    tokens = vocabulary.replace("\r\n", "\n").rstrip("\n").split("\n")
    built = BertWordPieceTokenizer(
        {token.rstrip(" \t"): number for number, token in enumerate(tokens)},
        lowercase=config.do_lower_case,
        strip_accents=config.strip_accents,
        handle_chinese_chars=config.tokenize_chinese_chars,
        **config.model_dump(include={f"{t}_token" for t in ("unk", "cls", "sep", "pad", "mask")}, exclude_none=True),
    )
    return Tokenizer.from_str(built.to_str())


def template_of(tokenizer: Tokenizer, count: int, has_types: bool) -> Template:
    """Find where the tokenizer puts special tokens around `count` texts, by trying it."""
    encoding = tokenizer.encode("a", "a" if count == 2 else None)
    ids: list[list[int]] = [[] for _ in range(count + 1)]
    types: list[list[int]] = [[] for _ in range(count + 1)]
    text_types: list[int] = []
    for token, kind, text in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
        if text is None:
            ids[len(text_types)].append(token)
            types[len(text_types)].append(kind * has_types)
        elif text == len(text_types):
            text_types.append(kind * has_types)
    if len(text_types) != count:
        raise NoTask(f"the tokenizer does not keep {count} texts in order, or drops the letter 'a'; {_ADVICE}")
    return Template(tuple(map(tuple, ids)), tuple(map(tuple, types)), tuple(text_types))


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def spelling_of(tokenizer: Tokenizer) -> bytes:
    """The content of `SPELLING_FILE`."""
    joiner, special = Tokenizer(models.WordLevel({}, "")), special_tokens(tokenizer)
    if tokenizer.decoder is not None:
        joiner.decoder = tokenizer.decoder
    count = max(tokenizer.get_vocab().values(), default=0) + 1
    if count > _MOST_TOKENS:
        raise NoTask(f"the tokenizer has the id {count - 1}, and ids must be below {_MOST_TOKENS}; {_ADVICE}")
    tokens = [None if number in special else tokenizer.id_to_token(number) for number in range(count)]
    ids = {token: number for number, token in special.items()}
    return json.dumps({"tokens": tokens, "special": ids, "joiner": joiner.to_str()}, ensure_ascii=False).encode()
