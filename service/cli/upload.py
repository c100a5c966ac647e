"""`fuseline upload`."""

import argparse
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from tqdm import tqdm

import planner
from service.cli import sources
from service.cli.progress import ServerProgress
from service.cli.shared import CommandError, add_model_options, model_options
from service.model_files.files import MODEL, beside, check_model_name, companions, data_key

_PIECE = 1 << 20
_ROUTES = {
    "embed": ["/v1/embeddings"],
    "rerank": ["/v1/rerank"],
    "classify": ["/predict"],
    "generate": ["/v1/completions"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=sources.HELP)
    sources.add_file_flag(parser)
    parser.add_argument("--name", help="the model's name (default: its file's or folder's)")
    parser.add_argument(
        "--url",
        default=os.environ.get("FUSELINE_URL") or "http://127.0.0.1:8000",
        help="the server, or FUSELINE_URL (default: %(default)s); its key is read from FUSELINE_ADMIN_KEY",
    )
    add_model_options(parser, tasks=True)


def run(arguments: argparse.Namespace) -> None:
    options = model_options(arguments)
    model = sources.find(arguments.model, arguments.file, arguments.name)
    name = model.name
    check_model_name(name)
    locations = planner.external_files(model.path)
    files = beside(model.path, locations)
    parts = [("model", MODEL, model.path)]
    parts += {data_key(location): ("data", location, files[data_key(location)]) for location in locations}.values()
    parts += [("file", file_name, path) for file_name, path in companions(model.companions).items()]
    url = arguments.url.rstrip("/") if "://" in arguments.url else f"http://{arguments.url}"
    key = os.environ.get("FUSELINE_ADMIN_KEY", "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        # The outcome comes from waiting on the one request, and not from polling, so it works behind a load balancer.
        with (
            httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(60, read=None)) as client,
            ServerProgress(client, name) as progress,
        ):
            form = _Form(parts, progress.follow)
            path, query = f"/api/models/{name}", tuple(options.pairs())
            response = client.put(path, params=query, headers=form.headers, content=form)
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise CommandError(f"no answer from {url}: {error}; start `fuseline serve`, or pass --url") from None
    version = _answer(response)
    routes = [*_ROUTES.get(version.get("task"), ()), f"/v2/models/{name}/infer"]
    print(f"{name} version {version['version']} is serving at {' and '.join(url + route for route in routes)}")
    for note in version["notes"]:
        print(f"  {note}")


class _Form:
    """A multipart body that is read from disk as it is sent, with a progress bar on a terminal."""

    def __init__(self, parts: list[tuple[str, str, Path]], on_sent: Callable[[], None]) -> None:
        self._on_sent = on_sent
        boundary = uuid.uuid4().hex
        disposition = "\r\n--{}\r\nContent-Disposition: form-data; name=\"{}\"; filename*=UTF-8''{}\r\n\r\n"
        self._parts = [
            (disposition.format(boundary, part, quote(file_name, safe="")).encode(), path)
            for part, file_name, path in parts
        ]
        self._end = f"\r\n--{boundary}--\r\n".encode()
        self._size = sum(path.stat().st_size for _, path in self._parts)
        self.headers = {
            "Content-Type": f"multipart/form-data; boundary={boundary}",
            "Content-Length": str(self._size + sum(len(head) for head, _ in self._parts) + len(self._end)),
        }

    def __iter__(self) -> Iterator[bytes]:
        with tqdm(total=self._size, desc="Sending", unit="B", unit_scale=True, disable=None) as progress:
            for head, path in self._parts:
                yield head
                with path.open("rb") as file:
                    while piece := file.read(_PIECE):
                        yield piece
                        progress.update(len(piece))
        yield self._end
        print(f"Sent {self._size:,} bytes.", file=sys.stderr)
        self._on_sent()


def _answer(response: httpx.Response) -> Any:
    try:
        answer = response.json()
        if response.status_code == httpx.codes.CREATED:
            return answer
        problem = answer["error"]
    except (ValueError, KeyError, TypeError):
        problem = "the answer is not Fuseline's; check --url"
    raise CommandError(f"{problem} (HTTP {response.status_code})")
