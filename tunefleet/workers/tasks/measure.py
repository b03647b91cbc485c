"""Trials: validate a config, then race it against the best so far."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from tunefleet.model import Config, Outcome, Status
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.context import CacheMiss
from tunefleet.workers.execution.runner import Refused, TrialRunner
from tunefleet.workers.timing.sampling import race


def validate(runner: TrialRunner, pinned_case: p.PinnedCase, kernel_key: p.KernelKey, config: Config) -> Outcome:
    """A check that an earlier config's stray writes can't spoil."""
    outcome = runner.check(runner.bench(pinned_case), pinned_case, kernel_key, config)
    if outcome.status is Status.WRONG and not runner.bench(pinned_case).intact():
        runner.forget(pinned_case.case)
        outcome = runner.check(runner.bench(pinned_case), pinned_case, kernel_key, config)
        if not runner.bench(pinned_case).intact():
            runner.forget(pinned_case.case)
            return Outcome(Status.WRONG, "it wrote to memory that is not its own")
    return outcome


def trial(
    runner: TrialRunner, pinned_case: p.PinnedCase, kernel_key: p.KernelKey, config: Config, best_us: float | None
) -> Outcome:
    context = runner.context
    started = time.perf_counter()
    outcome = validate(runner, pinned_case, kernel_key, config)
    if outcome.status is Status.OK:
        timer = runner.timer_for(pinned_case)
        context.stage("time")
        try:
            with context.deferring(False):
                timings = runner.timed(
                    runner.bench(pinned_case),
                    pinned_case,
                    kernel_key,
                    (config,),
                    lambda make: {config: race(make[config](timer), best_us, context.keep_alive)},
                    just_checked=True,
                )
            outcome = dataclasses.replace(outcome, timing=timings[config])
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            outcome = runner.failure(error)
    return dataclasses.replace(outcome, device_s=time.perf_counter() - started)


def measure(runner: TrialRunner, task: p.Measure) -> None:
    """Stops at the first failure, which the supervisor looks into."""
    context, best_us = runner.context, task.best_us
    for config in task.configs:
        context.local_compiles = 0
        try:
            with context.exclusive(), context.deferring(not task.compile_here):
                if task.mode is p.TrialMode.REVALIDATE:
                    outcome = validate(runner, task.pinned_case, task.kernel_key, config)
                else:
                    outcome = trial(runner, task.pinned_case, task.kernel_key, config, best_us)
        except CacheMiss as deferred:
            context.send(deferred.needs(task.kernel_key.kernel, config))
            continue
        except Refused:
            context.send(p.Measured(task.pinned_case.case, config, None))
            continue
        context.send(p.Measured(task.pinned_case.case, config, outcome, context.local_compiles))
        if outcome.status is not Status.OK or context.check_wear(runner.held_bytes):
            return
        if outcome.timing is not None:
            best_us = min(best_us or outcome.timing.time_us, outcome.timing.time_us)


def vouch(runner: TrialRunner, task: p.HealthCheck) -> None:
    context = runner.context
    if not task.known_good:
        with context.exclusive():
            return context.send(p.Healthy()) if context.device.is_sound() else None
    for config in task.known_good:
        with context.exclusive(), contextlib.suppress(Refused):
            if validate(runner, task.pinned_case, task.kernel_key, config).status is Status.OK:
                return context.send(p.Healthy())
        if context.needs_restart:
            break
    return None
