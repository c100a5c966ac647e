"""Logging, set up in the same way in the supervisor and in each frontend. Workers log through the supervisor."""

import json
import logging
import re
from datetime import UTC, datetime

from service.settings import Settings

_PLAIN = re.compile(r"[\w.:/+-]+", re.ASCII)


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    # At its debug level, the S3 client would log request headers.
    for library in ("uvicorn", "grpc", "python_multipart", "boto3", "botocore", "s3transfer", "urllib3"):
        logging.getLogger(library).setLevel(logging.ERROR)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """What the caller passed as `extra={"fields": ...}`."""
    return getattr(record, "fields", {})


class _Text(logging.Formatter):
    """The message, then `key=value` pairs. Control characters are escaped, so no name can forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {key}={v if _PLAIN.fullmatch(str(v)) else json.dumps(v)}" for key, v in _fields(record).items())
        line = super().formatMessage(record) + "".join(pairs)
        if line.isprintable():
            return line
        return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)
