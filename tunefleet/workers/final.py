"""The final: finalists meet in one interleaved round, and the one that leads is checked many times over."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.model import Case, Config, Outcome, Status, Timing
from tunefleet.workers import loading
from tunefleet.workers import protocol as p
from tunefleet.workers.bench import Bench
from tunefleet.workers.compare import coarsest
from tunefleet.workers.decision import choose
from tunefleet.workers.devices import Device
from tunefleet.workers.failures import message_of
from tunefleet.workers.measure import validate
from tunefleet.workers.sampling import interleave
from tunefleet.workers.scenes import MakeWatch, Refused, Studio
from tunefleet.workers.steering import visiting
from tunefleet.workers.timers import Stopwatch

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
    def __init__(self, scene: p.Scene, config: Config, outcome: Outcome) -> None:
        self.reply = p.Measured(scene.case, config, outcome)


class _Final:
    def __init__(self, studio: Studio, task: p.Final) -> None:
        self._studio, self._task, self._context = studio, task, studio.context
        self._timed = list(dict.fromkeys([*task.finalists, *filter(None, [task.default])]))
        self._flags = dict.fromkeys([] if task.with_baseline else ["the baseline crashed or hung"])
        self._habits: dict[Case, dict[Config, tuple[str, frozenset[str]]]] = {}

    def run(self) -> p.Decided | None:
        """None if a finalist took the child down with it."""
        task, rounds = self._task, None
        started = time.perf_counter()
        unchecked = [(scene, config) for scene in task.scenes for config in self._timed]
        while finalists := [config for config in task.finalists if config in self._timed]:
            try:
                while unchecked:
                    scene, config = unchecked.pop(0)
                    if config in self._timed:
                        self._require(scene, config, validate(self._studio, scene, task.site, config))
                for scene in task.scenes if rounds is None else ():
                    self._require_conformity(scene, finalists)
                rounds = rounds or [self._round(scene) for scene in task.scenes]
                winner = choose(finalists, [r.timings for r in rounds], task.incumbent, task.margin, task.elsewhere)
                for scene in task.scenes:
                    self._recheck(scene, winner)
                rounds = [self._settled(scene, r, winner) for scene, r in zip(task.scenes, rounds, strict=True)]
            except _Rejected as rejected:
                self._context.send(rejected.reply)
                self._timed.remove(rejected.reply.config)
                if self._context.worn and rejected.reply.outcome and rejected.reply.outcome.status is Status.CRASHED:
                    return None
                continue
            self._flag_impossible(rounds, winner)
            self._flags.update(dict.fromkeys(flag for round_ in rounds for flag in round_.disturbances))
            took_s = time.perf_counter() - started
            return p.Decided(winner, tuple(rounds), tuple(self._flags), took_s, self._context.device.card)
        return p.Decided(None)

    def _require(self, scene: p.Scene, config: Config, outcome: Outcome, when: str = "") -> None:
        if outcome.status is not Status.OK:
            raise _Rejected(scene, config, Outcome(outcome.status, outcome.message + when, resources=outcome.resources))

    def _require_conformity(self, scene: p.Scene, finalists: list[Config]) -> None:
        """No config may win by giving a coarser dtype than others do, or by overwriting an input that others keep."""
        studio, habits = self._studio, self._habits.setdefault(scene.case, {})
        for config in dict.fromkeys([*self._timed, *self._task.peers]) if scene.direct else ():
            if config not in habits and validate(studio, scene, self._task.site, config).status is Status.OK:
                habits[config] = (studio.last_precision, studio.bench(scene).clobbered())
        for config in (config for config in finalists if config in habits):
            precision, clobbered = habits[config]
            for peer, (finer, spared) in habits.items():
                if coarsest(precision, finer) != finer:
                    self._require(
                        scene, config, Outcome(Status.WRONG, f"it returns {precision}, and {peer} returns {finer}")
                    )
                if spared < clobbered:
                    names = ", ".join(sorted(clobbered - spared))
                    self._require(
                        scene,
                        config,
                        Outcome(Status.WRONG, f"it overwrites {names}, which the reference and {peer} keep"),
                    )

    def _round(self, scene: p.Scene) -> p.Round:
        device = self._context.device
        for _ in range(2):
            disturbances = device.disturbances()
            timings = self._time(scene)
            disturbances += device.disturbances()
            if not disturbances:
                break
        controls = [timings.pop(name).time_us for name in list(timings) if isinstance(name, int)]
        baseline = timings.pop(_BASELINE, None)
        if baseline is not None and baseline.timer != timings[self._timed[0]].timer:
            self._flags[f"the baseline needs the {baseline.timer} timer, so its time is left out"] = None
            baseline = None
        return p.Round(timings, baseline, tuple(controls), tuple(dict.fromkeys(disturbances)))

    def _settled(self, scene: p.Scene, round_: p.Round, winner: Config) -> p.Round:
        """A winner that is slower than it used to be must be so in several rounds. The best of them stands."""
        for pause_s in _PAUSES_S:
            if round_.timings[winner].time_us <= self._task.alarms_us.get(scene.case, math.inf):
                break
            time.sleep(pause_s)
            round_ = min(round_, self._round(scene), key=lambda each: each.timings[winner].time_us)
        return round_

    def _time(self, scene: p.Scene) -> dict[Any, Timing]:
        studio, context = self._studio, self._context
        bench = studio.bench(scene)
        device = context.device
        extras: dict[Any, MakeWatch] = {
            index: functools.partial(_control_watch, device, control) for index, control in enumerate(device.controls())
        }
        if (
            scene.direct
            and self._task.with_baseline
            and bench.workload.baseline is not None
            and self._baseline_runs(bench)
        ):
            extras[_BASELINE] = studio.whole_watch(bench, bench.workload.baseline)

        def turn(name: Any) -> None:
            context.config = name if isinstance(name, Config) else None
            context.stage("baseline" if name == _BASELINE else "time")

        def take(make: dict[Any, MakeWatch]) -> dict[Any, Timing]:
            aside = [config for config in self._timed if config not in self._task.finalists]
            return interleave({**make, **extras}, studio.timer_for(scene), turn, (*extras, *aside))

        try:
            return studio.timed(bench, scene, self._task.site, tuple(self._timed), take)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if context.config is None:
                raise
            raise _Rejected(scene, context.config, studio.failure(error)) from None

    def _baseline_runs(self, bench: Bench) -> bool:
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

    def _recheck(self, scene: p.Scene, config: Config) -> None:
        """A race shows in some runs only, and a config can be right by luck on one set of inputs."""
        studio, site = self._studio, self._task.site
        if not studio.bench(scene).intact():
            studio.forget(scene.case)
        bench = studio.bench(scene)
        for count in _repeats(_RECHECKS):
            outcome = studio.check(bench, scene, site, config, poison=count)
            self._require(scene, config, outcome, f"\nIt had passed before, and failed on check {count + 3}.")
        if not bench.intact():
            studio.forget(scene.case)
            self._require(scene, config, Outcome(Status.WRONG, "it wrote to memory that is not its own"))
        for count in _repeats(_FRESH_INPUTS):
            fresh = studio.new_bench(scene, seed=count + 1)
            try:
                outcome = studio.check(fresh, scene, site, config)
            except Refused:
                continue
            self._require(scene, config, outcome, f"\nIt passed on the first inputs, and failed with seed {count + 1}.")

    def _flag_impossible(self, rounds: list[p.Round], winner: Config) -> None:
        device = self._context.device
        for scene, round_ in zip(self._task.scenes, rounds, strict=True):
            bench = self._studio.bench(scene)
            bounds: list[tuple[Callable[..., float] | None, float | None]] = [
                (bench.workload.flops, device.peak_flops),
                (bench.workload.bytes, device.peak_bytes_per_s),
            ]
            for amount, peak in bounds if scene.direct else ():
                if (
                    amount
                    and peak
                    and loading.call_with(amount, bench.params) > peak * round_.timings[winner].time_us / 1e6
                ):
                    self._flags["faster than the device can be: do the inputs let the kernel skip its work?"] = None


def final(studio: Studio, task: p.Final) -> None:
    with studio.context.exclusive():
        decided = _Final(studio, task).run()
    if decided is not None:
        studio.context.send(decided)


def confirm(studio: Studio, task: p.Confirm) -> None:
    """Checks a whole operation with all its winners, and times it beside its defaults and its baseline."""
    context, scene = studio.context, task.scene
    with context.exclusive(), visiting(None):
        bench = studio.bench(scene)
        bench.expected()
        context.config = None
        functions = {"tuned": studio.operation(bench, scene, {**scene.pins, **task.winners})}
        try:
            for count in _repeats(_RECHECKS[:1]):
                context.stage("validate")
                if problem := bench.check(functions["tuned"], poison=count).problem:
                    return context.send(p.Confirmed(problem))
        except Exception as error:
            return context.send(p.Confirmed(studio.failure(error).message))
        others = {"baseline": bench.workload.baseline}
        if task.defaults:
            others["default"] = studio.operation(bench, scene, {**scene.pins, **task.winners, **task.defaults})
        for name, function in others.items():
            try:
                if function is not None:
                    with visiting(None):
                        bench.run(function, bench.arguments.fresh())
                    functions[name] = function
            except Exception:
                if context.device_lost():
                    raise
        make = {name: studio.whole_watch(bench, function) for name, function in functions.items()}
        timings = interleave(make, studio.timer_for(scene), lambda name: context.stage("time"))
    return context.send(p.Confirmed(None, timings["tuned"], timings.get("default"), timings.get("baseline")))
