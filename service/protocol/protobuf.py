"""The messages of `inference.GRPCInferenceService`, as far as the service reads or writes them.

They are built in a private descriptor pool, because tritonclient and kserve each register the same names in the default
one. A field is `type name=number`, where `[]` repeats, `{}` is a map from strings, and `?` is a member of a oneof.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from service.protocol.tensors import DTYPES

SERVICE = "inference.GRPCInferenceService"

_MODEL = "string name=1, string version=2"
_TENSOR = "string name=1, string datatype=2, int64[] shape=3"
_CHOICE = "bool? bool_param=1, int64? int64_param=2, string? string_param=3"
_CALL = "string model_name=1, string model_version=2, string id=3, InferParameter{} parameters=4"
_REPOSITORY = "string repository_name=1, string model_name=2, ModelRepositoryParameter{} parameters=3"
_COMPUTE = "StatisticDuration compute_input={}, StatisticDuration compute_infer={}, StatisticDuration compute_output={}"

_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "bool live=1",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready=1",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": "string name=1, string version=2, string[] extensions=3",
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": "bool ready=1",
    "ModelMetadataRequest": _MODEL,
    "TensorMetadata": _TENSOR,
    "ModelMetadataResponse": (
        "string name=1, string[] versions=2, string platform=3, TensorMetadata[] inputs=4, TensorMetadata[] outputs=5"
    ),
    "InferParameter": f"{_CHOICE}, double? double_param=4, uint64? uint64_param=5",
    "InferTensorContents": (
        "bool[] bool_contents=1, int32[] int_contents=2, int64[] int64_contents=3, uint32[] uint_contents=4, "
        "uint64[] uint64_contents=5, float[] fp32_contents=6, double[] fp64_contents=7, bytes[] bytes_contents=8"
    ),
    "InferTensor": f"{_TENSOR}, InferParameter{{}} parameters=4, InferTensorContents contents=5",
    "InferRequestedOutputTensor": "string name=1, InferParameter{} parameters=2",
    "ModelInferRequest": (
        f"{_CALL}, InferTensor[] inputs=5, InferRequestedOutputTensor[] outputs=6, bytes[] raw_input_contents=7"
    ),
    "ModelInferResponse": f"{_CALL}, InferTensor[] outputs=5, bytes[] raw_output_contents=6",
    "ModelStreamInferResponse": "string error_message=1, ModelInferResponse infer_response=2",
    "ModelConfigRequest": _MODEL,
    "ModelInput": "string name=1, DataType data_type=2, int64[] dims=4",
    "ModelOutput": ("string name=1, DataType data_type=2, int64[] dims=3, string label_filename=4"),
    "ModelParameter": "string string_value=1",
    "ModelDynamicBatching": "",
    "ModelConfig": (
        "string name=1, string platform=2, int32 max_batch_size=4, ModelInput[] input=5, ModelOutput[] output=6, "
        "string default_model_filename=8, ModelDynamicBatching? dynamic_batching=11, ModelParameter{} parameters=14, "
        "string backend=17"
    ),
    "ModelConfigResponse": "ModelConfig config=1",
    "ModelStatisticsRequest": _MODEL,
    "StatisticDuration": "uint64 count=1, uint64 ns=2",
    "InferStatistics": (
        "StatisticDuration success=1, StatisticDuration fail=2, StatisticDuration queue=3, "
        f"{_COMPUTE.format(4, 5, 6)}, StatisticDuration cache_hit=7, StatisticDuration cache_miss=8"
    ),
    "InferBatchStatistics": f"uint64 batch_size=1, {_COMPUTE.format(2, 3, 4)}",
    "ModelStatistics": (
        f"{_MODEL}, uint64 last_inference=3, uint64 inference_count=4, uint64 execution_count=5, "
        "InferStatistics inference_stats=6, InferBatchStatistics[] batch_stats=7"
    ),
    "ModelStatisticsResponse": "ModelStatistics[] model_stats=1",
    "RepositoryIndexRequest": "string repository_name=1, bool ready=2",
    "ModelIndex": f"{_MODEL}, string state=3, string reason=4",
    "RepositoryIndexResponse": "ModelIndex[] models=1",
    "ModelRepositoryParameter": f"{_CHOICE}, bytes? bytes_param=4",
    "RepositoryModelLoadRequest": _REPOSITORY,
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": _REPOSITORY,
    "RepositoryModelUnloadResponse": "",
}
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"

CONTENTS = {
    **{name: "int_contents" if name.startswith("I") else "uint_contents" for name in DTYPES if "INT" in name},
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64")},
}
"""The field of `InferTensorContents` that carries each datatype. The 16-bit floats have none."""

_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(owner: descriptor_pb2.DescriptorProto, text: str) -> None:
    kind, mark, name, number = re.findall(r"(\w+)(\S*) (\w+)=(\d+)", text)[0]
    field = owner.field.add(name=name, number=int(number))
    field.label = _Field.LABEL_REPEATED if mark in ("[]", "{}") else _Field.LABEL_OPTIONAL
    if mark == "{}":
        entry = owner.nested_type.add(name=f"{name.title()}Entry")
        entry.options.map_entry = True
        _add_field(entry, "string key=1")
        _add_field(entry, f"{kind} value=2")
        kind = f"{owner.name}.{entry.name}"
    if mark == "?":
        if not owner.oneof_decl:
            owner.oneof_decl.add(name="choice")
        field.oneof_index = 0
    if kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if kind == "DataType" else _Field.TYPE_MESSAGE
        field.type_name = f".inference.{kind}"


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    data_type = file.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for text in filter(None, fields.split(", ")):
            _add_field(message, text)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"inference.{name}")) for name in _MESSAGES
    }


MESSAGES = _build()
"""Message classes by name."""
