"""Dropping files and folders, and following their uploads."""

import numpy as np
import onnx
from onnx import helper
from playwright.sync_api import expect

from bench import tiny_models
from tests.service.dashboard.browsing import MARKUP, drop, model_rows, press, sign_in
from tests.service.support import LINEAR, descendants, eventually, serves, with_external_data
from tests.service.tasks.folders import write


def set_options(page, **options):
    """And fold them away again."""
    page.get_by_text("Options for the next upload").click()
    for option, value in options.items():
        page.locator("#options").get_by_label(option).fill(value)
    page.get_by_text("Options for the next upload").click()


def test_a_model_needs_its_data_file_and_its_folder_brings_only_that(page, keyed, tmp_path):
    named = onnx.load_from_string(LINEAR.onnx)
    named.graph.node[0].name = MARKUP
    model, data = with_external_data(named.SerializeToString(), "my weights.onnx.data")
    files = {"onnx/a.onnx": b"", "onnx/b.onnx": model, "onnx/my weights.onnx.data": data, "onnx/._b.onnx": b"hidden"}
    folder = write(tmp_path / "my model", files | {"pytorch_model.bin": b"unwanted", "onnx/a.onnx.data": b"unwanted"})
    sign_in(page)
    card = page.locator(".upload")
    for alone, advice in (
        ("b.onnx", "Drop them together"),
        ("my weights.onnx.data", "Drop it together with its .onnx"),
    ):
        drop(page, folder / "onnx" / alone)
        expect(card).to_contain_text(advice)
        expect(card).not_to_contain_text("curl")
        press(card, "Dismiss")

    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(folder / "onnx/b.onnx")
    drop(page, tmp_path / "snapshot")
    expect(card).to_contain_text("symbolic links")
    press(card, "Dismiss")

    set_options(page, max="batch:8")
    drop(page, folder)
    expect(card.get_by_label("file").locator("option")).to_have_text(["onnx/a.onnx", "onnx/b.onnx"])
    card.get_by_label("file").select_option("onnx/b.onnx")
    press(card, "Upload")
    row = model_rows(page, "my-model")
    expect(row).to_contain_text("batch ≤ 8")
    expect(card).to_have_count(0)
    assert serves(keyed, "my-model")
    assert not any(path.is_file() and path.read_bytes() == b"unwanted" for path in keyed.folder.glob("store/**/*"))

    row.get_by_role("link", name="Plan").click()
    plan = page.frame_locator("#plan-page")
    plan.get_by_text("MatMul · Add").click()
    expect(plan.get_by_text(MARKUP)).to_be_visible()
    plan.get_by_role("link", name="source").first.click()
    expect(plan.locator("pre:target")).to_contain_text("__kernel")

    page.get_by_role("link", name="Models").click()
    press(row, "Delete version 1 of my-model")
    expect(row).to_have_count(0)


def test_no_drop_becomes_a_version_of_another_model_unasked(page, keyed, tmp_path):
    write(tmp_path, {"broken.onnx": b"<html></html>", "own.onnx": LINEAR.onnx, "linear.onnx": LINEAR.onnx})
    sign_in(page)
    set_options(page, name="linear")
    expect(page.get_by_text("Options for the next upload")).to_contain_text("name linear")
    drop(page, tmp_path / "broken.onnx")
    expect(page.locator(".upload")).to_contain_text("download the raw model file")
    set_options(page, max="batch:8")
    drop(page, tmp_path / "own.onnx")
    expect(model_rows(page, "own")).to_contain_text("ready")

    drop(page, tmp_path / "linear.onnx")
    expect(page.locator(".upload").last).to_contain_text("There is a model 'linear' already")
    assert keyed.get("/v2/models/linear")["versions"] == ["1"]
    keyed.http.delete("/api/models/own")


def test_a_model_is_named_after_the_file_that_is_chosen_and_a_bad_name_is_explained(page, tmp_path):
    write(tmp_path, {"model.onnx": b"", "second.onnx": b"{}"})
    sign_in(page)
    card = page.locator(".upload")
    drop(page, tmp_path / "model.onnx", tmp_path / "second.onnx")
    card.get_by_label("file").select_option("second.onnx")
    press(card, "Upload")
    expect(card).to_contain_text("JSON text")
    expect(card.locator("b")).to_have_text("second")

    card.get_by_text("Its options").click()
    card.get_by_label("name").fill("org/second")
    press(card, "Try again")
    expect(card).to_contain_text("'org/second' cannot be a model's name; use up to 128 letters")


def test_progress_outlasts_a_lost_connection_and_a_reload_and_shows_for_any_upload(page, keyed, tmp_path):
    write(tmp_path, {"patient.onnx": LINEAR.onnx})
    sign_in(page)
    set_options(page, max="batch:7")
    card = page.locator(".upload")
    with page.expect_request("**/api/uploads/*") as first_poll:
        drop(page, tmp_path / "patient.onnx")
    page.context.set_offline(True)
    expect(card).to_contain_text("waiting for the server")

    compiling = {"state": "loading", "detail": "compiling 12 of 40 kernels"}
    page.route(first_poll.value.url, lambda route: route.fulfill(json=compiling))
    page.context.set_offline(False)
    page.reload()
    expect(card).to_contain_text("patient")
    expect(card.locator(".current")).to_have_text("loading")
    expect(card).to_contain_text(compiling["detail"])
    page.unroute(first_poll.value.url)
    expect(model_rows(page, "patient")).to_contain_text("ready")
    expect(card).to_have_count(0)

    assert keyed.put("patient", LINEAR.onnx, "max=batch:6&wait=false").status_code == 202
    (planning,) = eventually(lambda: descendants(keyed, "service.supervisor.planning_child.main"))
    planning.suspend()
    try:
        page.reload()
        expect(card).to_contain_text("patient")
    finally:
        planning.resume()
    expect(model_rows(page, "patient")).to_have_count(2)
    keyed.http.delete("/api/models/patient")


def test_a_refused_file_comes_with_what_to_do_next(page, tmp_path):
    def one_node(op, source, **more):
        port = (np.float32, [4])
        return tiny_models.build([helper.make_node(op, [source], ["y"], **more)], {"x": port}, {"y": port})

    cases = {
        "unsupported.onnx": (one_node("Frobnicate", "x", domain="custom"), "export the model without"),
        "dangling.onnx": (one_node("Relu", "nothing"), "mend the graph or export the model again"),
        "cut.onnx": (LINEAR.onnx[:50], "download or export it again"),
        "mobile.ort": (b"\x14\0\0\0ORTM" + bytes(64), "send the .onnx file that it was converted from"),
        "photo.png": (b"\x89PNG", "open Try it on a model"),
    }
    write(tmp_path, {name: content for name, (content, _) in cases.items()})
    sign_in(page)
    for name in cases:
        drop(page, tmp_path / name)
    expect(page.locator(".upload .problem")).to_contain_text([advice for _, advice in cases.values()])


def test_a_refusal_that_comes_before_a_large_file_has_gone_is_shown(page, tmp_path):
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(64 << 20)
    sign_in(page)
    set_options(page, max="eight")
    drop(page, tmp_path / "large.onnx")
    expect(page.locator(".upload .problem")).to_contain_text("write DIMENSION:SIZE")
