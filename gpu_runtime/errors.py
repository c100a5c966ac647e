"""What the runtime raises, beside the planner's `InvalidInput`. Every message can be shown to a client."""


class RuntimeFailure(Exception):
    """The base of the runtime's errors."""


class NoDevice(RuntimeFailure):
    """No working device matches what was asked for. The message says how to fix that."""


class DeviceError(RuntimeFailure):
    """The driver failed. Nothing on the device can be trusted afterwards."""


class BuildFailed(RuntimeFailure):
    """The device's compiler refused a kernel. The device itself is sound."""


class GroupTooLarge(BuildFailed):
    """The kernel builds, but the device cannot give it as many work-items as it is written for."""


class DamagedPlan(RuntimeFailure):
    """A model's folder is missing, cut short or unreadable. Planning the model again fixes it."""


class UnknownModel(RuntimeFailure):
    """No model is loaded under this key (HTTP 404)."""


class UnknownSequence(RuntimeFailure):
    """A step is no start, and the model does not hold its sequence (HTTP 400)."""


def unknown_sequence(sequence_id: int | str) -> UnknownSequence:
    return UnknownSequence(
        f"sequence {sequence_id!r} is not live: it was never started, has ended or expired, or was lost with its "
        "worker or with a step's answer; start again, with sequence_start"
    )


class Unavailable(RuntimeFailure):
    """The request did not run, and may be sent again after `retry_after` seconds (HTTP 503)."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Overloaded(Unavailable):
    """A queue is full, or live sequences hold the slots or the memory that is needed (HTTP 503)."""


class TimedOut(RuntimeFailure):
    """The request's timeout passed before its answer came (HTTP 504)."""


class OverBudget(RuntimeFailure):
    """The model cannot fit in a device's memory budget, even alone (HTTP 507).

    `room` is the workspace with which it would fit, or 0 if lower bounds would not help.
    """

    def __init__(self, message: str, needed: int = 0, available: int = 0, room: int = 0) -> None:
        super().__init__(message)
        self.needed = needed
        self.available = available
        self.room = room
