"""The dashboard in Chromium, against a real server that has keys."""

import shutil

import numpy as np
import pytest
from onnx import helper
from playwright.sync_api import expect, sync_playwright

from bench import tiny_models
from bench.server import Server
from tests.service.dashboard.browsing import KEYS, MARKUP
from tests.service.support import EIGHT_ROWS, LINEAR
from tests.service.tasks.folders import write

CHROMIUM = shutil.which("chromium")
PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)

_PORTS = {"ids": np.int64, "mask": np.int64}
MIRROR = tiny_models.build(
    [helper.make_node("Identity", [name], [f"same_{name}"]) for name in _PORTS],
    {name: (dtype, ["batch", "length"]) for name, dtype in _PORTS.items()},
    {f"same_{name}": (dtype, ["batch", "length"]) for name, dtype in _PORTS.items()},
)
WORDS = tiny_models.build([helper.make_node("Identity", ["x"], ["y"])], {"x": (object, ["n"])}, {"y": (object, ["n"])})
PET_LABELS = ["cat", MARKUP, "fox"]
PETS = {
    "config.pbtxt": b'max_batch_size: 8 output [{ name: "y" label_filename: "labels.txt" }]',
    "labels.txt": "\n".join(PET_LABELS).encode(),
    "1/model.onnx": LINEAR.onnx,
}


@pytest.fixture(scope="session")
def keyed(tmp_path_factory, server_env):
    """With `linear`, `mirror`, `words` and the Triton folder `pets`, which tests leave as they are."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    pets = write(tmp_path_factory.mktemp("triton") / "pets", PETS)
    with Server(tmp_path_factory.mktemp("dashboard"), pets, env=server_env | KEYS) as running:
        running.http.headers["Authorization"] = "Bearer admin-key"
        running.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        running.upload("mirror", MIRROR, "max=batch:2,length:150000")
        running.upload("words", WORDS, "max=n:8")
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


@pytest.fixture(scope="module")
def tab(keyed):
    """For one module only, since Playwright keeps an event loop running that other tests would trip over."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic", "--disable-gpu"])
        permissions = ["clipboard-read", "clipboard-write"]
        opened = browser.new_page(permissions=permissions, base_url=keyed.url, reduced_motion="reduce")
        opened.set_default_timeout(PATIENCE_MS)
        opened.on("dialog", lambda dialog: dialog.accept())
        yield opened


@pytest.fixture
def page(tab, keyed):
    """At the form that asks for a key. It must raise no error, and ask nothing of any other address."""
    errors, addresses = [], []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda note: "Content Security Policy" in note.text and errors.append(note.text),
        "request": lambda request: addresses.append(request.url.removeprefix("blob:")),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.goto("/")
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.context.set_offline(False)
    tab.unroute_all(behavior="ignoreErrors")
    tab.goto("/health")
    tab.evaluate("sessionStorage.clear()")
    assert errors == []
    assert all(address.startswith(f"{keyed.url}/") for address in addresses)
