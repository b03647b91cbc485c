"""One worker: runs tasks in a child, replaces the child when it must, and works out who is to blame."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tunefleet.model import Case, Config, Outcome, Status
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.child_process import Child, Death
from tunefleet.workers.supervision.forkserver import ForkServer

_WORKLOAD_STAGES = {"import": "importing the workload", "inputs": "building the inputs", "reference": "the reference"}
_FIRST_CONFIGS_TRIED = 4


class _Over(Exception):
    """The task was cancelled, or has been answered with a fault or a mistake."""


def _verdict(death: Death) -> Outcome:
    crashed = Status.COMPILE_ERROR if death.stage.name == "compile" else Status.CRASHED
    return Outcome(Status.TIMEOUT if death.late else crashed, death.cause)


class Supervisor:
    def __init__(self, server: ForkServer, setup: p.Setup, device: int | None, emit: Callable[[Any], None]) -> None:
        self._server, self._setup, self._device, self._emit = server, setup, device, emit
        self._child: Child | None = None
        self.cancelled = False

    def cancel(self) -> None:
        """Ends the running task with no verdict. Safe from any thread."""
        self.cancelled = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        if self._child is not None:
            self._child.close()

    def start_early(self) -> None:
        with contextlib.suppress(OSError):
            if not self.cancelled:
                self._child = Child(self._server, self._setup, self._device)

    def identify(self) -> p.Identified | p.WorkerError:
        heard: list[Any] = []
        try:
            death = self._attempt(p.Identify(), heard.append)
        except (OSError, _Over) as error:
            return p.WorkerError(str(error), fatal=True)
        return p.WorkerError(death.cause, fatal=True) if death else heard[-1]

    def run(self, task: p.Task) -> None:
        handlers: dict[type, Callable[[Any], None]] = {
            p.Check: self._check,
            p.Inspect: self._inspect,
            p.Discover: self._describe,
            p.Measure: self._measure,
            p.Final: self._final,
            p.Confirm: self._confirm,
            p.Compile: self._compile,
        }
        try:
            with contextlib.suppress(_Over):
                handlers[type(task)](task)
        except OSError as error:
            self._emit(p.WorkerError(f"can't start a process: {error}"))
        self._emit(p.Done())

    def _fresh(self) -> bool:
        return self._child is None or not self._child.alive or not self._child.used

    def _attempt(self, task: Any, hear: Callable[[Any], None], preload: Sequence[str] = (), n: int = 1) -> Death | None:
        death = None
        if not self.cancelled and (self._child is None or not self._child.alive):
            self._child = Child(self._server, self._setup, self._device, preload)
        if not self.cancelled and self._child is not None:
            death = self._child.run(task, hear, n)
        if self.cancelled:
            self.close()
            raise _Over
        return death

    def _report_setup(self, death: Death, case: Case) -> None:
        """Reports a death that no config caused."""
        if death.stage.name in _WORKLOAD_STAGES and not death.external:
            hint = ". If it is only slow, raise --timeout" if death.late else ""
            message = f"{case}: {_WORKLOAD_STAGES[death.stage.name]} failed: {death.cause}{hint}"
            self._emit(p.WorkloadError(death.stage.case or case, message, deadly=True))
        else:
            self._emit(p.WorkerError(death.cause))

    def _inspect(self, task: p.Inspect) -> None:
        if death := self._attempt(task, self._emit):
            self._report_setup(death, task.case)

    def _check(self, task: p.Check) -> None:
        if death := self._attempt(task, self._emit):
            self._emit(p.WorkloadError(task.case, f"{task.case}: {death.cause}"))

    def _describe(self, task: p.Discover) -> None:
        for skip in range(_FIRST_CONFIGS_TRIED):
            death = self._attempt(replace(task, skip=skip), self._emit)
            if death is None:
                return
            if death.stage.name in _WORKLOAD_STAGES or death.stage.name == "start":
                return self._report_setup(death, task.case)
        assert death is not None
        self._emit(
            p.WorkloadError(task.case, f"{task.case} fails with each of its first configs: {death.cause}", deadly=True)
        )

    def _measure(self, task: p.Measure) -> None:
        pending = list(task.configs)
        while pending:
            failure, doubtful = self._until_failure(task, pending)
            if failure is None:
                continue
            ran = failure.outcome is not None and failure.outcome.status is not Status.COMPILE_ERROR
            if ran and (task.known_good or task.mode is p.TrialMode.REVALIDATE) and not self._vouch(task):
                self.close()
                doubtful = True
                # One witness alone may have passed by luck, as a racy config does.
                if not self._vouch(task) and len(task.known_good) != 1:
                    self._emit(p.WorkerError("the device fails configs that are known to be good", fatal=True))
                    return
            if doubtful:
                self.close()
                failure, _ = self._until_failure(task, [failure.config])
            if failure is not None:
                self._emit(failure)

    def _until_failure(self, task: p.Measure, pending: list[Config]) -> tuple[p.Measured | None, bool]:
        """Runs configs off ``pending``. Returns the first failure, and whether an earlier config may have caused it."""
        failures: list[p.Measured] = []
        stopped: list[Any] = []
        fresh = self._fresh()

        def hear(reply: Any) -> None:
            nonlocal fresh
            if isinstance(reply, p.Measured | p.CompileNeeded):
                pending.remove(reply.config)
            if isinstance(reply, p.Measured) and reply.outcome is not None:
                if reply.outcome.status is not Status.OK:
                    return failures.append(reply)
                fresh = False
            if isinstance(reply, p.WorkerError | p.WorkloadError):
                stopped.append(reply)
            return self._emit(reply)

        death = self._attempt(replace(task, configs=tuple(pending)), hear)
        assert self._child is not None
        self._child.used = not fresh or bool(failures)
        if failures:
            # A child that a failure wore out had lost its device or its memory, perhaps to an earlier config.
            return failures[0], not fresh and not self._child.alive
        if death is not None and death.stage.config in pending:
            assert death.stage.config is not None
            pending.remove(death.stage.config)
            return p.Measured(task.pinned_case.case, death.stage.config, _verdict(death)), not fresh or death.external
        if death is not None:
            self._report_setup(death, task.pinned_case.case)
        if death is not None or stopped:
            raise _Over
        return None, False

    def _vouch(self, task: p.Measure) -> bool:
        heard: list[Any] = []
        self._attempt(p.HealthCheck(task.pinned_case, task.kernel_key, task.known_good), heard.append)
        assert self._child is not None
        self._child.used = True
        return p.Healthy() in heard

    def _final(self, task: p.Final) -> None:
        while task.finalists:
            failure = self._final_attempt(task, self._emit)
            if failure is None:
                return
            # The others ran in that child too. If it passes alone it is only suspect: no verdict, and no crown.
            alone = replace(task, finalists=(failure.config,), default=None, peers=(), with_baseline=False)
            confirmed = self._final_attempt(alone, lambda r: self._emit(r) if isinstance(r, p.Measured) else None)
            if confirmed is not None:
                self._emit(confirmed)
            rest = tuple(config for config in task.finalists if config != failure.config)
            peers = tuple(config for config in task.peers if config != failure.config)
            task = replace(
                task, finalists=rest, peers=peers, default=None if task.default == failure.config else task.default
            )
        self._emit(p.Decided(None))

    def _final_attempt(self, task: p.Final, hear: Callable[[Any], None]) -> p.Measured | None:
        """Returns the failure that killed the child, if one did."""
        fatal: list[p.Measured] = []

        def sort(reply: Any) -> None:
            crashed = isinstance(reply, p.Measured) and reply.outcome and reply.outcome.status is Status.CRASHED
            (fatal.append if crashed else hear)(reply)

        death = self._attempt(task, sort)
        assert self._child is not None
        self._child.used = True
        if death is None:
            return fatal[0] if fatal else None
        if death.stage.name == "baseline" and task.with_baseline:
            return self._final_attempt(replace(task, with_baseline=False), hear)
        case = death.stage.case or task.pinned_cases[0].case
        if death.stage.config is None:
            self._report_setup(death, case)
            raise _Over
        return p.Measured(case, death.stage.config, _verdict(death))

    def _confirm(self, task: p.Confirm) -> None:
        if self._attempt(task, self._emit) and (death := self._attempt(task, self._emit)):
            self._emit(p.Confirmed(death.cause))

    def _compile(self, task: p.Compile) -> None:
        pending = {build.id: build for build in task.builds}
        preload = [task.builds[0].backend]

        def hear(reply: Any) -> None:
            if isinstance(reply, p.Built):
                del pending[reply.build]
            self._emit(reply)

        alone_and_fresh = len(pending) == 1 and self._fresh()
        first = self._attempt(task, hear, preload, n=len(pending))
        assert self._child is not None
        self._child.used = True
        for build in list(pending.values()) if first else ():
            # A deadline is the build's own doing. A crash may come from its group or from what ran before.
            sure = first and not first.external and (alone_and_fresh or (first.late and len(task.builds) == 1))
            death = first if sure else self._attempt(replace(task, builds=(build,)), hear, preload)
            if death is not None:
                ours = death.stage.name == "compile"
                self._emit(p.Built(build.id, _verdict(death)) if ours else p.WorkerError(death.cause))
