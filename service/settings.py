"""The server's settings. Each is a flag of `fuseline serve` and a `FUSELINE_` variable; keys are only variables."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, FilePath, SecretStr, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gpu_runtime import PoolSettings, host

Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Port = Annotated[int, Field(ge=0, le=65535)]

MiB = 1 << 20
GiB = 1 << 30
_FRONTENDS_FOR_A_GPU = 12
_BYTES_FOR_A_FRONTEND = 2 * GiB


def _user_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "fuseline"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FUSELINE_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8000, description="the HTTP port; 0 takes any free one")
    grpc_port: Port = Field(8001, description="the gRPC port; 0 is off")
    metrics_port: Port = Field(0, description="a further port that serves only /metrics; 0 is off")
    frontends: Count = Field(
        default_factory=lambda: 1,  # `fitted_to` raises it.
        description="processes that speak HTTP and gRPC (default: 1 on a CPU; 2/3 of the cores, up to 12 a GPU)",
    )
    strict_readiness: bool = Field(False, description="be not ready while any model has failed to load")

    store: str = Field(
        default_factory=lambda: str(_user_folder("XDG_DATA_HOME", ".local/share")),
        description="where models are kept: a folder or s3://BUCKET/PREFIX (default: ~/.local/share/fuseline)",
    )
    sync_interval: Seconds = Field(2, description="seconds between looks at the store for other replicas' changes")
    cache: Path = Field(
        default_factory=lambda: _user_folder("XDG_CACHE_HOME", ".cache"),
        description="where plans, binaries and tuning results are kept (default: ~/.cache/fuseline)",
    )
    cache_size: Size = Field(ByteSize(10 * GiB), description="bytes of plans that are kept while no model uses them")

    device: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="a device from `fuseline devices`; repeatable (default: the best that works)"
    )
    lanes: Count = Field(PoolSettings.lanes, description="batches that one device runs at once")
    memory_budget: Size | None = Field(
        None, description="bytes on each device, such as 512MiB (default: 90% of a GPU's memory, half of a CPU's)"
    )
    batching: bool = Field(True, description="merge waiting requests into batches")
    tune: bool | None = Field(None, description="time kernel variants at load (default: on GPUs, not on CPUs)")
    busy_poll: bool | None = Field(
        None, description="stay awake for 2 ms between close requests (default: on GPUs, with 8 cores or more)"
    )
    check: bool = Field(True, description="compare each version with the NumPy interpreter before it serves")
    queue_requests: Count = Field(PoolSettings.queue_requests, description="requests that may wait for one model")
    queue_bytes: Size = Field(ByteSize(PoolSettings.queue_bytes), description="bytes that may wait for one model")
    hang_timeout: Seconds = Field(PoolSettings.hang_seconds, description="seconds until a stuck worker is replaced")

    max_request_bytes: Size = Field(ByteSize(256 * MiB), description="the largest request, once decompressed")
    max_unsent_bytes: Size = Field(ByteSize(GiB), description="answers that one frontend holds for slow readers")
    max_upload_bytes: Size = Field(ByteSize(32 * GiB), description="the largest model, with its data files")
    max_connections: Count = Field(4096, description="open connections for each frontend and transport")
    read_timeout: Seconds = Field(30, description="seconds that a client may stall while it sends or receives")
    plan_timeout: Seconds = Field(300, description="seconds that planning one model may take")
    plan_memory: Size = Field(ByteSize(4 * GiB), description="bytes for planning, beside six times the model's size")
    drain_timeout: Seconds = Field(25, description="seconds that requests get to finish after SIGTERM")

    api_key: SecretStr | None = None
    admin_key: SecretStr | None = None
    allow_anonymous: bool = Field(False, description="serve without keys at any address and under any host name")
    tls_cert: FilePath | None = Field(None, description="a PEM certificate chain, which turns TLS on for all ports")
    tls_key: FilePath | None = Field(None, description="its private key")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="the least level that is logged"
    )
    log_format: Literal["text", "json"] = Field("text", description="text, or one JSON object on each line")
    log_requests: bool = Field(False, description="log every inference request, and not only the server's failures")

    @field_validator("port", "grpc_port", "metrics_port", mode="before")
    @classmethod
    def _ignore_service_links(cls, value: object, info: ValidationInfo) -> object:
        """Kubernetes sets FUSELINE_PORT to `tcp://...` in every pod that runs beside a Service named fuseline."""
        linked = isinstance(value, str) and value.startswith("tcp://")
        return cls.model_fields[str(info.field_name)].default if linked else value

    @field_validator("device", mode="before")
    @classmethod
    def _split_devices(cls, value: object) -> object:
        return [spec.strip() for spec in value.split(",") if spec.strip()] if isinstance(value, str) else value

    @field_validator("api_key", "admin_key")
    @classmethod
    def _trim_key(cls, key: SecretStr | None) -> SecretStr | None:
        """A key that was read from a file often ends in a newline, which no header can carry."""
        if key is not None and not key.get_secret_value().strip():
            raise ValueError("the key is blank")
        return key and SecretStr(key.get_secret_value().strip())

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if not (_is_loopback(self.host) or self.api_key or self.admin_key or self.allow_anonymous):
            raise ValueError(
                f"{self.host} can be reached from other machines; set FUSELINE_ADMIN_KEY (and FUSELINE_API_KEY for "
                "clients that only infer), or pass --allow-anonymous if the network itself is trusted"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        return self

    def fitted_to(self, gpus: int) -> Self:
        """With the defaults that depend on the devices. A GPU outruns one frontend; a CPU needs its cores itself."""
        if "frontends" in self.model_fields_set:
            return self
        cores = host.cores() - len(self.lane_cores())
        limits = 2 * cores // 3, _FRONTENDS_FOR_A_GPU * gpus, host.memory_bytes() // _BYTES_FOR_A_FRONTEND
        return self.model_copy(update={"frontends": max(1, min(limits))})

    def lane_cores(self) -> frozenset[int]:
        """Those that frontends leave to a GPU's lanes. Otherwise a frontend that a lane wakes often takes its core.

        There are none unless the server may treat the machine as its own, as its defaults do.
        """
        own = host.own_cores()
        count = max(self.lanes * max(len(self.device), 1), len(own) // 8)
        if "frontends" in self.model_fields_set or self.busy_poll is False or len(own) < 6 * count:
            return frozenset()
        return frozenset(own[-count:])

    def pool_settings(self) -> PoolSettings:
        return PoolSettings(
            devices=self.device,
            lanes=self.lanes,
            memory_budget=self.memory_budget and int(self.memory_budget),
            cache=self.cache,
            batching=self.batching,
            tune=self.tune,
            busy_poll=self.busy_poll,
            lane_cores=self.lane_cores(),
            queue_requests=self.queue_requests,
            queue_bytes=int(self.queue_bytes),
            hang_seconds=self.hang_timeout,
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
