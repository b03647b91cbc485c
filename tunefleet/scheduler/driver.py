"""The loop that carries the state machine's instructions to the pool and the store, and their news back.

It does the I/O, and leaves every decision to the machine.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.errors import Unavailable
from tunefleet.model import Target
from tunefleet.scheduler.job_spec import JobKind, JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.planner import Answers, Planner
from tunefleet.scheduler.pools.base import Needs, Pool
from tunefleet.scheduler.progress import Cancelled
from tunefleet.scheduler.progress import Interrupted as Interrupted
from tunefleet.scheduler.progress import Progress as Progress
from tunefleet.scheduler.progress import Watcher as Watcher
from tunefleet.scheduler.recorder import FLUSH_S, Recorder
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state import needs
from tunefleet.scheduler.state.machine import Machine
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.strategies import ALWAYS_EXHAUSTED
from tunefleet.workers import protocol as p

_POLL_S = 0.1
_PROGRESS_S = 0.2
_ROW_AFTER_S = 15.0
_PACE_SAMPLES = 100
_LEADERS_SHOWN = 8
_LARGEST_PREFETCHED_SPACE = 256


@dataclass
class JobOutcome:
    """All that a job's result is made from. The driver fills it in."""

    studies: list[Study] = field(default_factory=list)
    reports: list[e.Report] = field(default_factory=list)
    operations: list[e.SaveOperation] = field(default_factory=list)
    skipped: list[tuple[Target, p.KernelKey, str]] = field(default_factory=list)  # kernels that can't be tuned, and why
    caveats: list[tuple[Target, p.KernelKey, str]] = field(default_factory=list)
    unavailable: list[str] = field(default_factory=list)  # what was left undone for lack of a device
    passed_over: list[str] = field(default_factory=list)  # busy devices that may have been of another model
    had: list[Target] = field(default_factory=list)  # those of which a device joined
    targets: list[Target] = field(default_factory=list)  # those on which some case was discovered


@contextlib.contextmanager
def _catching_signals(caught: list[int], on_signal: Callable[[], None]) -> Iterator[None]:
    """The first signal is only noted, so that the job stops between two writes. Ctrl-C after it stops it at once."""

    def handle(number: int, frame: Any) -> None:
        caught.append(number)
        on_signal()
        if len(caught) > 1 and number == signal.SIGINT:
            raise Interrupted(number)

    handlers_before = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        handlers_before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Unavailable:
        if caught:  # The signal has ended a wait for the store.
            raise Interrupted(caught[0]) from None
        raise
    finally:
        for number, handler in handlers_before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _prefetch_limit(spec: JobSpec, options: Options, dry_run: bool) -> int:
    """The size up to which a space is compiled ahead of its trials, because all of it is likely to be tried."""
    may_stop_early = options.trials is not None or options.budget is not None
    if dry_run or may_stop_early or spec.kind is JobKind.SWEEP:
        return 0
    return _LARGEST_PREFETCHED_SPACE if options.strategy == "exhaustive" else ALWAYS_EXHAUSTED


