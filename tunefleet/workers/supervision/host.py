"""The workers of one process: a fork server, and a supervisor on a thread for each device and each compile core.

The local pool holds one host. On Ray, each actor does.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tunefleet.backends.registry import BACKENDS
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.forkserver import ForkServer
from tunefleet.workers.supervision.supervisor import Supervisor

CPU = -1  # the device index that stands for the host's own cores


@dataclass
class _Worker:
    """One worker's supervisor and inbox. The host changes the two numbers, under its lock."""

    device: int | None  # None for one that only compiles
    supervisor: Supervisor
    tasks: queue.SimpleQueue[p.Task | None] = field(default_factory=queue.SimpleQueue)  # None ends its thread
    task_number: int = 0  # of its latest task, which its replies carry
    cancelled_number: int = 0


class Host:
    """Holds the workers, and one queue of all their replies. Its pool submits tasks and polls for the replies."""

    def __init__(self, setup: p.Setup, accelerators: int | None, cpu: bool, compilers: int) -> None:
        """``accelerators`` is how many to use at most; None means all that there are."""
        self._setup = setup
        self._max_accelerators = accelerators
        preload = list(setup.sources.preload)
        if accelerators != 0 and host_info.accelerator_needs_torch():
            preload.append("torch")
        self._server = ForkServer(preload, setup.verbose)
        self._replies: queue.SimpleQueue[tuple[str, int, Any]] = queue.SimpleQueue()
        self._workers: dict[str, _Worker] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._device_ready = threading.Event()
        if accelerators != 0:
            self._add("device0", 0)
        if cpu:
            self.add_cpu()
        if not self._workers:
            self._device_ready.set()
        self.add_compilers(f"compile{index}" for index in range(compilers))

    @property
    def workers(self) -> list[str]:
        """Each will send a ``Hello`` or a fatal ``WorkerError``. Device 0 adds the other devices before it does."""
        return list(self._workers)

    def add_cpu(self) -> None:
        self._add("cpu", CPU)

    def add_compilers(self, names: Iterable[str]) -> None:
        for name in names:
            self._add(name, None)

    def _add(self, name: str, device: int | None) -> None:
        supervisor = Supervisor(self._server, self._setup, device=device, emit=functools.partial(self._emit, name))
        self._workers[name] = _Worker(device, supervisor)
        threading.Thread(target=self._work, args=(name,), daemon=True).start()

    def _emit(self, name: str, reply: Any) -> None:
        self._replies.put((name, self._workers[name].task_number, reply))

    def _greeting(self, worker: _Worker) -> p.Hello | p.WorkerError:
        if worker.device is None:
            return host_info.hello()
        found = worker.supervisor.identify()
        self._device_ready.set()
        if isinstance(found, p.WorkerError):
            return found
        if worker.device == 0 and not self._closed:
            for index in range(1, min(found.devices, self._max_accelerators or found.devices)):
                self._add(f"device{index}", index)
        return found.hello

    def _work(self, name: str) -> None:
        """A worker's thread."""
        worker = self._workers[name]
        try:
            self._emit(name, self._greeting(worker))
            will_compile = any(module in BACKENDS for module in self._setup.sources.preload)
            if worker.device is None and will_compile:
                self._device_ready.wait()  # The fork server does one thing at a time, and the device comes first.
                worker.supervisor.start_early()
            while (task := worker.tasks.get()) is not None:
                worker.supervisor.run(task)
        except Exception:
            self._emit(name, p.WorkerError(f"the supervisor failed:\n{traceback.format_exc()}", fatal=True))
        finally:
            worker.supervisor.close()

    def submit(self, name: str, number: int, task: p.Task) -> None:
        """A worker has one task at a time. Its replies carry the task's number."""
        worker = self._workers[name]
        with self._lock:
            worker.task_number = number
            worker.supervisor.expect_task(cancelled=worker.cancelled_number == number)
        worker.tasks.put(task)

    def cancel(self, name: str, number: int) -> None:
        """Ray may deliver this before the task that it cancels, or after the next one."""
        worker = self._workers[name]
        with self._lock:
            worker.cancelled_number = max(number, worker.cancelled_number)
            if worker.task_number == number:
                worker.supervisor.cancel()

    def retire(self, name: str) -> None:
        worker = self._workers[name]
        worker.supervisor.cancel()
        worker.tasks.put(None)

    def poll(self, timeout_s: float) -> list[tuple[str, int, Any]]:
        """All the replies so far, each with its worker's name and its task's number. It waits for the first."""
        replies = []
        with contextlib.suppress(queue.Empty):
            replies.append(self._replies.get(timeout=timeout_s))
            while True:
                replies.append(self._replies.get_nowait())
        return replies

    def close(self) -> None:
        self._closed = True
        for name in self.workers:
            self.retire(name)
        self._server.close()
