"""Every refusal that a client can get, and the one mapping from other layers' errors onto them."""

import errno
import logging
import reprlib
from typing import ClassVar

import gpu_runtime
import planner
from service import store

log = logging.getLogger(__name__)


class ApiError(Exception):
    """The message says what is wrong, where, and what to do. It never holds a server path."""

    status: ClassVar[int] = 500
    grpc_code: ClassVar[str] = "INTERNAL"
    step: "gpu_runtime.SequenceStep | None" = None
    """Of a request that could be read only so far."""

    @property
    def message(self) -> str:
        return str(self.args[0]).encode(errors="backslashreplace").decode()

    @property
    def headers(self) -> dict[str, str]:
        return {}


class BadRequest(ApiError):
    status, grpc_code = 400, "INVALID_ARGUMENT"


class Unauthorized(ApiError):
    status, grpc_code = 401, "UNAUTHENTICATED"

    @property
    def headers(self) -> dict[str, str]:
        return {"WWW-Authenticate": 'Bearer realm="fuseline", Basic realm="fuseline"'}


class Forbidden(ApiError):
    status, grpc_code = 403, "PERMISSION_DENIED"


class NotFound(ApiError):
    status, grpc_code = 404, "NOT_FOUND"


class WrongMethod(ApiError):
    status, grpc_code = 405, "UNIMPLEMENTED"


class TooLarge(ApiError):
    status, grpc_code = 413, "RESOURCE_EXHAUSTED"


class Unsupported(ApiError):
    status, grpc_code = 422, "FAILED_PRECONDITION"


class ClientGone(ApiError):
    """Only ever recorded, as nobody is left to hear it."""

    status, grpc_code = 499, "CANCELLED"


class Unavailable(ApiError):
    status, grpc_code = 503, "UNAVAILABLE"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(self.retry_after)}


class TimedOut(ApiError):
    status, grpc_code = 504, "DEADLINE_EXCEEDED"


class NoRoom(ApiError):
    status, grpc_code = 507, "RESOURCE_EXHAUSTED"


_REFUSALS: tuple[tuple[type[Exception], type[ApiError]], ...] = (
    (planner.UnsupportedModel, Unsupported),
    (planner.PlannerError, BadRequest),
    (gpu_runtime.UnknownModel, NotFound),
    (gpu_runtime.UnknownSequence, BadRequest),
    (gpu_runtime.BuildFailed, Unsupported),
    (gpu_runtime.TimedOut, TimedOut),
    (gpu_runtime.OverBudget, NoRoom),
    (gpu_runtime.RuntimeFailure, Unavailable),
    (store.NotStored, NotFound),
    (store.StoreFull, NoRoom),
    (store.StoreError, Unavailable),
)


def as_api_error(error: BaseException) -> ApiError:
    """What the client hears. A fault of the server's own is logged, and its text is withheld."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, gpu_runtime.Unavailable):
        return Unavailable(str(error), error.retry_after)
    for cause, refusal in _REFUSALS:
        if isinstance(error, cause):
            return refusal(str(error))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return NoRoom("the server's disk is full; free some space or delete a model, then try again")
    log.error("a request met an unexpected fault", exc_info=error)
    return ApiError("the server met an unexpected fault; its log has the details")


_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel, _SHORT.maxlist = 160, 2, 8


def quote(value: object) -> str:
    """A client's value as one short line, which is safe in a message, a header or a log."""
    return _SHORT.repr(value)
