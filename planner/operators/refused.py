"""What stays out, and why."""

from planner.importer.node import REFUSED

_REASONS = {
    "the size of its output depends on values": "Compress NonMaxSuppression NonZero Unique ImageDecoder",
    "strings cannot be searched, joined or split": (
        "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"
    ),
    "sequences are not supported": (
        "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
        "SequenceMap SplitToSequence"
    ),
    "optional values are not supported": "Optional",
    "GGUF's block formats are not supported; use DequantizeLinear on 8-bit weights": "DequantizePacked",
    "training is not supported": " ".join(
        f"ai.onnx.preview.training.{op}" for op in ("Adagrad", "Adam", "Gradient", "Momentum")
    ),
}
REFUSED.update({op: reason for reason, ops in _REASONS.items() for op in ops.split()})
