"""Keys, live figures, deleting, the plan, and a phone's width."""

import itertools
import os
import re
import signal

import numpy as np
from onnx import helper
from playwright.sync_api import expect

from bench import tiny_models
from tests.service.dashboard.browsing import drop, enter, model_rows, out_of_view, press, sign_in
from tests.service.support import EIGHT_ROWS, LINEAR, refusal, traffic


def test_every_wrong_key_gets_a_message_whenever_other_refusals_arrive(page, keyed):
    expect(page.get_by_text("This server needs a key")).to_be_visible()
    for key in ("wrong", "  ", "ключ", "wrong"):
        enter(page, key)
        expect(page.get_by_text("That key is wrong")).to_be_visible()
    sign_in(page, "api-key")
    expect(page.locator("#workers")).to_contain_text(keyed.worker()["device"])

    held = []
    page.route("**/api/workers", lambda route: held.append(route))
    page.wait_for_event("request", lambda request: request.url.endswith("/api/workers"))
    press(page, "Change key")
    enter(page, "wrong")
    expect(page.get_by_text("That key is wrong")).to_be_visible()
    with page.expect_response("**/api/workers"):
        held[0].continue_(headers={"Authorization": "Bearer revoked"})
    page.unroute("**/api/workers")
    expect(page.get_by_text("That key is wrong")).to_be_visible()
    sign_in(page)
    expect(page.locator("#overview")).to_be_visible()


def test_a_permission_error_goes_with_its_key_and_a_whole_model_can_be_deleted(page, keyed, tmp_path):
    keyed.upload("twice", LINEAR.onnx, EIGHT_ROWS)
    (tmp_path / "linear.onnx").write_bytes(LINEAR.onnx)
    sign_in(page, "api-key")
    press(page, "Delete version 1 of twice")
    page.get_by_text("Options for the next upload").click()
    page.get_by_label("name").fill("twice")
    page.get_by_label("max").fill("batch:8")
    drop(page, tmp_path / "linear.onnx")
    expect(page.get_by_text("Press Change key")).to_have_count(2)

    press(page, "Change key")
    sign_in(page)
    expect(page.get_by_text("Press Change key")).to_have_count(0)
    press(page, "Try again")
    expect(model_rows(page, "twice")).to_have_count(2)

    keyed.http.post("/v2/repository/models/twice/unload")
    page.goto("/#twice/2/try")
    expect(page.locator("#detail")).to_contain_text("has been unloaded. Press Load")
    page.get_by_role("link", name="See the models").click()
    press(page, "Load twice")
    expect(model_rows(page, "twice").first).to_contain_text("ready")
    press(page, "Delete all 2 versions of twice")
    expect(model_rows(page, "twice")).to_have_count(0)
    assert "twice" not in [entry["name"] for entry in keyed.get("/api/models")]


def test_a_deleted_model_is_spoken_of_in_the_pages_terms(page, keyed):
    keyed.upload("brief", LINEAR.onnx, EIGHT_ROWS)
    sign_in(page, at="brief/1/try")
    expect(page.get_by_label("Values of x")).to_be_visible()
    keyed.http.delete("/api/models/brief")
    press(page, "Send")
    gone = "There is no model 'brief'. It may have been deleted."
    expect(page.locator("#answer .problem")).to_have_text(gone)
    for link, message in (("brief/1/plan", gone), ("linear/7/try", "Model 'linear' has no version '7'. It has 1.")):
        page.goto(f"/#{link}")
        expect(page.locator("#detail .problem")).to_have_text(message)


def test_a_busy_server_is_not_shown_as_idle_when_the_page_opens(page, keyed):
    page.evaluate("""() => {
        const tiles = document.querySelector(".tiles");
        const keep = () => (window.firstShown ??= tiles.textContent);
        new MutationObserver(keep).observe(tiles, {childList: true, subtree: true});
    }""")
    with traffic(lambda: keyed.infer("linear", LINEAR.inputs()), clients=1):
        sign_in(page)
        expect(page.locator("#latency")).to_contain_text("p99")
    assert not re.search("0per second|no traffic", page.evaluate("firstShown"))


def test_a_line_does_not_break_between_a_dimension_and_its_bound(page):
    sign_in(page)
    page.set_viewport_size({"width": 220, "height": 740})
    first, second = (model_rows(page, "mirror").get_by_text(name).bounding_box() for name in ("batch ≤", "length ≤"))
    assert first["y"] + first["height"] <= second["y"]


