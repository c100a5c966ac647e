"""The message classes of `inference.proto`.

They are built in a private descriptor pool, because tritonclient and kserve each register the same names in the default
one.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from service.protocol.tensors import DTYPES

SERVICE = "inference.GRPCInferenceService"

CONTENTS = {
    **{name: "int_contents" if name.startswith("I") else "uint_contents" for name in DTYPES if "INT" in name},
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
"""The field of `InferTensorContents` that carries each datatype. The 16-bit floats have none."""


def _load() -> dict[str, Any]:
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(
        (files("service.protocol") / "inference.binpb").read_bytes()
    ).file
    messages = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(message) for name, message in messages.items()}


MESSAGES = _load()
"""Message classes by name."""
