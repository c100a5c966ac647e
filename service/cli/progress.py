"""Shows what the server is doing with an upload, while the upload's own request waits."""

import sys
import threading
from contextlib import suppress
from typing import Self

import httpx
from tqdm import tqdm

from service.catalog import activity_of

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 2


class ServerProgress:
    """On a terminal it is one line that changes, with the time taken. Elsewhere each activity gets a line."""

    def __init__(self, client: httpx.Client, name: str) -> None:
        self._client, self._name = client, name
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def follow(self) -> None:
        self._thread.start()

    def _show(self) -> None:
        shown = "waiting for the server"
        with tqdm(desc=shown, bar_format="[{elapsed}] {desc}", leave=False, disable=None) as line:
            while not self._done.wait(_POLL_SECONDS):
                text = self._ask() or shown
                if not line.disable:
                    line.set_description_str(text)
                elif activity_of(text) != activity_of(shown):
                    print(text, file=sys.stderr)
                shown = text

    def _ask(self) -> str | None:
        """None if the answer is from a replica that did not take the upload, or from an older server."""
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            uploads = self._client.get("/api/uploads", timeout=_PATIENCE_SECONDS).json()
            newest = [upload for upload in uploads if upload["name"] == self._name][-1]
            return str(newest["detail"] or newest["state"])
        return None
