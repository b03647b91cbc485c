# A worker for Ascend NPUs. From the repository's root:
#   docker build -f docker/ascend.Dockerfile --build-arg BASE=IMAGE -t tunefleet:ascend .
# BASE has CANN, torch_npu, Triton-Ascend and a C++ compiler for your chip, so it has no default. Its entrypoint,
# which loads CANN's environment, is kept.
ARG BASE
# hadolint ignore=DL3006
FROM ${BASE}

COPY . /opt/tunefleet
# With its dependencies, tunefleet would replace the vendor's torch and triton.
# hadolint ignore=DL3013
RUN python3 -m pip install --no-cache-dir -r /opt/tunefleet/requirements-npu.txt "psycopg[binary]>=3.2" \
    && python3 -m pip install --no-cache-dir --no-deps /opt/tunefleet \
    && install /opt/tunefleet/docker/start-ray /usr/local/bin/

# The driver opens its devices to one group of the host's, HwHiAiUser unless it was installed otherwise.
ARG DRIVER_GID=1000
RUN groupadd --non-unique --gid "${DRIVER_GID}" npu \
    && useradd --create-home --uid 10001 --gid npu tunefleet

USER 10001
WORKDIR /home/tunefleet
ENV HOME=/home/tunefleet RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
# Without this file a Ray head asks cloud metadata addresses where it runs. KubeRay doesn't go through start-ray.
RUN echo '{}' >ray_bootstrap_config.yaml
CMD ["tunefleet", "--help"]
