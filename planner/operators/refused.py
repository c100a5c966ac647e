"""What stays out, and why."""

from planner.importer.node import REFUSED

_REASONS = {
    "the size of its output depends on values": "Compress NonMaxSuppression NonZero Unique ImageDecoder",
    "its result is random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "strings and text features are not supported": (
        "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"
    ),
    "sequences are not supported": (
        "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
        "SequenceMap SplitToSequence"
    ),
    "optional values are not supported": "Optional OptionalGetElement OptionalHasElement",
}
REFUSED.update({op: reason for reason, ops in _REASONS.items() for op in ops.split()})
