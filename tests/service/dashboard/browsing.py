"""What a person does on the dashboard."""

import json
import os
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect

KEYS = {"FUSELINE_ADMIN_KEY": "admin-key", "FUSELINE_API_KEY": "api-key"}
MARKUP = '<img src="x" id="injected">'


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def enter(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_label("Key", exact=True).press("Enter")


def sign_in(page, key="admin-key", at=""):
    enter(page, key)
    expect(page.locator("#models")).to_contain_text("linear")
    if at:
        page.goto(f"/#{at}")


def model_rows(page, name):
    return page.locator("#models tr", has=page.get_by_text(name, exact=True))


def drop(page, *paths):
    """Files or folders, as a drag from the desktop brings them."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 200, "y": 30, "data": data})
    session.detach()


def saved_answer(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Save the whole answer").click()
    return json.loads(download.value.path().read_text())


def run_copied_command(page, folder=None):
    press(page, "Copy as curl")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert not any(key in command for key in KEYS.values())
    env = os.environ | KEYS | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    return subprocess.run(["sh"], input=command, env=env, cwd=folder, capture_output=True, text=True).stdout


def ranked(page):
    """The lines of the answer's first ranking: a mark, a text and a score."""
    lines = page.locator("#answer ol").first.locator("li")
    expect(lines.first).to_be_visible()
    cells = lines.evaluate_all("lines => lines.map(line => [...line.children].map(cell => cell.textContent))")
    return [(mark, text, score) for mark, text, _, score in cells]


def out_of_view(frame):
    """The texts of whatever reaches past the sides of the window. A text can reach further than its element's box."""
    return frame.locator("body *:not(pre *)").evaluate_all(
        """nodes => nodes.filter(node => {
            const boxes = [node.getBoundingClientRect()];
            for (const child of node.matches("pre") ? [] : node.childNodes) {
                const text = document.createRange();
                text.selectNode(child);
                if (child instanceof Text) boxes.push(text.getBoundingClientRect());
            }
            const isOut = box => box.left < 0 || box.right > document.documentElement.clientWidth;
            return node.checkVisibility() && boxes.some(isOut);
        }).map(node => node.textContent)"""
    )


def assert_fits_a_phone(page):
    usual = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    assert out_of_view(page) == []
    page.set_viewport_size(usual)
