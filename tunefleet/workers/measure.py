"""Trials: validate a config, then race it against the best so far."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from tunefleet.model import Config, Outcome, Status
from tunefleet.workers import protocol as p
from tunefleet.workers.context import Deferred
from tunefleet.workers.sampling import race
from tunefleet.workers.scenes import Refused, Studio


def validate(studio: Studio, scene: p.Scene, site: p.Site, config: Config) -> Outcome:
    """A check that an earlier config's stray writes can't spoil."""
    outcome = studio.check(studio.bench(scene), scene, site, config)
    if outcome.status is Status.WRONG and not studio.bench(scene).intact():
        studio.forget(scene.case)
        outcome = studio.check(studio.bench(scene), scene, site, config)
        if not studio.bench(scene).intact():
            studio.forget(scene.case)
            return Outcome(Status.WRONG, "it wrote to memory that is not its own")
    return outcome


def trial(studio: Studio, scene: p.Scene, site: p.Site, config: Config, best_us: float | None) -> Outcome:
    context = studio.context
    started = time.perf_counter()
    outcome = validate(studio, scene, site, config)
    if outcome.status is Status.OK:
        timer = studio.timer_for(scene)
        context.stage("time")
        try:
            with context.deferring(False):
                timings = studio.timed(
                    studio.bench(scene),
                    scene,
                    site,
                    (config,),
                    lambda make: {config: race(make[config](timer), best_us, context.keep_alive)},
                    just_checked=True,
                )
            outcome = dataclasses.replace(outcome, timing=timings[config])
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            outcome = studio.failure(error)
    return dataclasses.replace(outcome, device_s=time.perf_counter() - started)


def measure(studio: Studio, task: p.Measure) -> None:
    """Stops at the first failure, which the supervisor looks into."""
    context, best_us = studio.context, task.best_us
    for config in task.configs:
        context.local_compiles = 0
        try:
            with context.exclusive(), context.deferring(not task.compile_here):
                if task.again:
                    outcome = validate(studio, task.scene, task.site, config)
                else:
                    outcome = trial(studio, task.scene, task.site, config, best_us)
        except Deferred as deferred:
            context.send(deferred.needs(task.site.kernel, config))
            continue
        except Refused:
            context.send(p.Measured(task.scene.case, config, None))
            continue
        context.send(p.Measured(task.scene.case, config, outcome, context.local_compiles))
        if outcome.status is not Status.OK or context.check_wear(studio.held_bytes):
            return
        if outcome.timing is not None:
            best_us = min(best_us or outcome.timing.time_us, outcome.timing.time_us)


def vouch(studio: Studio, task: p.Vouch) -> None:
    context = studio.context
    if not task.witnesses:
        with context.exclusive():
            return context.send(p.Vouched()) if context.device.is_sound() else None
    for config in task.witnesses:
        with context.exclusive(), contextlib.suppress(Refused):
            if validate(studio, task.scene, task.site, config).status is Status.OK:
                return context.send(p.Vouched())
        if context.worn:
            break
    return None
