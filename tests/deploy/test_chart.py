"""The Helm chart gives the server settings that it accepts. `scripts/check-chart` shows that Kubernetes accepts it."""

import json
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from service.settings import Settings

CHART = Path(__file__).parents[2] / "deploy/helm/fuseline"

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="Helm is not installed")


def render(**values):
    values = json.dumps({"image": {"repository": "example"}} | values)
    result = subprocess.run(
        ["helm", "template", "test", CHART, "-f", "-"], input=values, capture_output=True, text=True
    )
    if result.returncode:
        raise ValueError(result.stderr)
    return {document["kind"]: document for document in yaml.safe_load_all(result.stdout) if document}


def test_values_become_the_servers_settings(monkeypatch):
    made = render(
        gpu={"count": 2},
        store={"s3": {"url": "s3://models/x"}},
        autoscaling={"enabled": True},
        settings={"memory-budget": 20_000_000_000, "batching": False, "log_level": "warning"},
    )
    pod = made["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for variable in container["env"]:
        assert variable["name"].removeprefix("FUSELINE_").lower() in Settings.model_fields
        monkeypatch.setenv(variable["name"], variable.get("value", "from a secret"))
    settings = Settings(host="0.0.0.0")
    assert (settings.device, settings.store) == (("gpu:0", "gpu:1"), "s3://models/x")
    assert (settings.memory_budget, settings.batching, settings.log_level) == (20_000_000_000, False, "warning")
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout + 5
    assert container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 2}
    assert container["image"] == f"example:{version('fuseline')}"
    assert "replicas" not in made["Deployment"]["spec"]
    assert {"HorizontalPodAutoscaler", "PodDisruptionBudget"} <= made.keys()
    assert "PersistentVolumeClaim" not in made


def test_replicas_that_could_not_share_their_store_are_refused():
    assert render()["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    with pytest.raises(ValueError, match="replicas must share a store"):
        render(replicas=2)


@pytest.mark.parametrize(
    ("values", "stops_first"),
    [
        ({"gpu": {"count": 1}}, True),
        ({"resources": {"limits": {"nvidia.com/gpu": 1}}}, True),
        ({"gpu": {"count": 1, "spare": True}}, False),
        ({}, False),
    ],
)
def test_a_rolling_update_needs_no_spare_gpu(values, stops_first):
    strategy = render(store={"s3": {"url": "s3://models/x"}}, **values)["Deployment"]["spec"]["strategy"]
    assert strategy["type"] == "RollingUpdate"
    assert strategy.get("rollingUpdate") == ({"maxSurge": 0, "maxUnavailable": 1} if stops_first else None)
