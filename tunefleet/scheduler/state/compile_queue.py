"""The compiles that a target's trials wait for. Each is done once, however many shapes share it."""

from __future__ import annotations

import bisect
import collections
import enum
import math
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tunefleet.backends.base import Build
from tunefleet.model import Outcome
from tunefleet.scheduler.state.pending_trial import PendingTrial
from tunefleet.search_spaces.space import compile_effort
from tunefleet.workers import protocol as p

_MOST_ARTIFACT_BYTES = 128 << 20
_RECENT_COMPILES = 200
# A compile is a straggler once it has run both this many times the median, and this much longer than it.
_STRAGGLER_RATIO = 3
_STRAGGLER_EXTRA_S = 2.0


class BuildState(enum.Enum):
    """What becomes of a trial that needs a build."""

    PENDING = enum.auto()  # It waits in the compile queue.
    READY = enum.auto()  # It may run again at once.
    FAILED = enum.auto()  # The compile has failed already, and the trial shares that failure.


@dataclass(eq=False)
class _Compile:
    """One build, from its first request on. Only the queue changes it."""

    backend: str
    build: Build | None  # None once it is done, which frees its source
    group_size: int  # how many builds its backend can compile together
    prefetched: bool  # It was asked for ahead of any trial, so it is wanted even if none waits.
    rank: tuple[int, float] = (0, 0.0)  # its place in the queue, the lowest first
    waiting: list[PendingTrial] = field(default_factory=list)
    started_s: float = 0.0
    failure: Outcome | None = None
    usable: bool = True  # False: only a device's own process can compile it
    caches: set[str] = field(default_factory=set)  # the compile caches that should hold it

    def wanted_trials(self) -> list[PendingTrial]:
        return [trial for trial in self.waiting if trial.wanted]


class _Artifacts:
    """The latest compiled binaries, for devices that don't share the cache in which they were built."""

    def __init__(self) -> None:
        self.by_build: dict[str, bytes] = {}
        self._bytes = 0

    def add(self, build: str, data: bytes) -> None:
        self.by_build[build] = data
        self._bytes += len(data)
        while self._bytes > _MOST_ARTIFACT_BYTES and len(self.by_build) > 1:
            oldest = next(iter(self.by_build))
            self._bytes -= len(self.by_build.pop(oldest))


