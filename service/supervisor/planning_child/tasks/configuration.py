"""The configuration files of transformers and sentence-transformers, read as data. Nothing they name is imported."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from service.errors import BadRequest, TooLarge, Unsupported, quote

Schema = TypeVar("Schema")
Positive = Annotated[int, Field(gt=0)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Side = Annotated[int, Field(gt=0, le=4096)]
Token = Annotated[str, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)]
TokenIds = Annotated[list[int], BeforeValidator(lambda ids: ids if isinstance(ids, list) else [ids])]

LARGEST_FILE = 128 << 20
_STAGE_FOLDER = re.compile(r"[1-9][0-9]*_.*")


class NoTask(Unsupported):
    """Why the model cannot take text or pictures. Unless an option asked for that, it is still served under /v2."""


class ModelConfig(BaseModel):
    """`config.json`."""

    architectures: list[str] | None = None
    model_type: str | None = None
    id2label: dict[int, str | int] | None = None
    problem_type: str | None = None
    max_position_embeddings: int | None = None
    pad_token_id: int | None = None
    type_vocab_size: int | None = None


class TokenizerConfig(BaseModel):
    """`tokenizer_config.json`. All but the first three fields matter only where there is no `tokenizer.json`."""

    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"
    pad_token: Token | None = None
    tokenizer_class: str | None = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    unk_token: Token | None = None
    cls_token: Token | None = None
    sep_token: Token | None = None
    mask_token: Token | None = None


class DecoderConfig(BaseModel):
    """What generation reads of `config.json`."""

    positions: int | None = Field(
        None, validation_alias=AliasChoices("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    )
    eos_token_id: TokenIds = []


class GenerationConfig(BaseModel):
    """`generation_config.json`, or `search` in `genai_config.json`."""

    eos_token_id: TokenIds = []
    do_sample: bool | None = None
    temperature: Annotated[Number, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    repetition_penalty: Number = 1.0


class GenAIDecoder(BaseModel):
    head_size: Positive | None = None


class GenAIModel(BaseModel):
    context_length: int | None = None
    eos_token_id: TokenIds = []
    decoder: GenAIDecoder = GenAIDecoder()


class GenAIConfig(BaseModel):
    """onnxruntime-genai's `genai_config.json`."""

    model: GenAIModel = GenAIModel()
    search: GenerationConfig = GenerationConfig()


class SpecialTokens(BaseModel):
    """In `tokenizer_config.json` and `special_tokens_map.json`."""

    bos_token: Token | None = None
    eos_token: Token | None = None
    unk_token: Token | None = None
    sep_token: Token | None = None
    pad_token: Token | None = None
    cls_token: Token | None = None
    mask_token: Token | None = None


class NamedTemplate(BaseModel):
    name: str
    template: str


class ChatConfig(BaseModel):
    """What chats read of `tokenizer_config.json`."""

    chat_template: str | list[NamedTemplate] = ""

    @property
    def default_template(self) -> str:
        if isinstance(self.chat_template, str):
            return self.chat_template
        return next((one.template for one in self.chat_template if one.name == "default"), "")


class EncoderConfig(BaseModel):
    """`sentence_bert_config.json`."""

    max_seq_length: Positive | None = None
    do_lower_case: bool = False


class PromptsConfig(BaseModel):
    """`config_sentence_transformers.json`."""

    model_type: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


class Module(BaseModel):
    """An entry of `modules.json`."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name. Its module differs between releases of sentence-transformers."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class PoolingConfig(BaseModel):
    """`1_Pooling/config.json`, with the flags of older releases or the one `pooling_mode` of newer ones."""

    pooling_mode: str | list[str] | None = None
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False
    include_prompt: bool = True

    @property
    def modes(self) -> list[str]:
        """In the order in which their vectors are joined."""
        flags = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "last": self.pooling_mode_lasttoken,
        }
        named = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        modes = named or [mode for mode, chosen in flags.items() if chosen]
        return ["last" if mode == "lasttoken" else mode for mode in modes]


class DenseConfig(BaseModel):
    """`2_Dense/config.json`."""

    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class Size(BaseModel):
    shortest_edge: Side | None = None
    height: Side | None = None
    width: Side | None = None


class PreprocessorConfig(BaseModel):
    """`preprocessor_config.json`."""

    image_processor_type: str | None = None
    feature_extractor_type: str | None = None
    do_resize: bool = True
    size: Side | Size | None = None
    resample: Annotated[int, Field(ge=0, le=5)] = 2
    crop_pct: Annotated[float, Field(ge=0.1, le=1)] | None = None
    do_center_crop: bool | None = None
    crop_size: Side | Size | None = None
    do_rescale: bool = True
    rescale_factor: Number = 1 / 255
    do_normalize: bool | None = None
    image_mean: Number | list[Number] | None = None
    image_std: Number | list[Number] | None = None
    do_flip_channel_order: bool | None = None


class Folder:
    """The files that came with a model, by their paths in its folder."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = {PurePosixPath(name): path for name, path in files.items()}

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def content(self, name: str) -> bytes:
        path = self._find(name)
        if path is None:
            raise BadRequest(
                f"the upload has no {quote(name)}, which its other files call for; use `fuseline upload FOLDER`, "
                f"or add -F {quote(f'file=@{name};filename={name}')}"
            )
        if path.stat().st_size > LARGEST_FILE:
            raise TooLarge(f"{quote(name)} is over the limit of {LARGEST_FILE} bytes; send the model's own file")
        return path.read_bytes()

    def json(self, name: str) -> Any:
        content = self.content(name)
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            if content.startswith(b"version https://git-lfs"):
                raise BadRequest(f"{quote(name)} is a Git LFS pointer; fetch the file with `git lfs pull`") from None
            raise BadRequest(f"{quote(name)} is not valid JSON ({error}); correct it, or download it again") from None

    def read(self, name: str, schema: type[Schema], required: bool = False) -> Schema:
        """A setting that is null, or a file that is absent and not required, has the schema's defaults."""
        if not required and name not in self:
            return schema()
        settings = self.json(name)
        if isinstance(settings, dict):
            settings = {key: value for key, value in settings.items() if value is not None}
        try:
            return TypeAdapter(schema).validate_python(settings)
        except ValidationError as error:
            problem = error.errors()[0]
            where = f" at {quote(problem['loc'][0])}" if problem["loc"] else ""
            raise BadRequest(
                f"{quote(name)} has {quote(problem['input'])}{where}: {problem['msg']}; correct it"
            ) from None

    def _find(self, name: str) -> Path | None:
        """Also under a further folder, as exporters put a tokenizer in `onnx/`. A stage's files are only its own."""
        wanted = PurePosixPath(name).parts
        found = [
            path
            for path in self._files
            if path.parts[-len(wanted) :] == wanted
            and (len(wanted) > 1 or not _STAGE_FOLDER.fullmatch(path.parent.name))
        ]
        return self._files[min(found, key=lambda path: (len(path.parts), path))] if found else None
