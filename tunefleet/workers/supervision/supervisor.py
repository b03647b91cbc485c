"""One worker: runs tasks in a child, replaces the child when it must, and reruns failures to find their cause.

The rules for reading that evidence are in ``workers.blame``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunefleet.model import Case, Config, Status
from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.blame import Culprit, Death
from tunefleet.workers.supervision.child_process import Child
from tunefleet.workers.supervision.forkserver import ForkServer

_FIRST_CONFIGS_TRIED = 4  # by a discovery whose child keeps dying

Hear = Callable[[Any], None]


class _TaskEnded(Exception):
    """The task was cancelled, or has already been answered with a ``WorkerError`` or a ``WorkloadError``."""


@dataclass(frozen=True)
class _Failure:
    """A failed trial that has not been reported yet."""

    reply: p.Measured
    status: Status
    doubtful: bool  # An earlier config in the same child, or something outside it, may be the cause.


class Supervisor:
    """Holds a worker's current child. Its own thread runs its tasks, and other threads may only cancel them."""

    def __init__(self, server: ForkServer, setup: p.Setup, *, device: int | None, emit: Hear) -> None:
        """``device`` is None for a worker that only compiles. ``emit`` takes the replies for the driver."""
        self._server = server
        self._setup = setup
        self._device = device
        self._emit = emit
        self._child: Child | None = None
        self.cancelled = False  # The host clears this for each new task.

    def cancel(self) -> None:
        """Ends the running task with no verdict. Safe from any thread."""
        self.cancelled = True
        child = self._child
        if child is not None:
            child.kill()

    def close(self) -> None:
        """Ends the child. The next task gets a fresh one."""
        if self._child is not None:
            self._child.close()

    def start_early(self) -> None:
        """Forks the child before its first task. A failure here shows again when that task comes."""
        with contextlib.suppress(OSError):
            if not self.cancelled:
                self._child = Child(self._server, self._setup, self._device)

    def identify(self) -> p.Identified | p.WorkerError:
        heard: list[Any] = []
        try:
            death = self._attempt(p.Identify(), heard.append)
        except (OSError, _TaskEnded) as error:
            return p.WorkerError(str(error), fatal=True)
        if death is not None:
            return p.WorkerError(death.cause, fatal=True)
        return heard[-1]

    def run(self, task: p.Task) -> None:
        handlers: dict[type, Callable[[Any], None]] = {
            p.Check: self._check,
            p.Inspect: self._inspect,
            p.Discover: self._discover,
            p.Measure: self._measure,
            p.Final: self._final,
            p.Confirm: self._confirm,
            p.Compile: self._compile,
        }
        try:
            handlers[type(task)](task)
        except _TaskEnded:
            pass
        except OSError as error:
            self._emit(p.WorkerError(f"can't start a process: {error}"))
        self._emit(p.Done())

    # The child

    def _child_is_fresh(self) -> bool:
        """Whether the next task will run in a child in which no config has run."""
        return self._child is None or not self._child.alive or not self._child.used

    def _mark_child_used(self) -> None:
        assert self._child is not None
        self._child.used = True

    def _attempt(self, task: Any, hear: Hear, *, preload: Sequence[str] = (), timeouts: int = 1) -> Death | None:
        """Runs a task once, in a new child if there is no live one."""
        death = None
        if not self.cancelled and (self._child is None or not self._child.alive):
            self._child = Child(self._server, self._setup, self._device, preload=preload)
        if not self.cancelled and self._child is not None:
            death = self._child.run(task, hear, timeouts=timeouts)
        if self.cancelled:
            self.close()
            raise _TaskEnded
        return death

    def _report_death(self, death: Death, case: Case) -> None:
        """Reports a death that no config caused."""
        if blame.for_death(death) is Culprit.WORKLOAD:
            hint = ". If it is only slow, raise --timeout" if death.late else ""
            message = f"{case}: {blame.WORKLOAD_STAGES[death.stage.name]} failed: {death.cause}{hint}"
            self._emit(p.WorkloadError(death.stage.case or case, message, deadly=True))
        else:
            self._emit(p.WorkerError(death.cause))

    # Tasks that set a case up

    def _inspect(self, task: p.Inspect) -> None:
        if death := self._attempt(task, self._emit):
            self._report_death(death, task.case)

    def _check(self, task: p.Check) -> None:
        if death := self._attempt(task, self._emit):
            self._emit(p.WorkloadError(task.case, f"{task.case}: {death.cause}"))

    def _discover(self, task: p.Discover) -> None:
        """Discovery has to run some config. If that kills the child, the next child starts from the next config."""
        for skip in range(_FIRST_CONFIGS_TRIED):
            death = self._attempt(replace(task, skip=skip), self._emit)
            if death is None:
                return
            if blame.came_before_any_kernel(death):
                self._report_death(death, task.case)
                return
        assert death is not None
        message = f"{task.case} fails with each of its first configs: {death.cause}"
        self._emit(p.WorkloadError(task.case, message, deadly=True))

    # Trials

    def _measure(self, task: p.Measure) -> None:
        """A failure is reported only once the device is known to be sound, and no other config can be its cause."""
        pending = list(task.configs)
        while pending:
            failure = self._run_until_failure(task, pending)
            if failure is None:
                continue
            doubtful = failure.doubtful
            can_check_health = bool(task.known_good) or task.mode is p.TrialMode.REVALIDATE
            if blame.device_could_cause(failure.status) and can_check_health and not self._is_healthy(task):
                # Either this child has been spoilt, or the device is bad. A fresh child tells which.
                self.close()
                doubtful = True
                if not self._is_healthy(task) and blame.failed_health_check_convicts(len(task.known_good)):
                    self._emit(p.WorkerError("the device fails configs that are known to be good", fatal=True))
                    return
            if doubtful:
                self.close()
                failure = self._run_until_failure(task, [failure.reply.config])
            if failure is not None:
                self._emit(failure.reply)

    def _run_until_failure(self, task: p.Measure, pending: list[Config]) -> _Failure | None:
        """Takes configs off ``pending`` as they run, and passes on every reply but the first failure's."""
        failed: p.Measured | None = None
        ended = False
        fresh = self._child_is_fresh()

        def hear(reply: Any) -> None:
            nonlocal failed, ended, fresh
            if isinstance(reply, p.Measured | p.CompileNeeded):
                pending.remove(reply.config)
            if isinstance(reply, p.Measured) and reply.outcome is not None:
                if reply.outcome.status is not Status.OK:
                    failed = reply
                    return
                fresh = False
            if isinstance(reply, p.WorkerError | p.WorkloadError):
                ended = True
            self._emit(reply)

        death = self._attempt(replace(task, configs=tuple(pending)), hear)
        assert self._child is not None
        self._child.used = not fresh or failed is not None
        if failed is not None:
            assert failed.outcome is not None
            # A child that asked for a restart had lost its device or its memory, perhaps to an earlier config.
            return _Failure(failed, failed.outcome.status, doubtful=not fresh and not self._child.alive)
        if death is not None:
            config = death.stage.config
            if config is None or config not in pending:
                self._report_death(death, task.pinned_case.case)
                raise _TaskEnded
            pending.remove(config)
            outcome = blame.outcome_of(death)
            reply = p.Measured(task.pinned_case.case, config, outcome)
            return _Failure(reply, outcome.status, doubtful=not fresh or death.external)
        if ended:
            raise _TaskEnded
        return None

    def _is_healthy(self, task: p.Measure) -> bool:
        heard: list[Any] = []
        self._attempt(p.HealthCheck(task.pinned_case, task.kernel_key, task.known_good), heard.append)
        self._mark_child_used()
        return p.Healthy() in heard

    # Finals

    def _final(self, task: p.Final) -> None:
        def pass_on_failures(reply: Any) -> None:
            if isinstance(reply, p.Measured):
                self._emit(reply)

        while task.finalists:
            crash = self._final_attempt(task, self._emit)
            if crash is None:
                return
            # The other finalists ran in that child too, so rerun this one alone. If it passes, it is dropped from
            # this final without a stored failure.
            alone = replace(task, finalists=(crash.config,), default=None, peers=(), with_baseline=False)
            crash_alone = self._final_attempt(alone, pass_on_failures)
            if crash_alone is not None:
                self._emit(crash_alone)
            task = replace(
                task,
                finalists=tuple(config for config in task.finalists if config != crash.config),
                peers=tuple(config for config in task.peers if config != crash.config),
                default=None if task.default == crash.config else task.default,
            )
        self._emit(p.Decided(None))

    def _final_attempt(self, task: p.Final, hear: Hear) -> p.Measured | None:
        """Returns the failure that killed the child or its device context, if one did. ``hear`` gets the rest."""
        crashes: list[p.Measured] = []

        def hold_back_crashes(reply: Any) -> None:
            if isinstance(reply, p.Measured) and reply.outcome and reply.outcome.status is Status.CRASHED:
                crashes.append(reply)
            else:
                hear(reply)

        death = self._attempt(task, hold_back_crashes)
        self._mark_child_used()
        if death is None:
            return crashes[0] if crashes else None
        if death.stage.name == "baseline" and task.with_baseline:
            return self._final_attempt(replace(task, with_baseline=False), hear)
        case = death.stage.case or task.pinned_cases[0].case
        if death.stage.config is None:
            self._report_death(death, case)
            raise _TaskEnded
        return p.Measured(case, death.stage.config, blame.outcome_of(death))

    def _confirm(self, task: p.Confirm) -> None:
        """A death counts only if a fresh child dies too."""
        if self._attempt(task, self._emit) is None:
            return
        if death := self._attempt(task, self._emit):
            self._emit(p.Confirmed(death.cause))

    # Compiles

    def _compile(self, task: p.Compile) -> None:
        pending = {build.id: build for build in task.builds}
        preload = [task.builds[0].backend]

        def hear(reply: Any) -> None:
            if isinstance(reply, p.Built):
                del pending[reply.build]
            self._emit(reply)

        was_fresh = self._child_is_fresh()
        first_death = self._attempt(task, hear, preload=preload, timeouts=len(pending))
        self._mark_child_used()
        if first_death is None:
            return
        certain = blame.build_surely_caused(first_death, builds=len(task.builds), fresh_child=was_fresh)
        for build in list(pending.values()):
            death = first_death if certain else self._attempt(replace(task, builds=(build,)), hear, preload=preload)
            if death is None:
                continue
            if death.stage.name == "compile":
                self._emit(p.Built(build.id, blame.outcome_of(death)))
            else:
                self._emit(p.WorkerError(death.cause))
