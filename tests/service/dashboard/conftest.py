"""The dashboard in Chromium, against a real server that has keys."""

import shutil

import numpy as np
import pytest
from onnx import helper
from playwright.sync_api import expect, sync_playwright

from bench import tiny_models
from bench.server import Server
from tests.service.dashboard.browsing import KEYS
from tests.service.support import EIGHT_ROWS, LINEAR

CHROMIUM = shutil.which("chromium")
expect.set_options(timeout=60_000)

_PORTS = {"ids": np.int64, "mask": np.int64}
MIRROR = tiny_models.build(
    [helper.make_node("Identity", [name], [f"same_{name}"]) for name in _PORTS],
    {name: (dtype, ["batch", "length"]) for name, dtype in _PORTS.items()},
    {f"same_{name}": (dtype, ["batch", "length"]) for name, dtype in _PORTS.items()},
)


@pytest.fixture(scope="session")
def keyed(tmp_path_factory, server_env):
    """With `linear` and `mirror`, which tests leave as they are."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with Server(tmp_path_factory.mktemp("dashboard"), env=server_env | KEYS) as running:
        running.http.headers["Authorization"] = "Bearer admin-key"
        running.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        running.upload("mirror", MIRROR, "max=batch:2,length:150000")
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


@pytest.fixture(scope="module")
def browser(keyed):
    """For one module only, since Playwright keeps an event loop running that other tests would trip over."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def page(browser, keyed):
    """At the form that asks for a key. It must raise no error, and ask nothing of any other address."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, base_url=keyed.url, reduced_motion="reduce") as context:
        tab, errors, addresses = context.new_page(), [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda note: "Content Security Policy" in note.text and errors.append(note.text))
        tab.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
        tab.goto("/")
        yield tab
    assert errors == []
    assert all(address.startswith(f"{keyed.url}/") for address in addresses)
