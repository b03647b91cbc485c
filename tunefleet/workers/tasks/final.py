"""The final: finalists meet in one interleaved round, and the one that leads is checked many times over."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.model import Case, Config, Outcome, Status, Timing
from tunefleet.workers import protocol as p
from tunefleet.workers.accuracy.compare import coarsest
from tunefleet.workers.blame import message_of
from tunefleet.workers.devices import Device
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.pinning import visiting
from tunefleet.workers.execution.prepared_case import PreparedCase
from tunefleet.workers.execution.runner import MakeWatch, Refused, TrialRunner
from tunefleet.workers.tasks.measure import validate
from tunefleet.workers.tasks.select_winner import choose
from tunefleet.workers.timing.sampling import interleave
from tunefleet.workers.timing.timers import Stopwatch

_BASELINE = "baseline"
# A winner is checked at least this many times, and more for as long as this many seconds last.
_RECHECKS = ((8, float("inf")), (32, 2.0), (256, 0.03))
_FRESH_INPUTS = ((1, float("inf")), (3, 0.02))
_PAUSES_S = (0.05, 0.2)  # before each further round, so that a passing disturbance can pass


def _repeats(schedule: tuple[tuple[int, float], ...]) -> Iterator[int]:
    started, done = time.perf_counter(), 0
    while any(done < count and time.perf_counter() - started < limit_s for count, limit_s in schedule):
        yield done
        done += 1


def _control_watch(device: Device, control: Callable[[], Any], timer: str) -> Stopwatch:
    """Always by one method, whatever the kernels beside it need."""
    return Stopwatch(device, control, None, "events")


class _Rejected(Exception):
    def __init__(self, pinned_case: p.PinnedCase, config: Config, outcome: Outcome) -> None:
        self.reply = p.Measured(pinned_case.case, config, outcome)


class _Final:
    def __init__(self, runner: TrialRunner, task: p.Final) -> None:
        self._studio, self._task, self._context = runner, task, runner.context
        self._timed = list(dict.fromkeys([*task.finalists, *filter(None, [task.default])]))
        self._flags = dict.fromkeys([] if task.with_baseline else ["the baseline crashed or hung"])
        self._habits: dict[Case, dict[Config, tuple[str, frozenset[str]]]] = {}

    def run(self) -> p.Decided | None:
        """None if a finalist took the child down with it."""
        task, rounds = self._task, None
        started = time.perf_counter()
        unchecked = [(pinned_case, config) for pinned_case in task.pinned_cases for config in self._timed]
        while finalists := [config for config in task.finalists if config in self._timed]:
            try:
                while unchecked:
                    pinned_case, config = unchecked.pop(0)
                    if config in self._timed:
                        self._require(pinned_case, config, validate(self._studio, pinned_case, task.kernel_key, config))
                for pinned_case in task.pinned_cases if rounds is None else ():
                    self._require_conformity(pinned_case, finalists)
                rounds = rounds or [self._round(pinned_case) for pinned_case in task.pinned_cases]
                winner = choose(finalists, [r.timings for r in rounds], task.incumbent, task.margin, task.elsewhere)
                for pinned_case in task.pinned_cases:
                    self._recheck(pinned_case, winner)
                rounds = [
                    self._settled(pinned_case, r, winner)
                    for pinned_case, r in zip(task.pinned_cases, rounds, strict=True)
                ]
            except _Rejected as rejected:
                self._context.send(rejected.reply)
                self._timed.remove(rejected.reply.config)
                if (
                    self._context.needs_restart
                    and rejected.reply.outcome
                    and rejected.reply.outcome.status is Status.CRASHED
                ):
                    return None
                continue
            self._flag_impossible(rounds, winner)
            self._flags.update(dict.fromkeys(flag for round_ in rounds for flag in round_.disturbances))
            took_s = time.perf_counter() - started
            return p.Decided(winner, tuple(rounds), tuple(self._flags), took_s, self._context.device.card)
        return p.Decided(None)

    def _require(self, pinned_case: p.PinnedCase, config: Config, outcome: Outcome, when: str = "") -> None:
        if outcome.status is not Status.OK:
            raise _Rejected(
                pinned_case, config, Outcome(outcome.status, outcome.message + when, resources=outcome.resources)
            )

    def _require_conformity(self, pinned_case: p.PinnedCase, finalists: list[Config]) -> None:
        """No config may win by giving a coarser dtype than others do, or by overwriting an input that others keep."""
        runner, habits = self._studio, self._habits.setdefault(pinned_case.case, {})
        for config in dict.fromkeys([*self._timed, *self._task.peers]) if pinned_case.direct else ():
            if (
                config not in habits
                and validate(runner, pinned_case, self._task.kernel_key, config).status is Status.OK
            ):
                habits[config] = (runner.last_precision, runner.bench(pinned_case).clobbered())
        for config in (config for config in finalists if config in habits):
            precision, clobbered = habits[config]
            for peer, (finer, spared) in habits.items():
                if coarsest(precision, finer) != finer:
                    self._require(
                        pinned_case,
                        config,
                        Outcome(Status.WRONG, f"it returns {precision}, and {peer} returns {finer}"),
                    )
                if spared < clobbered:
                    names = ", ".join(sorted(clobbered - spared))
                    self._require(
                        pinned_case,
                        config,
                        Outcome(Status.WRONG, f"it overwrites {names}, which the reference and {peer} keep"),
                    )

    def _round(self, pinned_case: p.PinnedCase) -> p.Round:
        device = self._context.device
        for _ in range(2):
            disturbances = device.disturbances()
            timings = self._time(pinned_case)
            disturbances += device.disturbances()
            if not disturbances:
                break
        controls = [timings.pop(name).time_us for name in list(timings) if isinstance(name, int)]
        baseline = timings.pop(_BASELINE, None)
        if baseline is not None and baseline.timer != timings[self._timed[0]].timer:
            self._flags[f"the baseline needs the {baseline.timer} timer, so its time is left out"] = None
            baseline = None
        return p.Round(timings, baseline, tuple(controls), tuple(dict.fromkeys(disturbances)))

    def _settled(self, pinned_case: p.PinnedCase, round_: p.Round, winner: Config) -> p.Round:
        """A winner that is slower than it used to be must be so in several rounds. The best of them stands."""
        for pause_s in _PAUSES_S:
            if round_.timings[winner].time_us <= self._task.alarms_us.get(pinned_case.case, math.inf):
                break
            time.sleep(pause_s)
            round_ = min(round_, self._round(pinned_case), key=lambda each: each.timings[winner].time_us)
        return round_

    def _time(self, pinned_case: p.PinnedCase) -> dict[Any, Timing]:
        runner, context = self._studio, self._context
        bench = runner.bench(pinned_case)
        device = context.device
        extras: dict[Any, MakeWatch] = {
            index: functools.partial(_control_watch, device, control) for index, control in enumerate(device.controls())
        }
        if (
            pinned_case.direct
            and self._task.with_baseline
            and bench.workload.baseline is not None
            and self._baseline_runs(bench)
        ):
            extras[_BASELINE] = runner.whole_watch(bench, bench.workload.baseline)

        def turn(name: Any) -> None:
            context.config = name if isinstance(name, Config) else None
            context.stage("baseline" if name == _BASELINE else "time")

        def take(make: dict[Any, MakeWatch]) -> dict[Any, Timing]:
            aside = [config for config in self._timed if config not in self._task.finalists]
            return interleave({**make, **extras}, runner.timer_for(pinned_case), turn, (*extras, *aside))

        try:
            return runner.timed(bench, pinned_case, self._task.kernel_key, tuple(self._timed), take)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if context.config is None:
                raise
            raise _Rejected(pinned_case, context.config, runner.failure(error)) from None

    def _baseline_runs(self, bench: PreparedCase) -> bool:
        self._context.config = None
        self._context.stage("baseline")
        assert bench.workload.baseline is not None
        try:
            with visiting(None):
                bench.run(bench.workload.baseline, bench.arguments.fresh())
            self._context.device.synchronize()
        except Exception as error:
            if self._context.device_lost():
                raise SystemExit from None  # The next child leaves the baseline out.
            self._flags[f"the baseline failed: {message_of(error).splitlines()[0]}"] = None
            return False
        return True

    def _recheck(self, pinned_case: p.PinnedCase, config: Config) -> None:
        """A race shows in some runs only, and a config can be right by luck on one set of inputs."""
        runner, kernel_key = self._studio, self._task.kernel_key
        if not runner.bench(pinned_case).intact():
            runner.forget(pinned_case.case)
        bench = runner.bench(pinned_case)
        for count in _repeats(_RECHECKS):
            outcome = runner.check(bench, pinned_case, kernel_key, config, poison=count)
            self._require(pinned_case, config, outcome, f"\nIt had passed before, and failed on check {count + 3}.")
        if not bench.intact():
            runner.forget(pinned_case.case)
            self._require(pinned_case, config, Outcome(Status.WRONG, "it wrote to memory that is not its own"))
        for count in _repeats(_FRESH_INPUTS):
            fresh = runner.new_bench(pinned_case, seed=count + 1)
            try:
                outcome = runner.check(fresh, pinned_case, kernel_key, config)
            except Refused:
                continue
            self._require(
                pinned_case, config, outcome, f"\nIt passed on the first inputs, and failed with seed {count + 1}."
            )

    def _flag_impossible(self, rounds: list[p.Round], winner: Config) -> None:
        device = self._context.device
        for pinned_case, round_ in zip(self._task.pinned_cases, rounds, strict=True):
            bench = self._studio.bench(pinned_case)
            bounds: list[tuple[Callable[..., float] | None, float | None]] = [
                (bench.workload.flops, device.peak_flops),
                (bench.workload.bytes, device.peak_bytes_per_s),
            ]
            for amount, peak in bounds if pinned_case.direct else ():
                if (
                    amount
                    and peak
                    and loading.call_with(amount, bench.params) > peak * round_.timings[winner].time_us / 1e6
                ):
                    self._flags["faster than the device can be: do the inputs let the kernel skip its work?"] = None


def final(runner: TrialRunner, task: p.Final) -> None:
    with runner.context.exclusive():
        decided = _Final(runner, task).run()
    if decided is not None:
        runner.context.send(decided)


def confirm(runner: TrialRunner, task: p.Confirm) -> None:
    """Checks a whole operation with all its winners, and times it beside its defaults and its baseline."""
    context, pinned_case = runner.context, task.pinned_case
    with context.exclusive(), visiting(None):
        bench = runner.bench(pinned_case)
        bench.expected()
        context.config = None
        functions = {"tuned": runner.operation(bench, pinned_case, {**pinned_case.pins, **task.winners})}
        try:
            for count in _repeats(_RECHECKS[:1]):
                context.stage("validate")
                if problem := bench.check(functions["tuned"], poison=count).problem:
                    return context.send(p.Confirmed(problem))
        except Exception as error:
            return context.send(p.Confirmed(runner.failure(error).message))
        others = {"baseline": bench.workload.baseline}
        if task.defaults:
            others["default"] = runner.operation(
                bench, pinned_case, {**pinned_case.pins, **task.winners, **task.defaults}
            )
        for name, function in others.items():
            try:
                if function is not None:
                    with visiting(None):
                        bench.run(function, bench.arguments.fresh())
                    functions[name] = function
            except Exception:
                if context.device_lost():
                    raise
        make = {name: runner.whole_watch(bench, function) for name, function in functions.items()}
        timings = interleave(make, runner.timer_for(pinned_case), lambda name: context.stage("time"))
    return context.send(p.Confirmed(None, timings["tuned"], timings.get("default"), timings.get("baseline")))
