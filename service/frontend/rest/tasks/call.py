"""One call of a task route, from its body to the model that answers it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import orjson

from gpu_runtime import DamagedPlan, UnknownModel
from service.catalog import Entry, ServedTask
from service.errors import BadRequest, NotFound, TooLarge
from service.frontend.operations import Operations
from service.frontend.tasks import choice
from service.frontend.tasks.choice import Need
from service.frontend.tasks.pictures import HOW_TO_SEND, SIGNATURE
from service.frontend.tasks.runner import Matrix, TaskRunner
from service.frontend.tasks.tokenizing import TokenizerLost, Truncation
from service.frontend.telemetry.record import RequestRecord
from service.protocol.large_json import LARGE_JSON
from service.protocol.task_requests import MAX_JSON_BYTES, TaskRequest, Truncating

Request = TypeVar("Request", bound=TaskRequest)
Result = TypeVar("Result")

_NUMBERS_AT_ONCE = 1 << 16


@dataclass
class Call:
    operations: Operations
    record: RequestRecord
    query: dict[str, str]
    body: bytes = b""

    @property
    def runner(self) -> TaskRunner:
        return self.operations.tasks

    @property
    def is_picture(self) -> bool:
        """A body that is declared a picture but is JSON after all is taken as JSON."""
        declared = self.record.headers.get(b"content-type", b"").startswith(b"image/")
        return bool(SIGNATURE.match(self.body)) or (declared and not self.body[:64].lstrip().startswith(b"{"))

    async def read(self, schema: type[Request]) -> Request:
        """The body, whatever its Content-Type says."""
        if self.is_picture:
            raise BadRequest("the body is a picture, and this route takes JSON; send pictures to /predict")
        if self.body.startswith(b"--") and self.record.headers.get(b"content-type", b"").startswith(b"multipart/"):
            raise BadRequest(f"the body is a multipart form; send JSON, or a picture to /predict {HOW_TO_SEND}")
        if len(self.body) > MAX_JSON_BYTES:
            raise TooLarge(f"the JSON is over the limit of {MAX_JSON_BYTES} bytes; send it in several calls")
        if len(self.body) > LARGE_JSON:
            return await self.operations.helpers.run(schema.decode, self.body)
        return schema.decode(self.body)

    async def run(self, named: str | None, need: Need, work: Callable[[ServedTask], Awaitable[Result]]) -> Result:
        """Do the work with the model that the call names, and once more if that changed on the way."""
        operations, named = self.operations, self.query.get("model") or named
        last_try = False
        while True:
            entry = await find(operations, named, need, self.record)
            assert entry.task
            try:
                return await work(entry.task)
            except (DamagedPlan, TokenizerLost):
                if last_try:
                    raise
                await operations.supervisor.call("replan", entry.key)
            except UnknownModel:
                if last_try:
                    raise operations.catalog.refusal(entry.name, entry.version) from None
            last_try = True


async def find(operations: Operations, named: str | None, need: Need, record: RequestRecord | None = None) -> Entry:
    """A version that is ready, and whose task meets the need."""
    catalog = operations.catalog
    name, version = choice.choose(catalog, named, need)
    try:
        entry = await operations.find(name, version)
    except NotFound:
        if catalog.versions(name):
            raise
        raise choice.unknown(catalog, name, need) from None
    if record:
        record.model, record.version = entry.name, entry.version
    choice.check_fit(entry, need)
    return entry


def truncation(request: Truncating, second_text: int | None = None) -> Truncation:
    return Truncation(request.truncate, request.truncation_direction, second_text)


def dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


async def list_rows(rows: Matrix, describe: Callable[[int, Matrix], object]) -> bytes:
    """A JSON array with an item for each row. A large one is written in steps, between which other requests go on."""
    step = max(_NUMBERS_AT_ONCE // rows.shape[1], 1)
    pieces = []
    for start in range(0, len(rows), step):
        if start:
            await asyncio.sleep(0)
        pieces.append(dumps([describe(*row) for row in enumerate(rows[start : start + step], start)])[1:-1])
    return b"[%b]" % b",".join(pieces)
