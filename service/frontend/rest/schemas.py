"""The shapes of JSON bodies, for the API reference and for every route but `infer`, which reads its own bytes."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from service.catalog import State
from service.protocol.tensors import DATATYPES, MAX_RANK
from service.task import Kind


class Health(BaseModel):
    live: bool
    ready: bool


class ModelReady(BaseModel):
    name: str
    ready: bool


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(description="-1 is a size that each request chooses.")
    labels: list[int | str] | None = Field(
        None, description="The class in each column, where it is known.", exclude_if=lambda labels: labels is None
    )


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int] = Field(description="Without the batch axis, if `max_batch_size` is above 0.")


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]
    dynamic_batching: dict[str, Any] | None = None
    sequence_batching: dict[str, Any] | None = None
    parameters: dict[str, dict[str, str]] | None = Field(None, description="`OUTPUT.labels`, for a ZipMap's output.")


class Duration(BaseModel):
    count: int
    ns: int


class BatchStatistics(BaseModel):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class ModelStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since the Unix epoch.")
    inference_count: int = Field(description="Rows that were answered.")
    execution_count: int = Field(description="Batches that were run.")
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]


class Statistics(BaseModel):
    model_stats: list[ModelStatistics]


class IndexRequest(BaseModel):
    ready: bool | None = Field(None, description="List only the versions that can serve.")


class IndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str | None = None


class LoadRequest(BaseModel):
    parameters: dict[str, Any] | None = Field(
        None, description="`config` holds a model configuration as JSON text, and `file:1/model.onnx` a file in base64."
    )


class InputParameters(BaseModel):
    binary_data_size: int | None = Field(None, ge=0, description="The tensor's bytes follow the JSON, and not `data`.")


class RequestInput(BaseModel):
    name: str
    datatype: str = Field(json_schema_extra={"enum": [*DATATYPES.values()]})
    shape: list[int] = Field(max_length=MAX_RANK)
    data: Any = Field(None, description='Flat or nested. Floats may also be "NaN", "Infinity" and "-Infinity".')
    parameters: InputParameters | None = None


class OutputParameters(BaseModel):
    binary_data: bool | None = Field(None, description="Overrides the request's `binary_data_output`.")
    classification: int | None = Field(None, ge=0, description="Answer with this many `score:index` strings.")


class RequestOutput(BaseModel):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(BaseModel):
    binary_data_output: bool | None = None
    timeout: int | None = Field(None, ge=0, description="In microseconds.")
    priority: int | None = Field(None, ge=0, description="1 is the most urgent; 0 comes after all others.")
    seed: int | None = Field(None, ge=0, description="Makes random operators repeat.")
    sequence_id: int | str | None = Field(None, description="Makes the request a step of this sequence.")
    sequence_start: bool | None = None
    sequence_end: bool | None = None


class InferenceRequest(BaseModel):
    id: str | None = Field(None, description="Echoed in the answer.")
    inputs: list[RequestInput]
    outputs: list[RequestOutput] | None = Field(None, description="All of them, if left out.")
    parameters: RequestParameters | None = None


class ResponseOutput(TensorMetadata):
    data: list[Any] | None = Field(None, description="Flat, in row-major order.")
    parameters: InputParameters | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[ResponseOutput]


class Memory(BaseModel):
    persistent: int = Field(description="Bytes of weights, once on each device.")
    workspace: int = Field(description="Bytes of the arena that all models on a lane share.")
    state: int | None = Field(None, description="Bytes of the sequences' slots, on each device.")


class Version(BaseModel):
    name: str
    version: str
    state: State | Literal["isolated"]
    reason: str | None = Field(None, description="Why it failed.")
    options: list[tuple[str, str]] = []
    resident: bool | None = Field(None, description="False while it is evicted. Its next request brings it back.")
    task: Kind | None = Field(None, description="What it does with texts or pictures, if it takes those.")
    precision: str | None = None
    check_error: float | None = Field(None, description="The largest relative error that the upload check measured.")
    bounds: dict[str, int] | None = Field(None, description="The largest size of each dimension.")
    hot: list[dict[str, int]] | None = None
    batching: str | None = Field(None, description="The dimension along which requests merge and split, if any.")
    packing: str | None = Field(None, description="The dimension in which requests of one batch may differ, if any.")
    memory: Memory | None = None
    inputs: list[TensorMetadata] | None = None
    outputs: list[TensorMetadata] | None = None
    notes: list[str] | None = Field(None, description="What the planner decided, such as default bounds.")


class Model(BaseModel):
    name: str
    version: str | None = Field(description="The version that serves requests which name none.")
    state: State | Literal["isolated"] = Field(description="Of that version, or else of the newest.")
    versions: list[Version]


class Upload(BaseModel):
    id: str
    name: str
    state: Literal["planning", "loading", "checking", "storing", "ready", "failed"]
    detail: str | None = Field(None, description="For people to read, such as `compiling 12 of 40 kernels`.")
    version: str | None = Field(None, description="Once it is ready.")
    error: str | None = Field(None, description="Once it has failed.")
    status: int | None = Field(None, description="The status that the upload would have got, had it waited.")


class Deleted(BaseModel):
    name: str
    versions: list[str]
