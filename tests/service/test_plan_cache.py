"""Which plans the cache lets go when a new model is planned."""

import os
import time

from service.supervisor.models.plan_cache import PlanCache
from tests.service.support import EIGHT_ROWS, LINEAR, OTHER_LINEAR, eventually, serves

HOUR = 3600


def age(folder, seconds):
    os.utime(folder, (time.time() - seconds,) * 2)


def leave(plans, name, size, seconds):
    (plans / name).mkdir()
    (plans / name / "weights.bin").write_bytes(bytes(size))
    age(plans / name, seconds)


def names(plans):
    return {folder.name for folder in plans.iterdir()}


def test_the_longest_unused_plans_go_until_the_rest_fit(tmp_path):
    cache, plans = PlanCache(tmp_path, 3000), tmp_path / "plans"
    for hours, name in enumerate("cbeda", 1):
        leave(plans, name, 1000, hours * HOUR)
    leave(plans, "in-use", 9000, 30)
    (plans / "stray").touch()
    age(plans / "stray", 9 * HOUR)
    cache.read(plans / "a")
    cache.prune()
    assert names(plans) == {"in-use", "stray", "a", "c", "b", "e"}


def test_only_abandoned_drafts_go(tmp_path):
    cache, plans = PlanCache(tmp_path, 1), tmp_path / "plans"
    slow, abandoned = (cache.draft(plans / "plan").name for _ in range(2))
    leave(plans, slow, 1000, HOUR)
    leave(plans, abandoned, 1000, 25 * HOUR)
    cache.prune()
    assert names(plans) == {slow}


def test_a_server_prunes_a_deleted_models_plan_and_keeps_those_in_use(start, tmp_path):
    plans = tmp_path / "cache/plans"
    server = start("--cache", plans.parent, "--cache-size", 1)
    server.upload("deleted", OTHER_LINEAR.onnx, EIGHT_ROWS)
    (unused,) = plans.iterdir()
    server.upload("linear", LINEAR.onnx, EIGHT_ROWS)
    (used,) = set(plans.iterdir()) - {unused}
    server.http.delete("/api/models/deleted")

    age(used, HOUR)
    eventually(lambda: time.time() - used.stat().st_mtime < HOUR / 2, 15)
    PlanCache(plans.parent, 1).prune()
    assert set(plans.iterdir()) == {used, unused}

    # A server marks no plans while it starts or waits for its store, which can take longer than a mark lasts.
    for folder in (used, unused):
        age(folder, HOUR)
    with (used / "weights.bin").open("rb") as weights:
        assert server.put("new", b"planning this prunes the cache").status_code == 400
        assert os.fstat(weights.fileno()).st_nlink == 1
    assert set(plans.iterdir()) == {used}
    assert serves(server, "linear")
