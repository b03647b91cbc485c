"""The workers of one process: a fork server, and a supervisor on a thread for each device and each compile core.

The local pool holds one host. On Ray, each actor does.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import threading
import traceback
from typing import Any

from tunefleet.backends.hooks import COMPILERS
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.forkserver import ForkServer
from tunefleet.workers.supervision.supervisor import Supervisor

CPU = -1  # the device index that stands for the host's own cores


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


class Host:
    def __init__(self, setup: p.Setup, accelerators: int | None, cpu: bool, compilers: int) -> None:
        """``accelerators`` is how many to use at most; None means all that there are."""
        self._setup = setup
        preload = [*setup.sources.preload, *(["torch"] if accelerators != 0 and host_info.needs_torch() else [])]
        self._server = ForkServer(preload, setup.verbose)
        self._replies: queue.SimpleQueue[tuple[str, int, Any]] = queue.SimpleQueue()
        self._slots: dict[str, tuple[Supervisor, queue.SimpleQueue[p.Task | None]]] = {}
        self._numbers: dict[str, int] = {}
        self._cancelled: dict[str, int] = {}
        self._ordering = threading.Lock()
        self._accelerators = accelerators
        self._closed = False
        self._device_ready = threading.Event()
        if accelerators != 0:
            self._add("device0", 0)
        if cpu:
            self.add_cpu()
        if not self._slots:
            self._device_ready.set()
        for index in range(compilers):
            self._add(f"compile{index}", None)

    @property
    def workers(self) -> list[str]:
        """Each sends a ``Hello`` or a fatal ``WorkerError``. The first device adds the others before it does."""
        return list(self._slots)

    def add_cpu(self) -> None:
        self._add("cpu", CPU)

    def _add(self, name: str, device: int | None) -> None:
        supervisor = Supervisor(self._server, self._setup, device, functools.partial(self._emit, name))
        tasks: queue.SimpleQueue[p.Task | None] = queue.SimpleQueue()
        self._slots[name] = supervisor, tasks
        threading.Thread(target=self._work, args=(name, device, supervisor, tasks), daemon=True).start()

    def _emit(self, name: str, reply: Any) -> None:
        self._replies.put((name, self._numbers.get(name, 0), reply))

    def _greeting(self, device: int | None, supervisor: Supervisor) -> p.Hello | p.WorkerError:
        if device is None:
            return host_info.hello()
        found = supervisor.identify()
        self._device_ready.set()
        if isinstance(found, p.WorkerError):
            return found
        if device == 0 and not self._closed:
            for index in range(1, min(found.devices, self._accelerators or found.devices)):
                self._add(f"device{index}", index)
        return found.hello

    def _work(self, name: str, device: int | None, supervisor: Supervisor, tasks: queue.SimpleQueue[Any]) -> None:
        try:
            self._emit(name, self._greeting(device, supervisor))
            if device is None and set(self._setup.sources.preload) & set(COMPILERS):
                self._device_ready.wait()
                supervisor.start_early()
            while (task := tasks.get()) is not None:
                supervisor.run(task)
        except Exception:
            self._emit(name, p.WorkerError(f"the supervisor failed:\n{traceback.format_exc()}", fatal=True))
        finally:
            supervisor.close()

    def submit(self, worker: str, number: int, task: p.Task) -> None:
        """A worker has one task at a time. Its replies carry the task's number."""
        supervisor, tasks = self._slots[worker]
        with self._ordering:
            self._numbers[worker] = number
            supervisor.cancelled = self._cancelled.get(worker) == number
        tasks.put(task)

    def cancel(self, worker: str, number: int) -> None:
        """Ray may deliver this before the task itself, or after the next one."""
        with self._ordering:
            self._cancelled[worker] = max(number, self._cancelled.get(worker, 0))
            if self._numbers.get(worker) == number:
                self._slots[worker][0].cancel()

    def retire(self, worker: str) -> None:
        self._slots[worker][0].cancel()
        self._slots[worker][1].put(None)

    def poll(self, timeout_s: float) -> list[tuple[str, int, Any]]:
        """All the replies so far, waiting for the first."""
        replies = []
        with contextlib.suppress(queue.Empty):
            replies.append(self._replies.get(timeout=timeout_s))
            while True:
                replies.append(self._replies.get_nowait())
        return replies

    def close(self) -> None:
        self._closed = True
        for worker in self.workers:
            self.retire(worker)
        self._server.close()
