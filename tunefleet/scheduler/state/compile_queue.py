"""The compiles that a target's trials wait for. Each is done once, however many shapes share it."""

from __future__ import annotations

import bisect
import collections
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunefleet.backends.base import Build
from tunefleet.model import Outcome
from tunefleet.scheduler.state.study import PendingTrial
from tunefleet.search_spaces.space import compile_effort
from tunefleet.workers import protocol as p

_ARTIFACT_BYTES = 128 << 20


@dataclass(eq=False)
class _Entry:
    backend: str
    build: Build | None  # None once it is done
    group_size: int
    waiting: list[PendingTrial] = field(default_factory=list)
    started_s: float | None = None
    failure: Outcome | None = None
    rank: tuple[int, float] = (0, 0.0)
    usable: bool = True
    prefetched: bool = False
    caches: set[str] = field(default_factory=set)  # the caches that should hold it


class CompileQueue:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._queue: collections.deque[_Entry] = collections.deque()
        self._kernels: dict[str, int] = {}  # in the order that they were met
        self._running: dict[str, _Entry] = {}
        self._artifacts: dict[str, bytes] = {}
        self._artifact_bytes = 0
        self._durations_s: collections.deque[float] = collections.deque(maxlen=200)
        self.group_size = 1
        self.done = 0
        self.busy_s = 0.0

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def in_use(self) -> bool:
        return bool(self._entries)

    def need(self, needs: p.CompileNeeded, ticket: PendingTrial | None, cache: str, budgeted: bool) -> Outcome | bool:
        """Whether the ticket may run again at once, or the failure that it shares. If not, it waits here."""
        build = needs.build
        entry = self._entries.get(build.id)
        self.group_size = max(self.group_size, needs.group_size)
        asked_before = ticket is not None and build.id in ticket.builds
        if ticket is not None and not asked_before:
            ticket.builds.append(build.id)
        if entry is not None and entry.build is None:
            if entry.failure is not None or ticket is None:
                return entry.failure or False
            if not entry.usable or (asked_before and cache in entry.caches):
                ticket.compile_here = True
            if ticket.compile_here or cache in entry.caches or build.id in self._artifacts:
                return True
            entry = None  # It was compiled before this cache needed a copy.
        if entry is None:
            entry = self._entries[build.id] = _Entry(build.backend, build, needs.group_size, prefetched=ticket is None)
            # When every config is awaited, kernels go one after another, so that the first can be timed while the
            # last compile, and each one's longest compiles start first.
            strategy = ticket and ticket.study.strategy
            if not budgeted and (ticket is None or (strategy and strategy.patient)):
                entry.rank = (self._kernels.setdefault(needs.kernel, len(self._kernels)), -compile_effort(needs.config))
            bisect.insort(self._queue, entry, key=lambda entry: entry.rank)
        if ticket is not None:
            entry.waiting.append(ticket)
        return False

    def take(self, idle: int, coming: int, now_s: float) -> tuple[Build, ...]:
        """The next task for one of ``idle`` workers. ``coming`` is how many more builds may be about to arrive."""
        while self._queue and not self._wanted(self._queue[0]):
            entry = self._queue.popleft()
            assert entry.build is not None
            del self._entries[entry.build.id]
        if not self._queue:
            return ()
        head = self._queue[0]
        size = min(head.group_size, math.ceil((len(self._queue) + coming) / idle))
        if len(self._queue) < size and coming:
            return ()  # A group is worth a short wait.
        taken: list[Build] = []
        while self._queue and len(taken) < size and self._queue[0].backend == head.backend:
            entry = self._queue.popleft()
            assert entry.build is not None
            entry.started_s = now_s
            self._running[entry.build.id] = entry
            taken.append(entry.build)
        return tuple(taken)

    @staticmethod
    def _wanted(entry: _Entry) -> bool:
        return entry.prefetched or any(not ticket.void for ticket in entry.waiting)

    def finish(self, built: p.Built, cache: str, now_s: float, group: int) -> list[PendingTrial]:
        """Returns the tickets that were waiting."""
        entry = self._running.pop(built.build, None)
        if entry is None:
            return []
        assert entry.started_s is not None
        self._durations_s.append(now_s - entry.started_s)
        self.done += 1
        self.busy_s += (now_s - entry.started_s) / group
        entry.build, entry.failure, entry.usable, entry.caches = None, built.failure, built.usable, {cache}
        if built.artifact is not None:
            self._artifacts[built.build] = built.artifact
            self._artifact_bytes += len(built.artifact)
            while self._artifact_bytes > _ARTIFACT_BYTES and len(self._artifacts) > 1:
                self._artifact_bytes -= len(self._artifacts.pop(next(iter(self._artifacts))))
        waiting, entry.waiting = [ticket for ticket in entry.waiting if not ticket.void], []
        for ticket in waiting:
            ticket.compile_here |= not built.usable
        return waiting

    def put_back(self, builds: Iterable[Build]) -> None:
        for build in builds:
            if (entry := self._running.pop(build.id, None)) is not None:
                self._queue.appendleft(entry)

    def give_up(self) -> list[PendingTrial]:
        """With no worker left to compile them, queued builds are left to the devices' own processes."""
        tickets = []
        while self._queue:
            entry = self._queue.popleft()
            assert entry.build is not None
            del self._entries[entry.build.id]
            tickets += [ticket for ticket in entry.waiting if not ticket.void]
        for ticket in tickets:
            ticket.compile_here = True
        return tickets

    def artifacts_for(self, builds: Iterable[str], cache: str) -> tuple[p.Artifact, ...]:
        found = []
        for build in builds:
            entry = self._entries.get(build)
            if entry is not None and cache not in entry.caches and build in self._artifacts:
                entry.caches.add(cache)
                found.append(p.Artifact(build, entry.backend, self._artifacts[build]))
        return tuple(found)

    def stragglers(self, now_s: float) -> list[PendingTrial]:
        """The tickets whose compiles have run far longer than is usual."""
        if not self._durations_s or not self._running:
            return []
        usual_s = statistics.median(self._durations_s)
        limit_s = max(3 * usual_s, usual_s + 2.0)
        late = (entry for entry in self._running.values() if now_s - (entry.started_s or 0) > limit_s)
        return [ticket for entry in late for ticket in entry.waiting if not ticket.void]
