"""The dashboard in Chromium, against a real server that has keys."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from bench.server import Server
from tests.service.support import ECHO, EIGHT_ROWS, LINEAR, refusal, traffic, with_external_data

CHROMIUM = shutil.which("chromium")
KEYS = {"FUSELINE_ADMIN_KEY": "admin-key", "FUSELINE_API_KEY": "api-key"}
MARKUP = '<img src="x" id="injected">'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, server_env):
    with Server(tmp_path_factory.mktemp("dashboard"), env=server_env | KEYS) as running:
        running.http.headers["Authorization"] = "Bearer admin-key"
        running.upload("linear", LINEAR.onnx, EIGHT_ROWS)
        yield running


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def page(browser, keyed):
    """At the form that asks for a key. It must raise no error, and ask nothing of any other address."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        tab, errors, addresses = context.new_page(), [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda note: "Content Security Policy" in note.text and errors.append(note.text))
        tab.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
        tab.goto(keyed.url)
        yield tab
    assert errors == []
    assert all(address.startswith(f"{keyed.url}/") for address in addresses)


def enter(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Continue").click()


def drop(page, files):
    transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [[name, list(content)] for name, content in files.items()],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})


def run_copied_command(page):
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert "api-key" not in command
    env = os.environ | KEYS | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    return json.loads(subprocess.run(command, shell=True, env=env, capture_output=True).stdout)["outputs"][0]


def test_keys_decide_what_the_page_may_do(page, keyed):
    enter(page, "wrong")
    expect(page.get_by_text("That key is wrong")).to_be_visible()
    enter(page, "api-key")
    expect(page.locator("#models")).to_contain_text("linear")
    expect(page.locator("#workers")).to_contain_text(keyed.worker()["device"])
    drop(page, {"other.onnx": LINEAR.onnx})
    expect(page.locator(".upload")).to_contain_text("may only infer and read")

    with traffic(lambda: keyed.infer("linear", LINEAR.inputs()), clients=1):
        expect(page.locator("#latency")).to_contain_text("p99")
        expect(page.locator("#models tr", has_text="linear")).to_contain_text(" ms")


def test_the_api_reference_works_with_nothing_from_elsewhere(page, keyed):
    assert "//" not in "".join(re.findall(r'(?:src|href)="([^"]*)"', keyed.http.get("/docs").text))
    page.goto(f"{keyed.url}/docs")
    live = page.locator(".opblock", has_text="/v2/health/live")
    expect(live).to_have_css("border-top-style", "solid")
    live.locator(".opblock-summary-control").click()
    live.get_by_role("button", name="Try it out").click()
    live.get_by_role("button", name="Execute").click()
    expect(live.locator(".live-responses-table")).to_contain_text('"live": true')
    for other in ("redoc.standalone.js", "%2e%2e%2fcore.py"):
        refusal(keyed.http.get(f"/docs/{other}"), 404)


def test_a_dropped_model_is_served_explained_and_deleted(page, keyed):
    enter(page, "admin-key")
    expect(page.locator("#models")).to_contain_text("linear")
    drop(page, {"broken.onnx": b"<html></html>"})
    expect(page.locator(".upload", has_text="broken")).to_contain_text("HTML")

    named = onnx.load_from_string(LINEAR.onnx)
    named.graph.node[0].name = MARKUP
    model, data = with_external_data(named.SerializeToString(), "my model.onnx.data")
    page.get_by_text("Options for the next upload").click()
    page.get_by_label("max").fill("batch:8")
    page.evaluate("""() => {
        window.steps = new Set();
        const note = () => steps.add(document.querySelector(".steps .current")?.textContent);
        new MutationObserver(note).observe(document.body, { childList: true, subtree: true });
    }""")
    drop(page, {"my model.onnx": model, "my model.onnx.data": data})
    row = page.locator("#models tr", has_text="my-model")
    expect(row).to_contain_text("batch ≤ 8")
    assert page.evaluate("[...steps].filter(Boolean)")[:2] == ["sending", "planning"]

    row.get_by_role("link", name="Plan").click()
    plan = page.frame_locator("#plan-page")
    plan.get_by_text("MatMul · Add").click()
    expect(plan.get_by_text(MARKUP)).to_be_visible()
    plan.get_by_role("link", name="source").first.click()
    expect(plan.locator("pre:target")).to_be_visible()
    expect(plan.locator("pre:target")).to_contain_text("__kernel")
    page.get_by_role("button", name="Time the kernels").click()
    expect(plan.get_by_role("cell", name="µs")).to_be_visible()

    page.get_by_role("link", name="Models").click()
    page.on("dialog", lambda dialog: dialog.accept())
    row.get_by_role("button", name="Delete").click()
    expect(row).to_have_count(0)
    assert "my-model" not in [entry["name"] for entry in keyed.get("/api/models")]


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_a_trial_request_and_its_curl_command_get_the_right_answer(page, keyed):
    keyed.upload("echo", ECHO, "max=n:400000")
    enter(page, "api-key")
    page.locator("#models tr", has_text="linear").get_by_role("link", name="Try it").click()
    page.get_by_label("Values of x").fill("1, 2, 3, 4")
    page.get_by_role("button", name="Send").click()
    expected = LINEAR.answer({"x": np.float32([[1, 2, 3, 4]])})["y"][0]
    np.testing.assert_allclose(json.loads(f"[{page.locator('.values').inner_text()}]"), expected, rtol=1e-3)
    np.testing.assert_allclose(run_copied_command(page)["data"], expected, rtol=1e-3)
    page.get_by_label("Shape of x").fill("1, 5")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer")).to_contain_text("but the model takes [batch, 4]")

    page.goto(f"{keyed.url}/#echo/1/try")
    expect(page.locator("#curl")).to_contain_text("/echo/")
    page.get_by_label("Shape of x").fill("150000")
    page.get_by_label("Values of x").fill("1, 2, 3")
    assert run_copied_command(page)["data"] == [1, 2, 3] * 50000
