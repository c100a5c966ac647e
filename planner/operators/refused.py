"""What stays out, and why."""

from planner.importer.node import REFUSED

_REASONS = {
    "pictures are decoded on the host; send their pixels": "ImageDecoder",
    "strings cannot be searched, joined or split": (
        "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"
    ),
    "optional values are not supported": "Optional",
    "GGUF's block formats are not supported; use DequantizeLinear on 8-bit weights": "DequantizePacked",
    "training is not supported": " ".join(
        f"ai.onnx.preview.training.{op}" for op in ("Adagrad", "Adam", "Gradient", "Momentum")
    ),
}
REFUSED.update({op: reason for reason, ops in _REASONS.items() for op in ops.split()})
