"""Trials: validate a config, and then time it against the best so far."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any

from tunefleet.model import Config, Outcome, Status, Timing
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.context import CacheMiss
from tunefleet.workers.execution.runner import USER_ERRORS, MakeWatch, Refused, Subject, TrialRunner
from tunefleet.workers.timing.sampling import race

STRAY_WRITE = Outcome(Status.WRONG, "it wrote to memory that is not its own")


def validate(runner: TrialRunner, subject: Subject, config: Config) -> Outcome:
    """Checks a config. If an earlier config's stray write has spoilt the inputs, they are built again first."""
    pinned_case = subject.pinned_case
    outcome = runner.check(runner.prepared(pinned_case), subject, config)
    if outcome.status is not Status.WRONG or runner.prepared(pinned_case).intact():
        return outcome
    runner.forget(pinned_case.case)
    outcome = runner.check(runner.prepared(pinned_case), subject, config)
    if runner.prepared(pinned_case).intact():
        return outcome
    runner.forget(pinned_case.case)
    return STRAY_WRITE


def trial(runner: TrialRunner, subject: Subject, config: Config, *, best_us: float | None = None) -> Outcome:
    context = runner.context
    started = time.perf_counter()

    def take(watches: dict[Any, MakeWatch]) -> dict[Any, Timing]:
        watch = watches[config](runner.timer_for(subject.pinned_case))
        return {config: race(watch, best_us, context.keep_alive)}

    outcome = validate(runner, subject, config)
    if outcome.status is Status.OK:
        context.stage("time")
        try:
            with context.compiling_here():
                timings = runner.time(subject, [config], take, just_checked=True)
            outcome = dataclasses.replace(outcome, timing=timings[config])
        except USER_ERRORS as error:
            outcome = runner.failure(error)
    return dataclasses.replace(outcome, device_s=time.perf_counter() - started)


def measure(runner: TrialRunner, task: p.Measure) -> None:
    """Stops at the first failure, so that the supervisor can look into it. The supervisor then sends the rest again."""
    context, case, best_us = runner.context, task.pinned_case.case, task.best_us
    subject = Subject(task.pinned_case, task.kernel_key)
    for config in task.configs:
        context.local_compiles = 0
        runner.last_error_may_be_workers = False
        try:
            with context.exclusive(), context.compiling_elsewhere(not task.compile_here):
                if task.mode is p.TrialMode.REVALIDATE:
                    outcome = validate(runner, subject, config)
                else:
                    outcome = trial(runner, subject, config, best_us=best_us)
        except CacheMiss as miss:
            context.send(miss.request(task.kernel_key.kernel, config))
            continue
        except Refused:
            context.send(p.Measured(case, config, outcome=None))
            continue
        context.send(
            p.Measured(
                case,
                config,
                outcome,
                local_compiles=context.local_compiles,
                may_be_workers_fault=runner.last_error_may_be_workers,
            )
        )
        context.look_for_leaks(runner.held_bytes)
        if context.background.left_running():
            context.needs_restart = True
        if outcome.status is not Status.OK or context.needs_restart:
            return
        if outcome.timing is not None and (best_us is None or outcome.timing.time_us < best_us):
            best_us = outcome.timing.time_us


def is_healthy(runner: TrialRunner, task: p.HealthCheck) -> bool:
    """Whether any of the known-good configs still passes, or with none, the device's own test does."""
    context = runner.context
    if not task.known_good:
        with context.exclusive():
            return context.device.is_sound()
    subject = Subject(task.pinned_case, task.kernel_key)
    for config in task.known_good:
        with context.exclusive(), contextlib.suppress(Refused):
            if validate(runner, subject, config).status is Status.OK:
                context.needs_restart = context.background.left_running()
                return True
        if context.needs_restart:
            break
    return False
