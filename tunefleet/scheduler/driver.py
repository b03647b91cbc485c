"""The loop that carries the state machine's instructions to the pool and the store, and their news back."""

from __future__ import annotations

import collections
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Config, Target
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.planner import ALWAYS_EXHAUSTED, Planner
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.recorder import FLUSH_S, Recorder
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.machine import Machine
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.workers import protocol as p

_POLL_S = 0.1
_PROGRESS_S = 0.2
_PREFETCHED = 256


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the job. Everything measured is in the store."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


@dataclass(frozen=True)
class Progress:
    elapsed_s: float
    left_s: float | None = None
    done: int = 0
    total: int = 0
    failed: int = 0
    reused: int = 0
    compiling: int = 0
    devices: int = 0
    decided: int = 0
    studies: int = 0
    leaders: Sequence[tuple[p.KernelKey, Target, float, Config]] = ()


class Watcher:
    """Hears how a job is going. This one says nothing."""

    def progress(self, progress: Progress) -> None: ...

    def note(self, message: str) -> None: ...


@dataclass
class JobOutcome:
    studies: list[Study] = field(default_factory=list)
    reports: list[e.Report] = field(default_factory=list)
    unavailable: list[str] = field(default_factory=list)


@contextlib.contextmanager
def _catching_signals(caught: list[int]) -> Iterator[None]:
    """The first signal is noted, so that the job stops between two writes. A second one stops it at once."""

    def handle(number: int, frame: Any) -> None:
        caught.append(number)
        if len(caught) > 1 and number == signal.SIGINT:
            raise Interrupted(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Driver:
    def __init__(
        self,
        pool: Pool,
        spec: JobSpec,
        options: Options,
        planner: Planner,
        recorder: Recorder,
        watcher: Watcher,
        dry_run: bool = False,
        clock: Callable[[], float] = time.monotonic,
        started: float | None = None,
    ) -> None:
        self._pool, self._options, self._planner, self._recorder = pool, options, planner, recorder
        self._watcher, self._dry_run, self._clock = watcher, dry_run, clock
        self._nightly = spec.nightly
        # Compiles are started early where they are likely to be wanted.
        limit = _PREFETCHED if options.strategy == "exhaustive" else ALWAYS_EXHAUSTED
        eager = not dry_run and options.trials is None and options.budget is None and not spec.nightly
        self.machine = Machine(spec, None if dry_run else options.budget, limit * eager)
        self.ending = JobOutcome()
        self._started = clock() if started is None else started
        self._deserted_since: dict[Target, float] = {}
        self._given_up: set[Target] = set()
        self._told: set[str] = set()
        self._pace: collections.deque[tuple[float, int]] = collections.deque(maxlen=100)
        self._shown_at = -_PROGRESS_S

    def run(self) -> JobOutcome:
        caught: list[int] = []
        try:
            with _catching_signals(caught):
                while not self._is_over():
                    self._step(self._pool.poll(FLUSH_S if self._recorder.dirty else _POLL_S))
                    if caught:
                        raise Interrupted(caught[0])
        except BaseException as error:
            with contextlib.suppress(Unavailable):
                self._recorder.database.patience_s = 2.0
                self._recorder.finish("interrupted" if isinstance(error, KeyboardInterrupt) else "aborted", str(error))
            raise
        self._recorder.flush(force=True)
        return self.ending

    def _step(self, events: list[e.Event]) -> None:
        now_s = self._clock() - self._started
        pending = collections.deque(self.machine.handle([e.Tick(now_s), *events]))
        while pending:
            pending += self._perform(pending.popleft())
        self._recorder.cache_misses = self.machine.cache_misses
        self._recorder.flush()
        if now_s - self._shown_at >= _PROGRESS_S:
            self._shown_at = now_s
            self._watcher.progress(self._progress(now_s))
        pool = self._pool
        if len(pool.problems) + len(pool.notes) > len(self._told - {"waiting"}):
            for note in {
                *pool.notes,
                *(f"not using {name}: {why}" for name, why in pool.problems.items()),
            } - self._told:
                self._told.add(note)
                self._watcher.note(note)

    def _perform(self, instruction: e.Instruction) -> list[e.Instruction]:
        match instruction:
            case e.Save():
                self._recorder.save(instruction)
            case e.Send(worker, number, task):
                self._pool.send(worker, number, task)
            case e.Cancel(worker, number):
                self._pool.cancel(worker, number)
            case e.Retire(worker, reason):
                self._pool.retire(worker, reason)
            case e.Conclude(study):
                self._recorder.conclude(study)
            case e.Report(finding=p.WorkloadError() as mistake) if self._ends_job(mistake):
                raise (Unavailable if mistake.exit_code == Unavailable.exit_code else BadInput)(mistake.message)
            case e.Report():
                self.ending.reports.append(instruction)
            case e.Open(target, described):
                return self.machine.handle([e.Opened(target, self._open(target, described))])
        return []

    def _ends_job(self, mistake: p.WorkloadError) -> bool:
        # On a mixed fleet, what fails on one target may be fine on the others.
        alone = len(self.machine.lanes) == 1 or self._recorder.job is None
        return mistake.exit_code > 1 and alone and not self._nightly

    def _open(self, target: Target, described: list[p.Discovered]) -> list[Study]:
        if described and not self._dry_run:
            self._recorder.begin()
        studies = self._planner.plan(target, described, self._dry_run) if described else []
        self.ending.studies += studies
        if self._dry_run:
            return []
        for study in studies:
            self._recorder.reused += study.reused
            if study.phase is Phase.CLOSED:
                self._recorder.conclude(study)
        return studies

    def _is_over(self) -> bool:
        """Whether every target that was asked for is done, or has been waited for long enough."""
        now_s, pool, options = self._clock() - self._started, self._pool, self._options
        wait_s = min(options.wait, options.budget or options.wait) if pool.elastic else 0.0
        lanes = self.machine.lanes
        busy = False
        for target, lane in lanes.items():
            if lane.devices:
                self._deserted_since.pop(target, None)
            if lane.finished or target in self._given_up:
                continue
            if lane.devices or now_s - self._deserted_since.setdefault(target, now_s) < wait_s:
                busy = True
            else:
                self._given_up.add(target)
                self.ending.unavailable.append(f"no {target.device} is left to finish the job{self._reasons()}")
        expired = self._nightly and options.budget is not None and now_s > options.budget and not self._dry_run
        if busy or not (pool.settled or expired):
            return False
        missing = [name for name in options.arch if not any(target.matches(name) for target in lanes)]
        if (missing or not lanes) and now_s < wait_s:
            if "waiting" not in self._told:
                self._told.add("waiting")
                self._watcher.note(f"waiting up to {wait_s:g} s for {', '.join(missing) or 'a device'} (see --wait)")
            return False
        if missing or not lanes:
            found = sorted({f"{h.target.device} ({h.target.arch})" for h in pool.seen.values() if h.target})
            place = "the cluster" if pool.elastic else "this host"
            wanted = f"no device that matches {', '.join(missing)}" if missing else "no usable device"
            has = f"; it has {', '.join(found)}" if found else ""
            self.ending.unavailable.append(f"{place} has {wanted}{has}{self._reasons()}")
        return True

    def _reasons(self) -> str:
        reasons = {**self._pool.waiting(), **self._pool.problems}
        return "".join(f"\n  {worker}: {reason}" for worker, reason in reasons.items())

    def _progress(self, now_s: float) -> Progress:
        lanes, studies = self.machine.lanes.values(), self.ending.studies
        done, total = self._recorder.measured, sum(study.expected for study in studies)
        if done:
            self._pace.append((now_s, done))
        left_s = None
        if len(self._pace) > 2 and done > self._pace[0][1]:
            rate = (done - self._pace[0][1]) / (now_s - self._pace[0][0])
            left_s = (total - done) / rate + max(lane.finals_need_s() for lane in lanes)
        if self._options.budget is not None:
            left_s = max(0.0, min(left_s or self._options.budget, self._options.budget - now_s))
        leading = (c for c in studies if c.best is not None and c.phase is not Phase.CLOSED)
        leaders = [
            (c.kernel_key, c.heats[0].search.target, *c.best) for c, _ in zip(leading, range(8), strict=False) if c.best
        ]
        return Progress(
            now_s,
            left_s,
            done,
            total,
            sum(study.failed for study in studies),
            self._recorder.reused,
            sum(lane.builds.running + lane.builds.queued for lane in lanes),
            sum(len(lane.devices) for lane in lanes),
            sum(study.phase is Phase.CLOSED for study in studies),
            len(studies),
            leaders,
        )
