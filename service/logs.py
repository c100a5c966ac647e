"""Logging, set up in the same way in the supervisor and in each frontend."""

import logging

from service.settings import Settings


def configure(settings: Settings) -> None:
    logging.basicConfig(level=settings.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    for library in ("uvicorn", "grpc", "python_multipart"):
        logging.getLogger(library).setLevel(logging.ERROR)
