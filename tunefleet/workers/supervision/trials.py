"""Supervises a batch of trials. A failure is reported only once the config alone is known to cause it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tunefleet.model import Config, Status
from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.blame import ChildState
from tunefleet.workers.supervision.children import Children, Hear, TaskEnded, error_for


@dataclass(frozen=True)
class _Failure:
    """A failed trial that has not been reported yet."""

    reply: p.Measured
    status: Status
    child_was: ChildState  # when the trial began
    doubtful: bool  # An earlier config in the same child, or something outside it, may be the cause.
    earlier: tuple[p.Measure, ...]  # the trials that had passed in that child just before


class SupervisedTrials:
    """Holds one ``Measure`` task while it runs. ``emit`` takes the replies for the driver."""

    def __init__(self, children: Children, task: p.Measure, emit: Hear) -> None:
        self._children = children
        self._task = task
        self._emit = emit

    def run(self) -> None:
        pending = list(self._task.configs)
        while pending:
            failure = self._run_until_failure(self._task, pending, self._emit)
            if failure is not None and failure.doubtful:
                failure = self._run_alone(failure)
            if failure is None:
                continue
            if not self._device_is_sound(failure):
                self._emit(p.WorkerError("the device fails configs that are known to be good", fatal=True))
                return
            self._emit(failure.reply)

    def _run_alone(self, first: _Failure) -> _Failure | None:
        """Repeats a failed trial in a fresh child. If it passes there, that is reported and None is returned."""
        self._children.replace()
        if first.status is Status.OUT_OF_RESOURCES:
            self._children.close_waiting()  # They hold some of the device's memory.
        passes: list[p.Measured] = []

        def hold_back_pass(reply: Any) -> None:
            if isinstance(reply, p.Measured) and reply.outcome is not None:
                passes.append(reply)
            else:
                self._emit(reply)

        second = self._run_until_failure(self._task, [first.reply.config], hold_back_pass)
        if not passes:
            return second
        if first.status is Status.WRONG and self._fails_when_repeated(first):
            return first
        if blame.may_be_a_race(first.status, first.child_was) and not self._earlier_trials_explain(first):
            return first
        self._emit(passes[0])
        return None

    def _fails_when_repeated(self, failure: _Failure) -> bool:
        """One pass is too little to clear a config that has been wrong: a race is wrong in some runs only."""
        repeats = (failure.reply.config,) * blame.REPEATS_TO_CLEAR
        return self._replay_fails([replace(self._task, configs=repeats, mode=p.TrialMode.REVALIDATE)])

    def _earlier_trials_explain(self, failure: _Failure) -> bool:
        """Replays the trials that came before it, and then the failed one. A victim of theirs fails again."""
        this = replace(self._task, configs=(failure.reply.config,))
        return bool(failure.earlier) and self._replay_fails([*failure.earlier, this])

    def _replay_fails(self, tasks: list[p.Measure]) -> bool:
        """Nothing that is replayed is reported."""
        for task in tasks:
            replayed = replace(task, compile_here=True)
            if self._run_until_failure(replayed, list(task.configs), lambda reply: None) is not None:
                self._children.replace()
                return True
        return False

    def _run_until_failure(self, task: p.Measure, pending: list[Config], emit: Hear) -> _Failure | None:
        """Takes configs off ``pending`` as they run, and passes on every reply but the first failure's."""
        children = self._children
        failed: p.Measured | None = None
        ended = False
        child_was = children.state
        passed = [] if children.current is None else list(children.current.passed)

        def hear(reply: Any) -> None:
            nonlocal failed, ended, child_was
            if isinstance(reply, p.WorkerError | p.WorkloadError):
                ended = True
                self._emit(reply)
                return
            if isinstance(reply, p.Measured | p.CompileNeeded):
                pending.remove(reply.config)
            if isinstance(reply, p.Measured) and reply.outcome is not None:
                if reply.outcome.status is not Status.OK:
                    failed = reply
                    return
                passed.append(replace(task, configs=(reply.config,), artifacts=()))
            if isinstance(reply, p.Measured | p.CompileNeeded):  # Even a call that was cut short has run some code.
                child_was = max(child_was, ChildState.USED)
            emit(reply)

        death = children.attempt(replace(task, configs=tuple(pending)), hear)
        children.mark(child_was)
        earlier = tuple(passed[-blame.TRIALS_REPLAYED :])
        if children.current is not None:
            children.current.passed = earlier
        if failed is None and death is not None:
            config = death.stage.config
            if config is None or config not in pending:
                self._emit(error_for(death, task.pinned_case.case))
                raise TaskEnded
            pending.remove(config)
            failed = p.Measured(task.pinned_case.case, config, blame.outcome_of(death))
        if failed is None:
            if ended:
                raise TaskEnded
            return None
        assert failed.outcome is not None
        status = failed.outcome.status
        children.mark(blame.state_after(status))
        from_outside = failed.may_be_workers_fault or (death is not None and death.external)
        doubtful = from_outside or blame.earlier_config_could_cause(status, child_was, ended=children.current is None)
        return _Failure(failed, status, child_was=child_was, doubtful=doubtful, earlier=earlier)

    def _device_is_sound(self, failure: _Failure) -> bool:
        task = self._task
        # With no known-good config the device tests itself, which is worth its time only for these.
        worth_checking = task.known_good or task.mode is p.TrialMode.REVALIDATE or failure.reply.may_be_workers_fault
        if not worth_checking or not blame.device_could_cause(failure.status) or self._passes_health_check():
            return True
        # Either the failed config has spoilt this child, or the device is bad. A fresh child tells which.
        self._children.replace()
        return self._passes_health_check() or not blame.failed_health_check_convicts(len(task.known_good))

    def _passes_health_check(self) -> bool:
        task = self._task
        heard: list[Any] = []
        self._children.attempt(p.HealthCheck(task.pinned_case, task.kernel_key, task.known_good), heard.append)
        self._children.mark(ChildState.USED)
        return p.Healthy() in heard
