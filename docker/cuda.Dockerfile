# A worker for NVIDIA GPUs. From the repository's root:
#   docker build -f docker/cuda.Dockerfile -t tunefleet:cuda .
# The CUDA toolkit is there because TileLang needs nvcc. Python comes from BASE, because Ray wants the same version
# on every node, and the toolkit's own image has another.
ARG BASE=python:3.11-slim-bookworm
ARG TOOLKIT=nvidia/cuda:13.0.1-devel-ubuntu22.04
FROM ${TOOLKIT} AS toolkit
FROM ${BASE}

COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ENV CUDA_HOME=/usr/local/cuda PATH=/usr/local/cuda/bin:${PATH} NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where some Kubernetes hosts mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# Triton and nvcc use g++, and KubeRay's probes use wget. Their versions follow the base image.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/tunefleet
RUN pip install --no-cache-dir -c /opt/tunefleet/constraints.txt "/opt/tunefleet[postgres]" \
    && python -c "import torch; assert torch.version.cuda, 'pip chose a build of torch without CUDA'" \
    && install /opt/tunefleet/docker/start-ray /usr/local/bin/ \
    && useradd --create-home --uid 10001 tunefleet

USER 10001
WORKDIR /home/tunefleet
ENV HOME=/home/tunefleet RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
# Without this file a Ray head asks cloud metadata addresses where it runs. KubeRay doesn't go through start-ray.
RUN echo '{}' >ray_bootstrap_config.yaml
CMD ["tunefleet", "--help"]
