"""Run two replicas behind nginx on one S3 store, and kill one under load. Every request must get the right answer.

    python -m bench.replicas

This needs `nginx` and SeaweedFS's `weed` on the PATH. It uses deploy/nginx.conf, and everything stays on loopback.
"""

import argparse
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np

from bench import tiny_models
from bench.local_s3 import BUCKET, local_s3
from bench.server import Server, binary_outputs, binary_request, free_ports

MODEL, STATEFUL = tiny_models.linear(), tiny_models.remembering()
SEQUENCES, STEPS = 32, 10
CLIENTS = 8
SECONDS = 5


@contextmanager
def nginx(folder: Path, replicas: list[Server]) -> Iterator[str]:
    (port,) = free_ports(1)
    site = (
        (Path(__file__).parents[1] / "deploy/nginx.conf").read_text().replace("listen 80", f"listen 127.0.0.1:{port}")
    )
    for number, replica in enumerate(replicas, 1):
        site = site.replace(f"replica-{number}:8000", replica.address)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{site} }}"
    (folder / "nginx.conf").write_text(main)
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]) as proxy:
        try:
            while not (folder / "pid").exists() and proxy.poll() is None:
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            proxy.terminate()


def ask(url: str, stop: threading.Event) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        while not stop.is_set():
            inputs = MODEL.inputs(outcomes.total())
            body, headers = binary_request(inputs)
            try:
                answer = client.post("/v2/models/linear/infer", content=body, headers=headers).raise_for_status()
                right = MODEL.is_right(inputs, binary_outputs(answer.content, answer.headers))
                outcomes["right" if right else "wrong"] += 1
            except httpx.HTTPError as error:
                outcomes[str(error).partition("\n")[0]] += 1
    return outcomes


def follow(url: str, sequence: int) -> bool:
    """Whether all steps of a sequence reach the replica that has its state."""
    state = np.zeros((1, 4), np.float32)
    for step in range(STEPS):
        inputs = STATEFUL.inputs(step, 1)
        body, headers = binary_request(inputs, parameters={"sequence_id": sequence, "sequence_start": step == 0})
        headers["X-Sequence-Id"] = str(sequence)
        answer = httpx.post(f"{url}/v2/models/stateful/infer", content=body, headers=headers, trust_env=False)
        inputs["h"] = state
        if answer.is_error or not STATEFUL.is_right(inputs, binary_outputs(answer.content, answer.headers)):
            return False
        state = STATEFUL.answer(inputs)["next"]
    return True


def answered(replica: Server) -> int:
    versions = replica.get("/v2/models/linear/stats")["model_stats"]
    return sum(version["inference_stats"]["success"]["count"] for version in versions)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = stack.enter_context(local_s3(folder / "s3")) | {"FUSELINE_STORE": f"s3://{BUCKET}/shared"}

        def start(name: str) -> Server:
            return stack.enter_context(
                Server(folder / name, env=env | {"FUSELINE_CACHE": str(folder / name / "cache")})
            )

        first, second = replicas = [start("first"), start("second")]
        url = stack.enter_context(nginx(folder, replicas))
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))

        def upload(address: str) -> int:
            response = httpx.put(f"{address}/api/models/linear", content=MODEL.onnx, timeout=300, trust_env=False)
            return int(response.raise_for_status().json()["version"])

        versions = sorted(threads.map(upload, [url, first.url, second.url] * 2))
        print(f"Six uploads at once, to both replicas, took the versions {versions}")

        first.upload("stateful", STATEFUL.onnx, "state=h:next&precision=fp32")
        second.get("/v2/models/stateful")
        whole = sum(threads.map(lambda sequence: follow(url, sequence), range(1, SEQUENCES + 1)))
        steps = [replica.stats("stateful")["inference_count"] for replica in replicas]
        print(f"{whole} of {SEQUENCES} sequences kept their state, and the replicas ran {steps} of their steps")

        stop = threading.Event()
        stack.callback(stop.set)
        clients = [threads.submit(ask, url, stop) for _ in range(CLIENTS)]
        time.sleep(SECONDS)
        before = [answered(first), answered(second)]
        first.process.kill()
        time.sleep(SECONDS)
        stop.set()
        outcomes = sum((client.result() for client in clients), Counter[str]())
        after = answered(second) - before[1]
        print(f"The replicas answered {before} requests. After the first was killed, the second answered {after} more")
        print(f"{CLIENTS} clients saw {dict(outcomes)}")

        inputs = MODEL.inputs()
        recovered = MODEL.is_right(inputs, start("third").infer("linear/versions/6", inputs))
        print(f"A new replica with an empty cache {'serves' if recovered else 'DOES NOT serve'} the newest version")
        sound = versions == [1, 2, 3, 4, 5, 6] and set(outcomes) == {"right"} and all(before) and after and recovered
        sound = sound and whole == SEQUENCES and all(steps)
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