class CompileQueue:
    """Every build that a target has asked for: queued, running or done. It holds the trials that wait for them.

    The machine adds requests and results, and the dispatcher takes builds for compile workers.
    """

    def __init__(self, budgeted: bool) -> None:
        self._budgeted = budgeted
        self._by_build: dict[str, _Compile] = {}
        self._queue: collections.deque[_Compile] = collections.deque()
        self._running: dict[str, _Compile] = {}
        self._kernel_order: dict[str, int] = {}  # in the order that they were met
        self._artifacts = _Artifacts()
        self._recent_s: collections.deque[float] = collections.deque(maxlen=_RECENT_COMPILES)
        self._done = 0
        self._busy_s = 0.0
        self.group_size = 1  # the most builds that any backend so far can compile together
        self.announced = 0  # requests that a worker has said it is about to make, while it discovers a case

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def running(self) -> Collection[str]:
        return self._running.keys()

    @property
    def in_use(self) -> bool:
        return bool(self._by_build)

    @property
    def mean_s(self) -> float:
        """A compile worker's time for one build."""
        return self._busy_s / self._done if self._done else 0.0

    def waiting_trials(self) -> Iterator[PendingTrial]:
        for entry in (*self._queue, *self._running.values()):
            yield from entry.waiting

    def failure_of(self, build: str) -> Outcome | None:
        return self._by_build[build].failure

    # Requests

    def prefetch(self, request: p.CompileNeeded) -> None:
        """Queues a build that no trial waits for yet."""
        self._note_request(request)
        if request.build.id not in self._by_build:
            self._enqueue(request, None)

    def adopt(self, requests: Sequence[p.CompileNeeded], now_s: float) -> tuple[Build, ...]:
        """Counts builds as running that a worker had begun before the job did."""
        for request in requests:
            self._note_request(request)
            entry = self._enqueue(request, None)
            self._queue.remove(entry)
            entry.started_s = now_s
            self._running[request.build.id] = entry
        return tuple(request.build for request in requests)

    def need(self, request: p.CompileNeeded, trial: PendingTrial, cache: str) -> BuildState:
        """A trial has missed in a device's ``cache``. The queue keeps it only if the answer is ``PENDING``."""
        self._note_request(request)
        build = request.build.id
        missed_before = build in trial.builds
        trial.needs_build(build)
        entry = self._by_build.get(build)
        if entry is not None and entry.build is None:
            if entry.failure is not None:
                return BuildState.FAILED
            # A second miss in a cache that should hold the build shows that compiling it elsewhere does not help.
            if not entry.usable or (missed_before and cache in entry.caches):
                trial.compile_on_device()
            if trial.compile_here or cache in entry.caches or build in self._artifacts.by_build:
                return BuildState.READY
            entry = None  # No binary was kept to copy into this cache, so it is compiled again.
        if entry is None:
            entry = self._enqueue(request, trial)
        entry.waiting.append(trial)
        return BuildState.PENDING

    def clear_announced(self) -> None:
        self.announced = 0

    def _note_request(self, request: p.CompileNeeded) -> None:
        self.announced = request.more
        self.group_size = max(self.group_size, request.group_size)

    def _enqueue(self, request: p.CompileNeeded, trial: PendingTrial | None) -> _Compile:
        build = request.build
        entry = _Compile(backend=build.backend, build=build, group_size=request.group_size, prefetched=trial is None)
        # When every config is awaited, kernels go one after another, so that the first can be timed while the last
        # compile, and each one's longest compiles start first.
        if not self._budgeted and (trial is None or trial.study.waits_for_every_config):
            kernel_position = self._kernel_order.setdefault(request.kernel, len(self._kernel_order))
            entry.rank = (kernel_position, -compile_effort(request.config))
        self._by_build[build.id] = entry
        bisect.insort(self._queue, entry, key=lambda queued: queued.rank)
        return entry

    # Compile workers

    def take(self, *, idle: int, coming: int, now_s: float, but_for: Collection[str] = ()) -> tuple[Build, ...]:
        """The next task for one of ``idle`` workers. ``coming`` is how many more builds may be about to arrive.

        ``but_for`` are the backends that the worker can't compile for.
        """
        while self._queue and not (self._queue[0].prefetched or self._queue[0].wanted_trials()):
            self._forget_first()
        if not self._queue or self._queue[0].backend in but_for:
            return ()
        first = self._queue[0]
        size = min(first.group_size, math.ceil((len(self._queue) + coming) / idle))
        if len(self._queue) < size and coming:
            return ()  # A full group is worth a short wait.
        taken: list[Build] = []
        while self._queue and len(taken) < size and self._queue[0].backend == first.backend:
            entry = self._queue.popleft()
            assert entry.build is not None
            entry.started_s = now_s
            self._running[entry.build.id] = entry
            taken.append(entry.build)
        return tuple(taken)

    def finish(self, built: p.Built, *, cache: str, now_s: float, group: int) -> list[PendingTrial]:
        """Returns the trials that were waiting. ``group`` is how many builds shared the worker's time."""
        entry = self._running.pop(built.build, None)
        if entry is None:
            return []
        took_s = now_s - entry.started_s
        self._recent_s.append(took_s)
        self._done += 1
        self._busy_s += took_s / group
        if built.artifact is not None:
            self._artifacts.add(built.build, built.artifact)
        trials = entry.wanted_trials()
        entry.waiting = []
        entry.build = None
        entry.failure = built.failure
        entry.usable = built.usable
        entry.caches = {cache}
        if not built.usable:
            for trial in trials:
                trial.compile_on_device()
        return trials

    def put_back(self, builds: Iterable[Build]) -> None:
        """Queues again, at the front, those of a task's builds that got no result."""
        for build in builds:
            entry = self._running.pop(build.id, None)
            if entry is not None:
                self._queue.appendleft(entry)

    def leave_to_devices(self, backends: Collection[str] | None = None) -> list[PendingTrial]:
        """Takes out all builds, or these backends', for lack of a compile worker. Devices are to compile them."""
        trials = []
        for _ in range(len(self._queue)):
            if backends is None or self._queue[0].backend in backends:
                trials += self._forget_first().wanted_trials()
            else:
                self._queue.rotate(-1)
        for trial in trials:
            trial.compile_on_device()
        return trials

    def _forget_first(self) -> _Compile:
        entry = self._queue.popleft()
        assert entry.build is not None
        del self._by_build[entry.build.id]
        return entry

    def ship_to(self, cache: str, builds: Iterable[str]) -> tuple[p.Artifact, ...]:
        """The binaries of these builds that a cache lacks. From here on it is taken to hold them."""
        artifacts = []
        for build in builds:
            entry = self._by_build.get(build)
            if entry is not None and cache not in entry.caches and build in self._artifacts.by_build:
                entry.caches.add(cache)
                artifacts.append(p.Artifact(build, entry.backend, self._artifacts.by_build[build]))
        return tuple(artifacts)

    def stragglers(self, now_s: float) -> list[PendingTrial]:
        """The trials whose compiles have run far longer than is usual."""
        if not self._recent_s or not self._running:
            return []
        usual_s = statistics.median(self._recent_s)
        limit_s = max(_STRAGGLER_RATIO * usual_s, usual_s + _STRAGGLER_EXTRA_S)
        late = (entry for entry in self._running.values() if now_s - entry.started_s > limit_s)
        return [trial for entry in late for trial in entry.wanted_trials()]
