# A Ray head, or a worker that tunes on its CPU. From the repository's root:
#   docker build -f docker/cpu.Dockerfile -t tunefleet:cpu .
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# TileLang compiles with g++, and KubeRay's probes use wget. Their versions follow the base image.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/tunefleet
RUN pip install --no-cache-dir -c /opt/tunefleet/constraints.txt "/opt/tunefleet[postgres]" \
    && install /opt/tunefleet/docker/start-ray /usr/local/bin/ \
    && useradd --create-home --uid 10001 tunefleet

USER 10001
WORKDIR /home/tunefleet
ENV HOME=/home/tunefleet RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
# Without this file a Ray head asks cloud metadata addresses where it runs. KubeRay doesn't go through start-ray.
RUN echo '{}' >ray_bootstrap_config.yaml
CMD ["tunefleet", "--help"]
