# PostgreSQL, a Ray head and workers on one host. Only this host can reach them. See docs/containers.md.
name: tunefleet

x-token: &token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to the output of `openssl rand -hex 32`}

x-node: &node
  init: true
  shm_size: 2gb
  restart: unless-stopped

x-worker: &worker
  <<: *node
  command: [start-ray, worker, "head:6379"]
  environment: *token # Workers don't get the store's password.
  depends_on:
    head: {condition: service_healthy}

x-cpu-build: &cpu-build
  context: ..
  dockerfile: docker/cpu.Dockerfile
  args: {BASE: "${PYTHON_BASE:-python:3.11-slim-bookworm}"}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: tunefleet
      POSTGRES_DB: tunefleet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to the output of `openssl rand -hex 16`}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["store:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tunefleet]
      interval: 2s
      retries: 30

  head:
    <<: *node
    build: *cpu-build
    # The dashboard listens on the container's address, which the next line publishes to localhost alone.
    command: [start-ray, head, --port=6379, --num-cpus=0, --dashboard-host=0.0.0.0]
    ports: ["127.0.0.1:8265:8265"]
    environment:
      <<: *token
      TUNEFLEET_STORE: postgresql://tunefleet:${POSTGRES_PASSWORD:?}@postgres/tunefleet
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, ray, health-check, "--address=127.0.0.1:6379"]
      interval: 10s
      start_period: 60s

  cpu:
    <<: *worker
    profiles: [cpu]
    build: *cpu-build

  cuda:
    <<: *worker
    profiles: [cuda]
    build:
      context: ..
      dockerfile: docker/cuda.Dockerfile
      args: {BASE: "${PYTHON_BASE:-python:3.11-slim-bookworm}"}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  ascend:
    <<: *worker
    profiles: [ascend]
    build:
      context: ..
      dockerfile: docker/ascend.Dockerfile
      args: {BASE: "${ASCEND_BASE:-}", DRIVER_GID: "${ASCEND_DRIVER_GID:-1000}"}
    devices:
      - /dev/davinci0 # one line for each NPU
      - /dev/davinci_manager
      - /dev/devmm_svm
      - /dev/hisi_hdc
    volumes:
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro

volumes:
  store:
