"""For ``record --tune``: compiles configs and imports libraries while the program is still being recorded."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import pickle
from pathlib import Path

from tunefleet.model import Case, Fields
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.local import LocalPool
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p
from tunefleet.workers.replay.shipping import address_of

_POLL_S = 0.02


class HeadStart:
    """Holds a pool that is opened ahead of its job, and the work that the program has asked of it through the spool.

    The pool opens at the program's first kernel, so that the program is the first to take the device. No kernel runs.
    Failures are dropped, since the job will meet them again and knows what to make of them.
    """

    def __init__(self, spool: Path, recording: str, setup: p.Setup, options: Options) -> None:
        """``recording`` is its name in ``setup.sources``."""
        self.pool: LocalPool | None = None
        self.sources = setup.sources  # The job adds to these, for the children that it has to start.
        self._spool = spool
        self._recording = recording
        self._setup = setup
        self._options = options
        self._joined: dict[str, e.Joined] = {}
        self._idle: list[str] = []
        self._to_import: list[str] = []  # kernels
        self._seen: set[str] = set()  # kernels and builds
        self._queue: list[tuple[int, int, p.CompileNeeded]] = []
        self._requests_of: collections.Counter[str] = collections.Counter()  # by kernel
        self._running: dict[str, tuple[int, list[p.CompileNeeded]]] = {}  # by worker: its task's number and builds
        self._numbers = itertools.count(-1, -1)  # The job numbers its own tasks upwards.

    def step(self) -> None:
        self._read_spool()
        if self.pool is not None:
            for event in self.pool.poll(_POLL_S):
                self._hear(event)
            for worker in list(self._idle):
                self._feed(self.pool, worker)

    def hand_over(self) -> list[e.Event]:
        """What the job's driver must be told, once the devices are ready for it. The pool is then the job's."""
        self.step()
        while self.pool is not None and not (self.pool.settled and self._running.keys().isdisjoint(self._devices())):
            self._to_import = []
            self.step()
        targets = [joined.hello.target for joined in self._joined.values() if joined.hello.target is not None]
        if not targets:
            return []
        # A budget decides for itself what is worth compiling.
        queued = [request for _, _, request in sorted(self._queue)] if self._options.budget is None else []
        return [*self._joined.values(), e.CompilesBegun(targets[0], self._running, queued)]

    def _devices(self) -> list[str]:
        return [name for name, joined in self._joined.items() if joined.hello.target is not None]

    def _read_spool(self) -> None:
        for file in sorted(self._spool.glob("*.pickle")):
            message = pickle.loads(file.read_bytes())
            file.unlink()
            name = message.kernel if isinstance(message, p.KernelSeen) else message.build.id
            if name in self._seen:  # Each rank of a job sends the same.
                continue
            self._seen.add(name)
            if isinstance(message, p.KernelSeen):
                self._on_kernel(message)
            else:
                # Each kernel's longest compiles come first, so those of a kernel that is met late pass the others'.
                self._requests_of[message.kernel] += 1
                heapq.heappush(self._queue, (self._requests_of[message.kernel], len(self._seen), message))

    def _on_kernel(self, seen: p.KernelSeen) -> None:
        self._to_import.append(seen.kernel)
        if self.pool is None:
            for library in seen.libraries:
                self.sources.note_installed(library)
            self.pool = LocalPool(self._setup, self._options)

    def _hear(self, event: e.Event) -> None:
        match event:
            case e.Joined():
                self._joined[event.worker] = event
                self._idle.append(event.worker)
            case e.Replied(worker, _, p.Built() as built) if worker in self._running:
                _, requests = self._running[worker]
                requests[:] = [request for request in requests if request.build.id != built.build]
            case e.Replied(worker, _, p.WorkerError(message, fatal=True)):
                assert self.pool is not None
                self.pool.retire(worker, message)
                self._running.pop(worker, None)
                self._joined.pop(worker, None)
            case e.Replied(worker, _, p.Done()) if worker in self._running:
                del self._running[worker]
                self._idle.append(worker)

    def _feed(self, pool: LocalPool, worker: str) -> None:
        requests: list[p.CompileNeeded] = []
        task: p.Task
        if worker in self._devices():
            if not self._to_import or worker != self._devices()[0]:
                return
            task = p.Inspect(Case(address_of(self._recording, self._to_import.pop(0)), Fields()))
        else:
            if not self._queue:
                return
            requests = self._take_group()
            task = p.Compile(tuple(request.build for request in requests))
        self._idle.remove(worker)
        self._running[worker] = (next(self._numbers), requests)
        pool.send(worker, self._running[worker][0], task)

    def _take_group(self) -> list[p.CompileNeeded]:
        _, _, first = self._queue[0]
        size = min(first.group_size, math.ceil(len(self._queue) / len(self._idle)))
        group: list[p.CompileNeeded] = []
        while self._queue and len(group) < size and self._queue[0][2].build.backend == first.build.backend:
            group.append(heapq.heappop(self._queue)[2])
        return group
