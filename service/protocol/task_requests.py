"""The bodies of the text and picture routes, as OpenAI, Cohere, Jina and text-embeddings-inference spell them.

Unknown keys are ignored, and `null` means the default.
"""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StrictInt, ValidationError

from service.errors import BadRequest, TooLarge, quote
from service.protocol.large_json import check_values

MAX_INPUTS = 2048
MAX_JSON_BYTES = 32 << 20
_MAX_VALUES = 1 << 21
"""Room for 1,000 token ids in each input."""
MAX_DEPTH = 64
"""Of a document that is an object. A much deeper one could not be pickled by the helper that reads it."""


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _listed_ids(value: object) -> object:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _listed(value)


def _shallow(document: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inner = (value for one in level for value in (one.values() if isinstance(one, dict) else one))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return document
    raise BadRequest(f"a document is nested over {MAX_DEPTH} levels deep, which is the limit; send only its text")


_MANY = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
Count = Annotated[int, Field(gt=0)]
Texts = Annotated[list[str], _MANY]
TextOrTexts = Annotated[Texts, BeforeValidator(_listed, json_schema_input_type=str | Texts)]
Ids = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]
TextsOrIds = Annotated[list[str | Ids], _MANY]
Embeddable = Annotated[TextsOrIds, BeforeValidator(_listed_ids, json_schema_input_type=str | Ids | TextsOrIds)]
Document = Annotated[dict[str, Any], AfterValidator(_shallow)]
TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]
Side = Annotated[Literal["left", "right"], BeforeValidator(lambda side: str(side).lower())]


class TaskRequest(BaseModel):
    example: ClassVar[dict[str, Any]] = {"model": "NAME", "inputs": "A sentence."}

    model: str | None = Field(None, description="`NAME` or `NAME:VERSION`. It can be left out where only one fits.")

    @classmethod
    def decode(cls, body: bytes) -> Self:
        """It may have a byte-order mark, or be in UTF-16."""
        check_values(body, _MAX_VALUES)
        try:
            fields = json.loads(body)
        except UnicodeDecodeError as error:
            raise BadRequest(f"the body is not UTF-8 text at byte {error.start}; send it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"the body is not valid JSON ({error}); {cls._advice()}") from None
        if not isinstance(fields, dict):
            raise BadRequest(f"the body is {quote(fields)}, not an object; {cls._advice()}")
        return cls.check({key: value for key, value in fields.items() if value is not None})

    @classmethod
    def check(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = max(error.errors(), key=lambda problem: (problem["type"] == "too_long", len(problem["loc"])))
        key, *inner = problem["loc"]
        where = f"{key}{''.join(f'[{step}]' for step in inner if isinstance(step, int))}"
        where = str(inner[0]) if key == "parameters" and inner else where
        if problem["type"] == "missing" and inner and key != "parameters":
            where += f".{inner[-1]}"
        if problem["type"] == "too_long" and problem["ctx"]["max_length"] == MAX_INPUTS:
            raise TooLarge(f"{where} has over {MAX_INPUTS} items, which is the limit; send them in several calls")
        found = "missing" if problem["type"] == "missing" else quote(problem["input"])
        raise BadRequest(f"{where} is {found} ({problem['msg']}); {cls._advice()}")

    @classmethod
    def _advice(cls) -> str:
        return f"write it as in {json.dumps(cls.example)}"


class Truncating(TaskRequest):
    truncate: bool = Field(True, description="If false, a text over the model's length gets a 413.")
    truncation_direction: Side | None = Field(None, description="The side that is cut off. The model has a default.")


class Embedding(Truncating):
    dimensions: Count | None = Field(None, description="Keep only this many numbers, and then normalise.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, to put before each text.")


class EmbeddingsRequest(Embedding):
    example: ClassVar = {"input": ["A sentence.", "Another."]}

    input: Embeddable = Field(description="Texts, or the model's own token ids with its special ones.")
    encoding_format: Literal["float", "base64"] = "float"


class EmbedRequest(Embedding):
    example: ClassVar = {"inputs": ["A sentence.", "Another."]}

    inputs: Embeddable
    normalize: bool = True


class RerankRequest(Truncating):
    example: ClassVar = {"query": "What is the capital of Peru?", "texts": ["Lima is.", "Cats sleep."]}

    query: str
    texts: Texts
    raw_scores: bool = Field(False, description="Logits, and not scores from 0 to 1.")
    return_text: bool = False


class RankDocumentsRequest(Truncating):
    example: ClassVar = {"query": "What is the capital of Peru?", "documents": ["Lima is.", "Cats sleep."]}

    query: str
    documents: Annotated[list[str | Document], _MANY]
    top_n: Count | None = None
    return_documents: bool = False
    rank_fields: Texts = Field(["text"], description="The keys that are read, where a document is an object.")
    max_tokens_per_doc: Count | None = None


class PipelineParameters(BaseModel):
    top_k: Count | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class PredictRequest(Truncating):
    example: ClassVar = {"inputs": [["A text."], ["A premise.", "A hypothesis."]]}

    inputs: str | Annotated[list[str | TextOrPair], _MANY] = Field(
        description="A text, a pair, or a list of lists that each hold one of those. Or a picture in base64."
    )
    raw_scores: bool = Field(False, description="Logits, and not scores from 0 to 1.")
    parameters: PipelineParameters | None = Field(
        None, description="As huggingface_hub sends them. One text then gets a nested list, which that client expects."
    )


class TokenizeRequest(TaskRequest):
    example: ClassVar = {"inputs": "A sentence."}

    inputs: TextOrTexts
    add_special_tokens: bool = True
    prompt_name: str | None = None
