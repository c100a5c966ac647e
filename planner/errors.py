"""What the planner raises. Every message is written for the person who sent the model."""

from collections.abc import Mapping


class PlannerError(Exception):
    """The base of every refusal."""


class InvalidModel(PlannerError):
    """The file is not a well-formed ONNX model."""


class UnreadableFile(InvalidModel):
    """A file is missing, cut off or of another format, as opposed to a graph that is wrong."""


class InvalidOptions(PlannerError):
    """An option is malformed, or names something that the model does not have."""


class UnsupportedModel(PlannerError):
    """The model is valid, but cannot be planned."""


class InvalidInput(PlannerError):
    """A request's tensors do not fit the model. Where other options would take them, `bounds` and `hot` say which."""

    def __init__(self, message: str, bounds: Mapping[str, int] = {}, hot: Mapping[str, int] = {}) -> None:
        super().__init__(message)
        self.bounds, self.hot = dict(bounds), dict(hot)


class UnsafePlan(Exception):
    """The checker rejected a plan. This is a fault in the planner, never in the model."""
