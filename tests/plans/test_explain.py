import json
import re
from dataclasses import replace
from html import escape

import pytest

import planner
from planner.explain import Times, plan_html, plan_json, plan_text
from planner.plan.samples import sample_dims
from tests.control.cases import CASES
from tests.operators.support import saved
from tests.planner.graphs import Graph, compiled
from tests.plans.conftest import ODD_NAME


def test_json_shows_the_general_plan_at_its_bounds(model):
    plan = json.loads(json.dumps(plan_json(model)))
    run = [kernel for kernel in plan["kernels"] if kernel["stage"] == "run"]
    assert (run[0]["ops"], run[0]["nodes"], run[0]["tiles"]) == (["MatMul", "Relu"], ["fc0", "act"], 1)
    assert run[0]["flops"] >= 2 * 64 * 32 * 32
    assert all(kernel["ends_because"] for kernel in run)

    tensors = {tensor["name"]: tensor for tensor in plan["tensors"]}
    hidden = tensors["hidden"]
    assert (hidden["memory"], hidden["shape"], hidden["bytes"]) == ("aux", [64, 32], 64 * 32 * 4)
    assert [plan["kernels"][hidden[end]]["nodes"][0] for end in ("first", "last")] == ["fc1", "fc2"]
    assert tensors["product"]["memory"] == "no_alloc"
    assert not {"offset", "bytes"} & tensors["product"].keys()
    assert tensors[f"{ODD_NAME} again"]["alias_of"] == "x"
    assert plan["memory"]["aux"] == plan["memory"]["aux_lower_bound"] == 2 * hidden["bytes"]
    assert plan["example"] == {"n": 1}
    assert (plan["bounds"], [hot["dims"] for hot in plan["hot"]]) == ({"n": 64}, [{"n": 2}])


def test_without_a_general_plan_the_first_hot_one_is_shown(model):
    only_hot = replace(model, general=None)
    plan = plan_json(only_hot)
    assert (plan["general"], plan["dims"], plan["memory"]) == (False, {"n": 2}, plan["hot"][0]["memory"])
    assert plan_text(only_hot).startswith("Hot plan at n=2")


def test_text_has_each_group_with_its_reason_and_no_control_characters(model):
    text = plan_text(model)
    for kernel in (kernel for kernel in model.general.kernels if kernel.stage == "run"):
        mark = re.search(rf"^  {kernel.name} .* (\[\d+\])  {' '.join(kernel.ops)}$", text, re.MULTILINE)[1]
        assert f"  {mark}  {kernel.ends_because}\n" in text
    assert re.search(r"lower bound +16.0 KiB +16,384 .* the arena meets it", text)
    assert re.search(r"unshared +24.0 KiB +24,576", text)
    assert "\x1b" not in text
    assert "__kernel" not in text
    assert plan_text(model, source=True).count("__kernel") == len({k["program"] for k in plan_json(model)["kernels"]})


def test_the_page_stands_alone_and_keeps_names_as_text(model):
    page = plan_html(model, ODD_NAME, Times({"n": 1}, {model.general.kernels[-1].name: 0.0012345}))
    assert ODD_NAME not in page
    assert escape(ODD_NAME) in page
    assert "1,234.5 µs" in page
    assert "<script" not in page
    links = set(re.findall(r'(?:href|src)="([^"]*)"', page)) - {"data:,"}
    assert links
    assert links <= {f"#{anchor}" for anchor in re.findall(r' id="([^"]*)"', page)}


def test_the_arena_is_drawn_to_scale(model):
    page = plan_html(replace(model, hot=()))
    boxes = re.findall(r'left: (\S+)%; width: (\S+)%; bottom: (\S+)%; height: (\S+)%"\s+title="(\w+)', page)
    boxes = {name: tuple(map(float, edges)) for *edges, name in boxes}
    hidden, skip, total = boxes.pop("hidden"), boxes.pop("skip"), boxes.pop("sum")
    assert not boxes
    assert hidden == (25, 50, 50 - skip[2], 50)
    assert (skip[:2], total[:2], total[2:]) == ((0, 62.5), (62.5, 37.5), skip[2:])


def test_a_group_of_several_products_shows_each_stage():
    g = Graph()
    model = compiled(g.model(g.linear(g.Relu(g.linear(g.input("x", 1, 128, 48), 48, 192)), 192, 48))).plan
    assert plan_json(model)["kernels"][-1]["stages"] == [["MatMul", "Add", "Relu"], ["MatMul", "Add"]]
    page = plan_html(model)
    assert 'MatMul · Add · Relu<span class="stage">→ MatMul · Add</span>' in re.sub(r"\s*<span", "<span", page)
    assert "several products: 1, in place of 2 kernels" in page and "a few lines at a time" in page
    assert "shared memory" in plan_html(replace(model, target=replace(model.target, kind="gpu")))
    assert "MatMul Add Relu → MatMul Add" in plan_text(model)


@pytest.mark.parametrize(("case", "word"), [("merged_decoder", "if "), ("recurrent", "while "), ("non_zero", "run ")])
def test_the_page_has_the_steps_and_the_work_at_a_timed_shape(case, word, tmp_path):
    model = planner.compile_model(saved(CASES[case].model, tmp_path), planner.Options(), planner.Target()).plan
    run = [kernel.name for kernel in model.general.kernels if kernel.stage == "run"]
    times = Times(sample_dims(model, model.general, 4), dict.fromkeys(run, 1e-6))
    page = plan_html(model, times=times)
    assert re.search(rf"<li>\s*(<a [^>]*>)?{word}", page)
    links = set(re.findall(r'<a href="#([^"]*)">run ', page))
    assert len(links) > 1
    assert links <= set(re.findall(r'<tr id="(.*?)"', page))
    plan = plan_json(model, times)
    assert 0 < sum(plan["times"]["traffic"].values()) < sum(k["traffic"] for k in plan["kernels"] if k["name"] in run)
