"""Try it, for tensors."""

import json

import numpy as np
from playwright.sync_api import expect

from tests.service.dashboard.browsing import press, ranked, run_copied_command, saved_answer, sign_in
from tests.service.dashboard.conftest import PET_LABELS
from tests.service.support import LINEAR


def send(page):
    press(page, "Send")
    return {output["name"]: output for output in saved_answer(page)["outputs"]}


def test_a_request_and_its_curl_command_get_the_right_answer(page):
    sign_in(page, "api-key", "linear/1/try")
    page.get_by_label("Values of x").fill("array([1., -2e0, +3, .5], dtype=float32)")
    press(page, "Send")
    expected = LINEAR.answer({"x": np.float32([[1, -2, 3, 0.5]])})["y"][0]
    np.testing.assert_allclose(json.loads(f"[{page.locator('.values').inner_text()}]"), expected, rtol=1e-3)
    np.testing.assert_allclose(json.loads(run_copied_command(page))["outputs"][0]["data"], expected, rtol=1e-3)
    page.get_by_label("Shape of x").fill("1, 5")
    press(page, "Send")
    expect(page.locator("#answer")).to_contain_text("but the model takes [batch, 4]")

    page.goto("/#mirror/1/try")
    page.get_by_label("Shape of ids").fill("1, 150000")
    page.get_by_label("Values of ids").fill("1, 2, 3")
    expect(page.get_by_text("3 values, repeated to fill 150,000")).to_be_visible()
    assert json.loads(run_copied_command(page))["outputs"][0]["data"] == [1, 2, 3] * 50000


def test_shapes_follow_the_values_and_no_value_is_dropped(page):
    sign_in(page, "api-key", "mirror/1/try")
    values, shape = page.get_by_label("Values of ids"), page.get_by_label("Shape of ids")
    expect(shape).to_have_value("1, 8")
    twelve = list(range(101, 113))
    for text, sizes in (("[[1, 2], [3, 4]]", "2, 2"), ("tensor([ 7  8  9 ])", "1, 3"), (str(twelve), "1, 12")):
        values.fill(text)
        expect(shape).to_have_value(sizes)
        expect(page.get_by_label("Shape of mask")).to_have_value(sizes)
    answer = send(page)
    assert (answer["same_ids"]["data"], answer["same_mask"]["data"]) == (twelve, [1] * 12)

    shape.fill("1, 8")
    press(page, "Send")
    expect(page.get_by_text("ids has 12 values, but its shape holds 8")).to_be_visible()
    expect(page.locator("#answer")).to_be_hidden()
    for text, message in (("[[1, 2], [3]]", "rows differ"), ("1, ..., 9", "left out"), ("1, two", "'two' is not")):
        values.fill(text)
        expect(page.locator("#detail form .problem")).to_contain_text(message)


def test_pasted_values_keep_their_rows_or_are_refused(page):
    sign_in(page, "api-key", "mirror/1/try")
    for text, sizes in (("1\t2\t3\r\n4\t5\t6\r\n", "2, 3"), ("1, 2, 3,\n4, 5", "1, 5"), ("1\n2\n3", "1, 3")):
        page.get_by_label("Values of ids").fill(text)
        expect(page.get_by_label("Shape of ids")).to_have_value(sizes)

    page.goto("/#words/1/try")
    page.get_by_label("Values of x").fill("dark red\ngreen\n")
    page.get_by_label("Values of x").press("Enter")
    assert saved_answer(page)["outputs"][0]["data"] == ["dark red", "green"]

    page.goto("/#linear/1/try")
    expect(page.get_by_text("FP32 [batch, 4]")).to_be_visible()
    for text, message in (
        ("[[1, 2], [3, 4], [5, 6], [7, 8]]", "laid out as [4, 2], but its shape is [2, 4]"),
        ("0,5\t1,5\t2,5\t3,5", "a comma seems to stand inside a number"),
        ("[[1, 2, 3]]", "laid out as [1, 3]"),
        ("1,,3,4", "one is missing"),
    ):
        page.get_by_label("Values of x").fill(text)
        expect(page.locator("#detail form .problem")).to_contain_text(message)
    page.get_by_label("Values of x").fill("[[1, 2], [3, 4]]")
    expected = LINEAR.answer({"x": np.float32([[1, 2, 3, 4]])})["y"][0]
    np.testing.assert_allclose(send(page)["y"]["data"], expected, rtol=1e-3)


def test_a_triton_folders_labels_stand_beside_values_that_keep_their_whole_part(page):
    sign_in(page, "api-key", "pets/1/try")
    page.get_by_label("Values of x").fill("1234567.5, 0, 0, 0")
    scores = send(page)["y"]["data"]
    assert min(map(abs, scores)) > 1e5
    lines, order = ranked(page), np.argsort(scores)[::-1]
    assert [line[:2] for line in lines] == [(f"[0, {at}]", PET_LABELS[at]) for at in order]
    np.testing.assert_allclose([float(score) for *_, score in lines], np.take(scores, order), rtol=0, atol=0.5)


def test_integers_keep_every_digit_and_the_largest_are_found_among_all(page):
    ids = [*range(990), 2**53, 2**53 + 1, -(2**63), 2**63 - 1, *range(6)]
    sign_in(page, "api-key", "mirror/1/try")
    page.get_by_label("Values of ids").fill(str(ids))
    assert send(page)["same_ids"]["data"] == ids
    assert ranked(page) == [(f"[0, {at}]", "", str(ids[at])) for at in (993, 991, 990, 989, 988)]
    assert json.loads(run_copied_command(page))["outputs"][0]["data"] == ids


def test_a_late_answer_does_not_turn_up_under_another_model(page):
    sign_in(page, "api-key", "linear/1/try")
    held = []
    page.route("**/linear/**/infer", lambda route: held.append((route, route.fetch())))
    press(page, "Send")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    page.goto("/#mirror/1/try")
    expect(page.get_by_label("Values of ids")).to_be_visible()
    while not held:
        page.wait_for_timeout(20)
    held[0][0].fulfill(response=held[0][1])
    page.wait_for_event("response")
    expect(page.locator("#answer")).to_be_hidden()
    assert list(send(page)) == ["same_ids", "same_mask"]
