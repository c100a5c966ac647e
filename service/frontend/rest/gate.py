"""The front door: it checks access, sends inference down a path of its own, and leaves all else to FastAPI."""

import re
from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from service.errors import ApiError, NotFound, WrongMethod, as_api_error
from service.frontend.access import Role
from service.frontend.operations import Operations
from service.frontend.rest import swagger
from service.frontend.rest.answering import answer
from service.frontend.rest.app import create_app
from service.frontend.rest.body import Buffers
from service.frontend.rest.exchange import EXCHANGE, Exchange
from service.frontend.rest.infer import infer
from service.frontend.rest.repeats import Repeat, Repeats
from service.frontend.rest.replies import send_error
from service.frontend.rest.tasks.routes import ROUTES as TASK_ROUTES
from service.frontend.rest.tasks.routes import run_task
from service.frontend.telemetry.record import RequestRecord

_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_HEALTH = ("/v2/health/live", "/v2/health/ready", "/health")
_PAGES = ("/", "/openapi.json", *swagger.PATHS)
"""These hold nothing about the server's models, and are where a person goes to enter a key."""


class Gate:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._metrics_port = operations.settings.metrics_port
        self._buffers = Buffers(operations.settings.max_request_bytes)
        self._repeats = Repeats(operations, self._buffers)
        self._app = create_app(operations, self._buffers)

    def repeat(self, scope: Scope, exchange: Exchange, hand_over: Callable[[], None]) -> Repeat | None:
        """For a request whose headers have come, if it may need no task. One that is refused needs one."""
        if scope["path"] not in self._repeats.routes or scope["method"] != "POST":
            return None
        try:
            self._admit(scope, exchange.headers, Role.USER)
            return self._repeats.consider(exchange, hand_over)
        except ApiError:
            return None

    def _admit(self, scope: Scope, headers: dict[bytes, bytes], role: Role) -> None:
        if scope["server"][1] == self._metrics_port and scope["path"] != "/metrics":
            raise NotFound("this is the metrics port, which serves only /metrics")
        if scope["path"] not in _HEALTH:
            access = self._operations.access
            access.check_browser(scope["method"], headers)
            access.check_key(role, headers.get(b"authorization"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope.pop(EXCHANGE)
        method, path, headers = scope["method"], scope["path"], exchange.headers
        inference = _INFER.fullmatch(path)
        try:
            self._admit(scope, headers, Role.USER if inference else role_for(method, path))
        except Exception as error:
            await send_error(send, as_api_error(error), path=path)
            return
        if method == "POST" and (inference or path in TASK_ROUTES):
            operations = self._operations
            record = exchange.record or RequestRecord("http", headers, started_ns=exchange.started_ns)
            if inference:
                name, version = inference.groups("")
                work = infer(operations, self._buffers, self._repeats, name, version, exchange, record)
            else:
                work = run_task(operations, self._buffers, exchange, record)
            await answer(operations, exchange, record, work)
        elif inference or (path in TASK_ROUTES and path not in _PAGES):
            await send_error(send, WrongMethod(f"{method} is not allowed here; use POST"), [(b"allow", b"POST")], path)
        else:
            await self._app({**scope, "method": "GET"} if method == "HEAD" else scope, receive, send)


def role_for(method: str, path: str) -> Role:
    """A route that is not known to change nothing is the administrator's."""
    if method in ("GET", "HEAD"):
        return Role.ANYONE if path in _PAGES + _HEALTH else Role.USER
    reads = path == "/v2/repository/index" or path in TASK_ROUTES or _INFER.fullmatch(path)
    return Role.USER if reads else Role.ADMIN
