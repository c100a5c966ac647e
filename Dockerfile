# docker build -t fuseline .                    runs on the CPU, through PoCL
# docker build -t fuseline --target nvidia .    NVIDIA GPUs; run it with --gpus all
# docker build -t fuseline --target gpu .       Intel and AMD GPUs; run it with --device /dev/dri
ARG BASE

FROM ${BASE:-docker.io/library/debian:bookworm-slim} AS python
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv
ENV PATH=/opt/uv/bin:$PATH UV_PROJECT_ENVIRONMENT=/opt/fuseline UV_PYTHON=/usr/bin/python3 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-install-project --extra s3 --extra otel
COPY README.md ./
COPY planner planner
COPY gpu_runtime gpu_runtime
COPY service service
COPY fuseline fuseline
RUN uv sync --frozen --no-editable --extra s3 --extra otel

FROM build AS build-nvidia
# cuda12 is for drivers before 580, and for cards before Turing.
ARG CUDA_EXTRA=cuda
RUN uv sync --frozen --no-editable --extra s3 --extra otel --extra ${CUDA_EXTRA}

FROM python AS server
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache fuseline \
    && install -d -o fuseline -g root -m 775 /store /cache
COPY deploy/healthcheck.py /usr/local/lib/fuseline/healthcheck.py
ENV PATH=/opt/fuseline/bin:$PATH XDG_CACHE_HOME=/cache FUSELINE_HOST=0.0.0.0 FUSELINE_STORE=/store FUSELINE_LOG_FORMAT=json
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --start-period=10m CMD ["python3", "/usr/local/lib/fuseline/healthcheck.py"]
ENTRYPOINT ["tini", "--", "fuseline"]
CMD ["serve"]

# NVIDIA's container toolkit mounts the driver's libraries, but not the file that tells OpenCL about them.
FROM server AS nvidia
RUN mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-nvidia /opt/fuseline /opt/fuseline
USER 10001:10001

# Debian 12's Mesa has no rusticl driver for AMD, so this image has a newer base, and repeats what `server` does.
FROM ${BASE:-docker.io/library/debian:trixie-slim} AS gpu
ARG DEBIAN_FRONTEND=noninteractive
ARG OPENCL_PACKAGES=mesa-opencl-icd
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 tini ${OPENCL_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/opt/uv/bin,target=/opt/uv --mount=from=build,source=/source,target=/source \
    UV_PROJECT_ENVIRONMENT=/opt/fuseline /opt/uv/uv sync --project /source --python /usr/bin/python3 \
    --compile-bytecode --no-cache --frozen --no-editable --extra s3 --extra otel
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache fuseline \
    && install -d -o fuseline -g root -m 775 /store /cache
COPY deploy/healthcheck.py /usr/local/lib/fuseline/healthcheck.py
ENV PATH=/opt/fuseline/bin:$PATH XDG_CACHE_HOME=/cache FUSELINE_HOST=0.0.0.0 FUSELINE_STORE=/store FUSELINE_LOG_FORMAT=json
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --start-period=10m CMD ["python3", "/usr/local/lib/fuseline/healthcheck.py"]
ENTRYPOINT ["tini", "--", "fuseline"]
CMD ["serve"]
ENV RUSTICL_ENABLE=radeonsi,iris
USER 10001:10001

FROM server AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends pocl-opencl-icd && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/fuseline /opt/fuseline
USER 10001:10001