def test_figures_are_marked_as_stale_while_the_server_hangs_or_is_gone(page, keyed):
    def expect_stale():
        expect(page.locator("#stale")).to_contain_text("These figures are stale")
        assert not re.search(r"ready|per second|\d ms", page.locator("body").inner_text())

    sign_in(page, "api-key")
    with traffic(lambda: keyed.infer("linear", LINEAR.inputs()), clients=1):
        expect(page.locator("#latency")).to_contain_text("p99")
        expect(model_rows(page, "linear")).to_contain_text(" ms")
    os.killpg(keyed.process.pid, signal.SIGSTOP)
    try:
        expect_stale()
    finally:
        os.killpg(keyed.process.pid, signal.SIGCONT)
    expect(page.locator("#health")).to_have_text("ready")
    expect(page.locator("#stale")).to_be_empty()
    expect(model_rows(page, "linear")).to_contain_text("ready")

    page.route("**/*", lambda route: route.abort("connectionrefused"))
    expect_stale()


def test_each_press_times_the_kernels_anew_and_counts_their_work_at_that_shape(page):
    sign_in(page, "api-key", "linear/1/plan")
    plan = page.frame_locator("#plan-page")
    work = plan.locator("tr", has_text="MatMul").last.locator("dd", has_text="FLOP")
    expect(work).to_contain_text("at the bounds")
    at_eight_rows = int(work.text_content().split()[0])
    for _ in range(2):
        with page.expect_response(re.compile("times=true")):
            press(page, "Time the kernels")
        expect(page.get_by_role("button", name="Time the kernels")).to_be_enabled()
        expect(plan.get_by_text("Timed one by one at batch=1")).to_be_visible()
        expect(work).to_contain_text("at the shape that was timed")
        assert int(work.text_content().split()[0]) * 8 == at_eight_rows

    # The page rounds, so that two measurements could look alike there.
    path, key = "/api/models/linear/plan?times=true", {"Authorization": "Bearer api-key"}
    assert len({str(page.request.get(path, headers=key).json()["times"]["seconds"]) for _ in range(3)}) > 1


def test_a_phone_has_everything_in_view_whatever_the_names(page, keyed):
    name = "paraphrase_multilingual_MiniLM_L12_v2_finetuned_on_support_tickets_2026q4"
    # Many kernels, to crowd the arena's axis, but only two programs to compile.
    nodes = [helper.make_node("Softmax", [f"{name}{n}"], [f"{name}{n + 1}"], axis=n % 2) for n in range(24)]
    port = (np.float32, [8, 8])
    keyed.upload(name, tiny_models.build(nodes, {f"{name}0": port}, {f"{name}24": port}))
    sign_in(page)
    expect(model_rows(page, name)).to_be_visible()
    for width in (1110, 360):
        page.set_viewport_size({"width": width, "height": 740})
        assert out_of_view(page) == []
    for cell in model_rows(page, name).locator("td:not(:empty)").all():
        expect(cell).to_be_visible()

    model_rows(page, name).get_by_role("link", name="Try it").click()
    press(page, "Send")
    expect(page.locator(".values").first).to_be_visible()
    assert out_of_view(page) == []

    page.get_by_role("link", name="Plan").click()
    plan = page.frame_locator("#plan-page")
    expect(plan.locator(".arena")).to_be_visible()
    assert out_of_view(plan) == []
    labels = [label.bounding_box() for label in plan.locator(".arena .x:visible").all()]
    assert len(labels) > 1
    assert all(left["x"] + left["width"] < right["x"] for left, right in itertools.pairwise(labels))
    keyed.http.delete(f"/api/models/{name}")


def test_the_api_reference_works_with_nothing_from_elsewhere(page, keyed):
    assert "//" not in "".join(re.findall(r'(?:src|href)="([^"]*)"', keyed.http.get("/docs").text))
    page.goto("/docs")
    live = page.locator(".opblock", has_text="/v2/health/live")
    expect(live).to_have_css("border-top-style", "solid")
    live.locator(".opblock-summary-control").click()
    live.get_by_role("button", name="Try it out").click()
    live.get_by_role("button", name="Execute").click()
    expect(live.locator(".live-responses-table")).to_contain_text('"live": true')
    for other in ("redoc.standalone.js", "%2e%2e%2fcore.py"):
        refusal(keyed.http.get(f"/docs/{other}"), 404)
