"""The Ray actor in which workers run, on a node."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

import psutil
import ray

from tunefleet.model import VERSION
from tunefleet.scheduler.pools.cluster.view import ACCELERATORS, CORES
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.host import Host

_POLL_S = 1.0  # An actor answers a poll within this time even if it has no replies, which shows that it is alive.
_ABANDONED_S = 90.0  # without a poll. Ray would have ended it by then, unless the head is gone.


class HostActor:
    """Holds a ``Host`` with one device, or with the node's compile workers, and passes calls on."""

    def __init__(self, version: str, setup: p.Setup, resource: str, environment: dict[str, str]) -> None:
        """``resource`` is an accelerator's, ``CORES`` to compile, or else the actor tunes on the node's CPU."""
        if version != VERSION:
            raise RuntimeError(f"this node has tunefleet {VERSION}, and the driver has {version}")
        os.environ.update(environment)
        is_accelerator = resource in ACCELERATORS
        is_cpu = not is_accelerator and resource != CORES
        # Ray limits an actor to one thread, which would time a CPU's kernels unlike a job without Ray does.
        if is_cpu and "OMP_NUM_THREADS" not in psutil.Process().environ():  # as it was when the process started
            os.environ.pop("OMP_NUM_THREADS", None)
        if is_accelerator:
            (self._index,) = ray.get_runtime_context().get_accelerator_ids()[resource]
        else:
            self._index = ""
            # An actor that asks for no device would see them all.
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="")
        self._host = Host(setup, int(is_accelerator), cpu=is_cpu, compilers=0)
        self._polled_at = time.monotonic()
        threading.Thread(target=self._end_if_abandoned, daemon=True).start()

    def call(self, method: str, *arguments: Any) -> None:
        getattr(self._host, method)(*arguments)

    def poll(self) -> tuple[str, list[tuple[str, int, Any]]]:
        """Which of the node's devices it has, and its workers' replies."""
        self._polled_at = time.monotonic()
        return self._index, self._host.poll(_POLL_S)

    def _end_if_abandoned(self) -> None:
        while time.monotonic() - self._polled_at < _ABANDONED_S:
            time.sleep(_POLL_S)
        os._exit(1)
