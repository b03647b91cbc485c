"""The final: the best configs are timed in one interleaved round, and the fastest is checked many times over."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from tunefleet.model import Config, Outcome, Status, Timing
from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.accuracy import tolerance
from tunefleet.workers.execution.parameters import call_with
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.prepared_case import PreparedCase
from tunefleet.workers.execution.runner import USER_ERRORS, MakeWatch, Refused, Subject, TakeTimes, TrialRunner
from tunefleet.workers.select_winner import choose_for, clearly_slower
from tunefleet.workers.tasks.measure import STRAY_WRITE, validate
from tunefleet.workers.timing.rounds import BASELINE, control_watches, repeat_if_slow, take_round
from tunefleet.workers.timing.sampling import interleave

# Each pair means: repeat up to this many times, for as long as this many seconds have not passed.
Schedule = tuple[tuple[int, float], ...]
_RECHECKS: Schedule = ((8, math.inf), (32, 2.0), (256, 0.03))
_FRESH_INPUTS: Schedule = ((1, math.inf), (3, 0.02))
_WHOLE_ROUNDS = 2  # An operation must be slower in each of this many, since a kernel may be a small part of its time.
_EARLIER_CHECKS = 2  # A finalist was checked in its trial, and again as the final began.


def _repeats(schedule: Schedule) -> Iterator[int]:
    started = time.perf_counter()
    done = 0
    while any(done < count and time.perf_counter() - started < limit_s for count, limit_s in schedule):
        yield done
        done += 1


class _Behaviour(NamedTuple):
    """What a valid config was seen to do, beyond giving the right values."""

    precision: str
    overwritten_inputs: frozenset[str]


class _Rejected(Exception):
    """A finalist has failed, and may have spoilt this process for the others."""

    def __init__(self, subject: Subject, config: Config, outcome: Outcome) -> None:
        self.reply = p.Measured(subject.pinned_case.case, config, outcome)


class _LeftThreadRunning(Exception):
    def __init__(self, config: Config) -> None:
        self.config = config


def _require_ok(subject: Subject, config: Config, outcome: Outcome, *, when: str = "") -> None:
    if outcome.status is not Status.OK:
        raise _Rejected(subject, config, Outcome(outcome.status, outcome.message + when, resources=outcome.resources))


class _Final:
    """Holds the progress of one final: which configs are still in it, and the warnings for its winner."""

    def __init__(self, runner: TrialRunner, task: p.Final) -> None:
        self._runner = runner
        self._context = runner.context
        self._task = task
        self._subjects = [Subject(pinned_case, task.kernel_key) for pinned_case in task.pinned_cases]
        self._timed = task.configs
        self._flags = [] if task.with_baseline else ["the baseline crashed or hung"]

    def run(self) -> p.Decided:
        task = self._task
        started = time.perf_counter()
        for subject in self._subjects:
            self._check_all(subject)
        if not any(config in self._timed for config in task.finalists):
            return p.Decided(None)
        rounds = [self._round(subject) for subject in self._subjects]
        # The default had no say in the timing method, and may have needed another.
        first = self._timed[0]
        candidates = [c for c in self._timed if all(r.timings[c].timer == r.timings[first].timer for r in rounds)]
        untuned = task.pinned_cases[0].pins.get(task.kernel_key) if task.default is None else task.default
        alone = [each.timings for each in rounds]
        while True:
            winner = choose_for(task, candidates, alone)
            replaced = [c for c in candidates if c != winner and c in (task.incumbent, untuned)]
            # A winner may be the slower on these cases, and have won by the key's other cases.
            replaced = [other for other in replaced if not clearly_slower(winner, other, alone)]
            if not self._slows_the_operation(winner, replaced):
                break
            self._flags.append(f"{winner} is faster alone, but makes the whole operation slower")
            candidates.remove(winner)
        for subject in self._subjects:
            self._recheck(subject, winner)
        pairs = zip(self._subjects, rounds, strict=True)
        rounds = [self._repeat_if_slow(subject, round_, winner) for subject, round_ in pairs]
        decided = self._decided(winner, rounds, took_s=time.perf_counter() - started)
        passes_cold = all(self._passes_cold(subject, winner) for subject in self._subjects)
        return dataclasses.replace(decided, candidates=tuple(candidates), may_lean_on_others=not passes_cold)

    def _decided(self, winner: Config, rounds: list[p.Round], took_s: float) -> p.Decided:
        for subject, round_ in zip(self._subjects, rounds, strict=True):
            if self._is_impossibly_fast(subject, round_.timings[winner]):
                self._flags.append("faster than the device can be: do the inputs let the kernel skip its work?")
        for round_ in rounds:
            self._flags += round_.disturbances
        flags = tuple(dict.fromkeys(self._flags))
        return p.Decided(winner, tuple(rounds), flags=flags, device_s=took_s, card=self._context.device.card)

    # Checks

    def _check_all(self, subject: Subject) -> None:
        """Validates each config, and drops any that would win by a shortcut which the others do without."""
        runner, pinned_case = self._runner, subject.pinned_case
        peers = self._task.peers if pinned_case.direct else ()
        seen: dict[Config, _Behaviour] = {}
        for config in dict.fromkeys([*self._timed, *peers]):
            outcome = validate(runner, subject, config)
            if self._context.background.left_running() and not self._task.allow_threads:
                raise _LeftThreadRunning(config)
            _require_ok(subject, config, outcome)
            if pinned_case.direct:
                seen[config] = _Behaviour(runner.last_precision, runner.prepared(pinned_case).overwritten_inputs())
        for config in [config for config in self._timed if config in seen]:
            shortcuts = (_unfair_shortcut(seen[config], theirs, peer) for peer, theirs in seen.items())
            if shortcut := next((each for each in shortcuts if each), None):
                self._context.send(p.Measured(pinned_case.case, config, Outcome(Status.WRONG, shortcut)))
                self._timed.remove(config)

    def _recheck(self, subject: Subject, config: Config) -> None:
        """A race shows in some runs only, and a config can be right by luck on one set of inputs."""
        runner, pinned_case = self._runner, subject.pinned_case
        if not runner.prepared(pinned_case).intact():
            runner.forget(pinned_case.case)
        prepared = runner.prepared(pinned_case)
        for count in _repeats(_RECHECKS):
            outcome = runner.check(prepared, subject, config, poison_variant=count)
            when = f"\nIt had passed before, and failed on check {_EARLIER_CHECKS + count + 1}."
            _require_ok(subject, config, outcome, when=when)
        if not prepared.intact():
            runner.forget(pinned_case.case)
            raise _Rejected(subject, config, STRAY_WRITE)
        for count in _repeats(_FRESH_INPUTS):
            seed = count + 1
            try:
                outcome = runner.check(runner.prepare(pinned_case, seed), subject, config)
            except Refused:
                continue
            _require_ok(subject, config, outcome, when=f"\nIt passed on the first inputs, and failed with seed {seed}.")

    def _passes_cold(self, subject: Subject, config: Config) -> bool:
        """Whether a config is right without the plans and buffers that other configs have left in its modules.

        Taking those away may itself break the library, so a failure only asks for a check in a fresh child.
        """
        runner = self._runner
        prepared = runner.prepared(subject.pinned_case)
        assert runner.untouched is not None
        passes = False
        with contextlib.suppress(Exception, Refused), runner.untouched.restored() as anything_changed:
            passes = not anything_changed or runner.check(prepared, subject, config).status is Status.OK
        if not passes:
            self._context.needs_restart = True
        return passes

    def _is_impossibly_fast(self, subject: Subject, timing: Timing) -> bool:
        """Whether the workload's ``flops`` or ``bytes`` are more than the device could do in that time."""
        if not subject.pinned_case.direct:
            return False
        device = self._context.device
        prepared = self._runner.prepared(subject.pinned_case)
        limits = [(prepared.workload.flops, device.peak_flops), (prepared.workload.bytes, device.peak_bytes_per_s)]
        return any(
            call_with(amount, prepared.params) > peak_per_s * timing.time_us / 1e6
            for amount, peak_per_s in limits
            if amount and peak_per_s
        )

    # Timing

    def _round(self, subject: Subject) -> p.Round:
        round_ = take_round(self._context.device, lambda: self._time(subject))
        baseline = round_.baseline
        if baseline is not None and baseline.timer != round_.timings[self._timed[0]].timer:
            self._flags.append(f"the baseline needs the {baseline.timer} timer, so its time is left out")
            return dataclasses.replace(round_, baseline=None)
        return round_

    def _slows_the_operation(self, winner: Config, replaced: list[Config]) -> bool:
        """A kernel that was timed alone may leave work to others, as by returning a layout that they must convert."""
        subjects = [subject for subject in self._subjects if subject.pinned_case.scope is p.Scope.CALLS]
        subjects = [subject for subject in subjects if not subject.pinned_case.is_one_call]
        if not subjects or not replaced:
            return False
        for _ in range(_WHOLE_ROUNDS):
            rounds = [self._time_whole(subject, [winner, *replaced]) for subject in subjects]
            if not any(clearly_slower(winner, other, rounds) for other in replaced):
                return False
        return True

    def _time_whole(self, subject: Subject, configs: list[Config]) -> dict[Any, Timing]:
        whole = Subject(dataclasses.replace(subject.pinned_case, scope=p.Scope.OPERATION), subject.kernel_key)
        timer = self._runner.timer_for(subject.pinned_case)
        return self._take_times(whole, configs, lambda watches: interleave(watches, timer, self._begin_turn))

    def _begin_turn(self, name: Any) -> None:
        self._context.config = name if isinstance(name, Config) else None
        self._context.stage("baseline" if name == BASELINE else "time")

    def _take_times(self, subject: Subject, configs: list[Config], take: TakeTimes) -> dict[Any, Timing]:
        try:
            return self._runner.time(subject, configs, take)
        except USER_ERRORS as error:
            if self._context.config is None:
                raise
            raise _Rejected(subject, self._context.config, self._runner.failure(error)) from None

    def _repeat_if_slow(self, subject: Subject, round_: p.Round, winner: Config) -> p.Round:
        alarm_us = self._task.alarms_us.get(subject.pinned_case.case, math.inf)
        return repeat_if_slow(round_, winner, alarm_us=alarm_us, again=lambda: self._round(subject))

    def _time(self, subject: Subject) -> dict[Any, Timing]:
        """Times the configs in turns with the device's controls and the workload's baseline."""
        runner, device = self._runner, self._context.device
        prepared = runner.prepared(subject.pinned_case)
        extras = control_watches(device)
        if subject.pinned_case.direct and self._task.with_baseline and prepared.workload.baseline is not None:
            baseline = Operation(prepared.workload.baseline)
            if self._baseline_runs(prepared, baseline):
                extras[BASELINE] = runner.operation_watch(prepared, baseline)

        def take(watches: dict[Any, MakeWatch]) -> dict[Any, Timing]:
            not_competing = (*extras, *(config for config in self._timed if config not in self._task.finalists))
            return interleave(
                {**watches, **extras}, runner.timer_for(subject.pinned_case), self._begin_turn, not_competing
            )

        return self._take_times(subject, self._timed, take)

    def _baseline_runs(self, prepared: PreparedCase, baseline: Operation) -> bool:
        context = self._context
        context.config = None
        context.stage("baseline")
        try:
            prepared.run(baseline, prepared.arguments.fresh())
            context.device.synchronize()
        except Exception as error:
            if context.device_lost():
                raise SystemExit from None  # The supervisor then repeats the final without the baseline.
            self._flags.append(f"the baseline failed: {blame.message_of(error).splitlines()[0]}")
            return False
        return True


def _unfair_shortcut(own: _Behaviour, theirs: _Behaviour, peer: Config) -> str | None:
    """Says what a config does that ``peer`` shows to be unnecessary."""
    if tolerance.coarsest(own.precision, theirs.precision) != theirs.precision:
        return f"it returns {own.precision}, and {peer} returns {theirs.precision}"
    if theirs.overwritten_inputs < own.overwritten_inputs:
        names = ", ".join(sorted(own.overwritten_inputs - theirs.overwritten_inputs))
        return f"it overwrites {names}, which the reference and {peer} keep"
    return None


def final(runner: TrialRunner, task: p.Final) -> p.Decided | p.FinalistFailed | p.LeftThreadRunning:
    context = runner.context
    try:
        with context.exclusive():
            return _Final(runner, task).run()
    except _Rejected as rejected:
        context.needs_restart = True
        return p.FinalistFailed(rejected.reply)
    except _LeftThreadRunning as left:
        context.needs_restart = True
        return p.LeftThreadRunning(left.config)
    finally:
        if task.allow_threads:
            context.needs_restart = True
