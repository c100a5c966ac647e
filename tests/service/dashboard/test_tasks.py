"""Try it, for texts, pictures and chats. Each model arrives as a dropped folder."""

import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from bench import tiny_decoder
from tests.service.dashboard.browsing import (
    MARKUP,
    assert_fits_a_phone,
    drop,
    model_rows,
    press,
    ranked,
    run_copied_command,
    saved_answer,
    sign_in,
)
from tests.service.tasks import folders

STALL_NEXT_CHAT = """() => {
    const real = fetch;
    window.fetch = async (path, options) => {
        if (!path.includes("chat")) return real(path, options);
        window.fetch = real;
        const events = (await (await real(path, options)).text()).replace("data: [DONE]\\n\\n", "");
        return new Response(new ReadableStream({start(body) {
            body.enqueue(new TextEncoder().encode(events));
            options.signal.addEventListener("abort", () => body.error(options.signal.reason));
        }}));
    };
}"""
"""A tiny model ends before anyone could stop it, so this keeps the end of its stream back."""


@pytest.fixture
def try_out(page, keyed, tmp_path):
    """Drops a folder of these files, and opens Try it. The task routes' tests share these models' plans."""

    def open_trial(files, options=""):
        sign_in(page)
        page.get_by_text("Options for the next upload").click()
        page.get_by_label("others").fill(options)
        drop(page, folders.write(tmp_path / "dropped", files))
        model_rows(page, "dropped").get_by_role("link", name="Try it").click()

    yield open_trial
    keyed.http.delete("/api/models/dropped")


def assert_scores(page, expected):
    """`expected` has the score of each text, in the order in which they must stand."""
    lines = ranked(page)
    assert [text for _, text, _ in lines] == list(expected)
    np.testing.assert_allclose([float(score) for *_, score in lines], list(expected.values()), atol=2e-3)
    assert_fits_a_phone(page)


def best_first(scores):
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def test_sentences_get_vectors_and_the_plan_shows_their_packing(page, try_out):
    try_out(folders.embedder_files())
    texts = ["The cat sat.", "It's $HOME `猫`", MARKUP]
    page.get_by_label("Sentences").fill("\n\n".join(texts) + "\n")
    press(page, "Send")
    vectors = folders.unit(folders.vectors(texts))
    assert_scores(page, dict(zip(texts, vectors @ vectors[0], strict=True)))
    for answer in (saved_answer(page), json.loads(run_copied_command(page))):
        np.testing.assert_allclose([item["embedding"] for item in answer["data"]], vectors, atol=2e-3)

    page.get_by_role("link", name="Plan").click()
    plan = page.frame_locator("#plan-page")
    expect(plan.locator("#packing")).to_contain_text("laid end to end")
    expect(plan.get_by_text("share a batch")).to_have_count(1)
    expect(plan.locator("section").first).to_contain_text("task.scaled")
    page.get_by_role("link", name="Tensors").click()
    expect(plan.locator("section").first).to_contain_text("last_hidden_state")


def test_passages_are_ranked_for_a_query(page, try_out):
    try_out(folders.text_files(["relevant"]))
    passages = ["the dog sat", "lima peru", "cats on the mat"]
    page.get_by_label("Query").fill("peru?")
    page.get_by_label("Passages").fill("\n".join(passages))
    press(page, "Send")
    logits = np.ravel(folders.run_alone(folders.encoder(1), [("peru?", passage) for passage in passages]))
    assert_scores(page, best_first(dict(zip(passages, 1 / (1 + np.exp(-logits)), strict=True))))


def test_a_text_gets_labels(page, try_out):
    labels = ["sad", "calm", "glad"]
    try_out(folders.text_files(labels, length=folders.LONGEST))
    page.get_by_label("Text", exact=True).fill("The cat sat.")
    press(page, "Send")
    scores = folders.softmax(folders.run_alone(folders.encoder(3), ["The cat sat."])[0])
    assert_scores(page, best_first(dict(zip(labels, scores, strict=True))))