class Driver:
    """Runs one job. It holds the machine, the outcome so far, and what the watcher has been told."""

    def __init__(
        self,
        pool: Pool,
        spec: JobSpec,
        options: Options,
        *,
        planner: Planner,
        recorder: Recorder,
        watcher: Watcher,
        dry_run: bool = False,
        clock: Callable[[], float] = time.monotonic,
        started: float | None = None,
    ) -> None:
        """``started`` is the reading of ``clock`` from which the budget counts. By default, that is now."""
        self._pool = pool
        self._spec = spec
        self._budget_s = options.budget
        self._planner = planner
        self._recorder = recorder
        self._watcher = watcher
        self._dry_run = dry_run
        self._clock = clock
        self._started = clock() if started is None else started
        prefetch = _prefetch_limit(spec, options, dry_run)
        self.machine = Machine(spec, options, elastic=pool.elastic, dry_run=dry_run, prefetch=prefetch)
        self._outcome = JobOutcome()
        self._ended = False
        self._pool_notes_told: set[str] = set()
        self._pace: collections.deque[tuple[float, int]] = collections.deque(maxlen=_PACE_SAMPLES)  # time, trials done
        self._progress_shown_s = -_PROGRESS_S

    def run(self, so_far: Sequence[e.Event] = ()) -> JobOutcome:
        """``so_far`` is what has happened in a pool that was opened before the job."""
        caught: list[int] = []
        try:
            with _catching_signals(caught, self._recorder.hurry):
                self._advance(list(so_far))  # A pool with no devices ends the job before the first poll.
                while not self._ended:
                    self._step()
                    if caught:
                        raise Interrupted(caught[0])
            self._recorder.flush(force=True)
        except BaseException as error:
            self._recorder.abort(error)
            raise
        return self._outcome

    def _step(self) -> None:
        now_s = self._advance(self._pool.poll(FLUSH_S if self._recorder.dirty else _POLL_S))
        self._recorder.set_cache_misses(self.machine.cache_misses)
        self._recorder.flush()
        if now_s - self._progress_shown_s >= _PROGRESS_S:
            self._progress_shown_s = now_s
            self._show(self._progress(now_s))
            if self._pool.elastic:
                self._pool.want(self._needs())
        self._pass_on_pool_notes()
        if self._recorder.is_cancelled and not self._ended:
            raise Cancelled

    def _show(self, progress: Progress) -> None:
        self._watcher.progress(progress)
        self._recorder.set_progress(str(progress))
        # A job that is slow to start must be there to be watched and cancelled.
        if not self._dry_run and (progress.queued or progress.elapsed_s > _ROW_AFTER_S):
            self._recorder.begin()

    def _advance(self, events: list[e.Event]) -> float:
        """Gives the machine the time and the events, and performs all that follows. Returns that time."""
        now_s = self._clock() - self._started
        pending = collections.deque(self.machine.handle([e.Tick(now_s), *events]))
        while pending:
            answer = self._perform(pending.popleft())
            if answer is not None:
                pending += self.machine.handle([answer])
        return now_s

    def _perform(self, instruction: e.Instruction) -> e.Event | None:
        """Returns the answer, if the instruction asks for one."""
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
            case e.SaveOperation():
                self._recorder.save_operation(instruction)
                self._outcome.operations.append(instruction)
            case e.Report():
                self._outcome.reports.append(instruction)
            case e.Open(target, discovered, earlier):
                if earlier is None and (tasks := self._planner.earlier_cases(target, discovered)):
                    return e.EarlierCasesWanted(target, tasks)
                return e.Opened(target, self._plan(target, discovered, earlier or {}))
            case e.AskPool():
                return self._pool.status()
            case e.Tell(message):
                self._watcher.note(message)
            case e.EndJob(unavailable, passed_over):
                self._outcome.unavailable = list(unavailable)
                self._outcome.passed_over = list(passed_over)
                self._outcome.had = list(self.machine.targets)
                self._ended = True
        return None

    def _plan(self, target: Target, discovered: list[p.Discovered], earlier: Answers) -> list[Study]:
        """The studies for the machine to run. A dry run only keeps them for its result."""
        if not discovered:
            return []
        self._outcome.targets.append(target)
        if not self._dry_run:
            self._recorder.revive(self._planner.retired_cases(target, discovered))
            self._recorder.add_options(self._spec.options_to_store())
            self._recorder.begin()
        studies = self._planner.plan(target, discovered, earlier, dry_run=self._dry_run)
        self._outcome.skipped += [(target, *skipped) for each in discovered for skipped in each.skipped.items()]
        self._outcome.caveats += [
            (target, each.kernels[0].kernel_key, caveat) for each in discovered for caveat in each.caveats
        ]
        self._outcome.studies += studies
        if self._dry_run:
            return []
        self._recorder.add_planned(studies)
        return studies

    def _needs(self) -> Needs:
        states = self.machine.targets
        left: collections.Counter[Target] = collections.Counter()
        for study in self._outcome.studies:
            left[study.target] += study.expected_trials - study.effort.measured
        return Needs(
            devices={each: needs.devices_for(states[each], self.machine.workers, left[each]) for each in states},
            compile_workers=needs.compile_workers_for(states.values()),
            is_urgent=not self._recorder.is_night,
        )

    def _pass_on_pool_notes(self) -> None:
        pool = self._pool
        if len(pool.notes) + len(pool.problems) <= len(self._pool_notes_told):
            return
        notes = {*pool.notes, *(f"not using {worker}: {reason}" for worker, reason in pool.problems.items())}
        for note in notes - self._pool_notes_told:
            self._pool_notes_told.add(note)
            self._watcher.note(note)

    def _progress(self, now_s: float) -> Progress:
        states = self.machine.targets.values()
        studies = self._outcome.studies
        done = self._recorder.measured
        total = sum(study.expected_trials for study in studies)
        if done:
            self._pace.append((now_s, done))
        leaders = (
            (study.plan.kernel_key, study.target, *study.best)
            for study in studies
            if study.best is not None and study.phase is not Phase.CLOSED
        )
        return Progress(
            elapsed_s=now_s,
            left_s=self._time_left_s(now_s, done, total),
            done=done,
            total=total,
            failed=sum(study.effort.failed for study in studies),
            reused=self._recorder.reused,
            compiling=sum(len(state.compiles.running) + state.compiles.queued for state in states),
            devices=sum(len(state.devices) for state in states),
            decided=sum(study.phase is Phase.CLOSED for study in studies),
            studies=len(studies),
            queued=not any(state.devices for state in states)
            and self._pool.status().has_prospects(self.machine.targets),
            cases=sum(state.discovery.cases_listed for state in states),
            discovered=sum(max(0, state.discovery.cases_listed - state.discovery.unanswered) for state in states),
            finals=sum(study.phase is Phase.FINAL for study in studies),
            leaders=list(itertools.islice(leaders, _LEADERS_SHOWN)),
        )

    def _time_left_s(self, now_s: float, done: int, total: int) -> float | None:
        """The remaining trials at the recent pace and then the finals, but no more than is left of the budget."""
        left_s = None
        if len(self._pace) > 2:
            then_s, done_then = self._pace[0]
            if done > done_then:
                trials_per_s = (done - done_then) / (now_s - then_s)
                finals_s = max(state.finals_need_s() for state in self.machine.targets.values())
                left_s = (total - done) / trials_per_s + finals_s
        if self._budget_s is None:
            return left_s
        return max(0.0, min(left_s or self._budget_s, self._budget_s - now_s))
