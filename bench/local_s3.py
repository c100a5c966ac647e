"""A real S3 server on loopback, for tests and checks. It is SeaweedFS, whose `weed` must be on the PATH."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from bench.server import free_ports

BUCKET = "models"
_KEY, _SECRET = "fuseline-test", "fuseline-test-secret"


@contextmanager
def local_s3(folder: Path) -> Iterator[dict[str, str]]:
    """Gives the variables that point a client at this server and at nothing else. `BUCKET` exists."""
    folder.mkdir(parents=True, exist_ok=True)
    identity = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.raftHashicorp", "-master.volumeSizeLimitMB=256", "-volume.max=32"]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    endpoint = f"http://127.0.0.1:{ports[0]}"
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            _make_bucket(endpoint, folder / "log")
            yield {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ENDPOINT_URL_S3": endpoint,
                "AWS_ACCESS_KEY_ID": _KEY,
                "AWS_SECRET_ACCESS_KEY": _SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": str(folder / "absent"),
                "AWS_SHARED_CREDENTIALS_FILE": str(folder / "absent"),
            }
        finally:
            server.kill()


def _make_bucket(endpoint: str, log: Path) -> None:
    client = boto3.Session(_KEY, _SECRET, region_name="us-east-1").client(
        "s3", endpoint_url=endpoint, config=Config(retries={"total_max_attempts": 1})
    )
    deadline = time.monotonic() + 120
    while True:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            if time.monotonic() > deadline:
                raise RuntimeError(f"the S3 server did not start:\n{log.read_text()[-2000:]}") from None
            time.sleep(0.1)