def test_a_dropped_picture_gets_labels_and_so_do_its_models_tensors(page, try_out, tmp_path):
    try_out(folders.picture_files())
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    picture.save(tmp_path / "it's a photo.png")
    (tmp_path / "notes.txt").write_text("No picture.")
    expect(page.get_by_text("Drop a picture here")).to_be_visible()
    drop(page, tmp_path / "notes.txt")
    expect(page.locator("#answer .problem")).to_contain_text("JPEG, PNG or WebP")
    drop(page, tmp_path / "it's a photo.png")
    expected = best_first(folders.picture_scores(picture))
    assert_scores(page, expected)
    expect(page.locator(".drop img")).to_be_visible()
    assert [line["label"] for line in json.loads(run_copied_command(page, tmp_path))] == list(expected)

    page.get_by_role("link", name="Tensors").click()
    page.get_by_label("Values of pixel_values").fill("0.5")
    press(page, "Send")
    order = np.argsort(saved_answer(page)["outputs"][0]["data"])[::-1]
    assert [line[:2] for line in ranked(page)] == [(f"[0, {at}]", "nesw"[at]) for at in order]


def test_a_decoder_chats_continues_a_prompt_takes_tensors_and_shows_its_state(page, try_out):
    try_out(tiny_decoder.files(), f"max=past_sequence_length:{tiny_decoder.CONTEXT} sequences=4")
    page.get_by_label("Most tokens").fill("12")
    page.get_by_label("Temperature").fill("0")
    message, reference, prompt = page.get_by_label("Message", exact=True), tiny_decoder.Reference(), ""
    for turn, text in enumerate(("the cat", "sat on")):
        prompt += f"<|start|>user\n{text}<|end|><|start|>assistant\n"
        message.fill(text)
        message.press("Enter")
        expect(page.locator(".reply")).to_have_count(turn + 1)
        expect(page.locator("#answer")).to_contain_text("after a prompt of")
        reply = reference.text(prompt, 12)
        assert page.locator(".reply").last.text_content() == reply
        prompt += f"{reply}<|end|>"

    message.fill("the " * 40_000)
    message.press("Enter")
    expect(page.locator("#answer .problem")).to_contain_text("context")
    expect(message).not_to_be_empty()
    press(page, "New chat")
    expect(page.locator(".reply")).to_have_count(0)
    expect(page.locator("#answer")).to_be_hidden()

    page.evaluate(STALL_NEXT_CHAT)
    message.fill("the cat")
    message.press("Enter")
    expect(page.locator(".reply")).not_to_be_empty()
    press(page, "Stop")
    expect(page.locator("#answer")).to_contain_text("Stopped.")
    begun = page.locator(".reply").text_content()
    message.fill(MARKUP)
    with page.expect_request("**/chat/completions") as sent:
        message.press("Enter")
    assert [turn["content"] for turn in sent.value.post_data_json["messages"]] == ["the cat", begun, MARKUP]
    expect(page.locator("#answer")).to_contain_text("after a prompt of")
    expect(page.locator(".user").last).to_have_text(MARKUP)
    assert_fits_a_phone(page)

    page.get_by_role("link", name="Plan").click()
    expect(page.frame_locator("#plan-page").locator("#state")).to_contain_text("4 slots")

    def without_a_template(route):
        info = route.fetch().json()
        info["model_type"]["generator"]["chat"] = False
        route.fulfill(json=info)

    page.route("**/info?*", without_a_template)
    page.get_by_role("link", name="Try it").click()
    page.get_by_label("Prompt").fill("the cat")
    page.get_by_label("Most tokens").fill("12")
    page.get_by_label("Temperature").fill("0")
    press(page, "Send")
    expect(page.locator("#answer")).to_contain_text("after a prompt of")
    assert page.locator(".reply").text_content() == reference.text("the cat", 12)

    page.get_by_role("link", name="Tensors").click()
    expect(page.get_by_label("Shape of input_ids")).to_have_value("1, 8")
    press(page, "Send")
    expect(page.locator("#answer")).to_contain_text("Largest values")
