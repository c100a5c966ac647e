"""The shipped Prometheus configuration, alert rules and Grafana queries, in a real Prometheus with a loaded server."""

import json
import math
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from bench import tiny_decoder
from bench.server import free_ports
from tests.service.support import LINEAR, eventually, traffic

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/fuseline.json").read_text())
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")


@pytest.fixture
def prometheus(tmp_path, start):
    """Only the shipped configuration's address, paths and intervals are changed."""
    decoder = tiny_decoder.write(tmp_path / "tiny"), "--max", f"past_sequence_length:{tiny_decoder.CONTEXT}"
    server = start(*decoder, "--sequences", 4, env={"FUSELINE_ADMIN_KEY": "admin-key", "FUSELINE_API_KEY": "api-key"})
    server.http.headers["Authorization"] = "Bearer admin-key"
    server.upload("linear", LINEAR.onnx, "max=batch:76")  # No other test has these options, so it is planned.
    (tmp_path / "key").write_text("api-key")
    config = (DEPLOY / "prometheus/prometheus.yml").read_text().replace("fuseline:8000", server.address)
    config = re.sub(r"\d+s\b", "500ms", config).replace("/run/secrets/fuseline_api_key", str(tmp_path / "key"))
    (tmp_path / "prometheus.yml").write_text(config)
    shutil.copy(DEPLOY / "prometheus/alerts.yml", tmp_path)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with (
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://{address}/api/v1/", trust_env=False) as client,
    ):
        try:
            yield server, client
        finally:
            process.kill()


def test_every_query_has_data_and_a_dead_server_raises_an_alert(prometheus):
    server, client = prometheus

    def values(query):
        with suppress(httpx.ConnectError):
            response = client.get("query", params={"query": query})
            if response.status_code != 503:
                return [float(row["value"][1]) for row in response.raise_for_status().json()["data"]["result"]]
        return []

    def rules():
        return client.get("rules").json()["data"]["groups"][0]["rules"]

    def call():
        server.http.post("/v1/completions", json={"prompt": "the", "max_tokens": 2}).raise_for_status()
        return server.infer("linear", LINEAR.inputs())

    with traffic(call, clients=1, pause=0.2):
        for counter in ('batch_size_count{model="linear"}', "generated_tokens_total"):
            eventually(lambda counter=counter: any(rate > 0 for rate in values(f"rate(fuseline_{counter}[1m])")))
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    queries = [re.sub(r"\$(instance|model)", ".*", query).replace("$__rate_interval", "1m") for query in queries]
    queries += [found[1] for v in DASHBOARD["templating"]["list"] if (found := re.search(r"\((\w+),", v["query"]))]
    # A rule whose measure has no data would stay silent for ever, so each is also run without its threshold.
    queries += [re.sub(r"(>|==) [\d.]+\s*$", "", rule["expr"]) for rule in RULES]
    assert [query for query in queries if not any(map(math.isfinite, values(query)))] == []
    eventually(lambda: [rule["health"] for rule in rules()] == ["ok"] * len(RULES))
    assert {rule["state"] for rule in rules()} == {"inactive"}

    server.stop()
    eventually(lambda: [rule["name"] for rule in rules() if rule["state"] == "pending"] == ["FuselineDown"])
