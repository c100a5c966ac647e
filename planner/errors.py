"""What the planner raises. Every message is written for the person who sent the model."""


class PlannerError(Exception):
    """The base of every refusal."""


class InvalidModel(PlannerError):
    """The file is not a well-formed ONNX model."""


class InvalidOptions(PlannerError):
    """An option is malformed, or names something that the model does not have."""


class UnsupportedModel(PlannerError):
    """The model is valid, but cannot be planned."""


class InvalidInput(PlannerError):
    """A request's tensors do not fit the model."""


class UnsafePlan(Exception):
    """The checker rejected a plan. This is a fault in the planner, never in the model."""
