# One image for Ray's head and workers and for the MLflow server. From the repository's root:
#   make image    or    docker build -f deploy/Dockerfile -t distsess:latest .
# That takes PyTorch's default build, which brings its own CUDA libraries and also runs without a
# GPU. For a much smaller CPU image, pass PyTorch's CPU wheel index as --build-arg TORCH_INDEX=URL.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE AS build
ARG TORCH_INDEX=""
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/venv/bin:$PATH
WORKDIR /source
COPY constraints.txt ./
RUN python -m venv /opt/venv \
    && pip install -c constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY . ./
RUN pip install -c constraints.txt ".[causal-lm]"

FROM $BASE
# KubeRay's probes may call wget, and `compile: true` needs a C++ compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home distsess \
    && install -d -o distsess -g distsess /app /mlflow
COPY --from=build /opt/venv /opt/venv
# A login shell, as `ray up` uses, resets PATH to the system's folders.
RUN echo 'export PATH=/opt/venv/bin:$PATH' > /etc/profile.d/distsess.sh
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/distsess \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true
# A number, so that Kubernetes can tell that it is not root.
USER 1000
# Without this file a Ray head asks the cloud metadata addresses which provider it is on.
RUN echo '{}' > "$HOME/ray_bootstrap_config.yaml"
# Your own task goes here, in an image built FROM this one: COPY my_task.py ./
WORKDIR /app
CMD ["distsess", "--help"]
