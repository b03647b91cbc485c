"""``tunefleet check`` in the child: each kernel once, on the device, in Triton's interpreter, or compiled only."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from tunefleet.backends import hooks
from tunefleet.backends.hooks import KernelCall
from tunefleet.model import Config, Outcome, Resources, Status
from tunefleet.runtime.tunable import TunableCall
from tunefleet.workers import protocol as p
from tunefleet.workers.describe import allowed_configs, describe
from tunefleet.workers.scenes import Studio
from tunefleet.workers.steering import steered, visiting


def check(studio: Studio, task: p.Check) -> Iterator[p.Checked]:
    studio.context.interpreting = True
    return _compile_only(studio, task, task.arch) if task.arch else _run_once(studio, task)


def _run_once(studio: Studio, task: p.Check) -> Iterator[p.Checked]:
    described = describe(studio, p.Describe(task.case))
    scene = described.scene
    bench = studio.bench(scene)
    for info in described.sites:
        config = scene.pins.get(info.site)
        if config is None:
            call = TunableCall(bench.workload.function, *bench.arguments.original)  # type: ignore[arg-type]
            config = next(studio.spaces.starters(call, info.site))
        outcome = studio.check(bench, scene, info.site, config)
        yield p.Checked(info.site, info.space.size, config, outcome, described.basis.verified)


def _compile_only(studio: Studio, task: p.Check, arch: str) -> Iterator[p.Checked]:
    """No kernel runs, so the results are garbage and are not compared."""
    context = studio.context
    context.case = task.case
    compiled: list[Resources] = []
    found: dict[p.Site, p.Checked] = {}
    # Imported first: a library that saw a GPU driver would go on to ask torch about the card.
    bench = studio.new_bench(p.Scene(task.case))
    hooks.when_imported("triton", functools.partial(_stop_launching, arch, compiled))

    def visit(call: KernelCall, site: p.Site) -> Any:
        size = allowed_configs(studio, call, site).size
        config: Config = next(studio.spaces.starters(call, site))
        compiled.clear()
        try:
            result = call.run(config)
        except Exception as error:
            found[site] = p.Checked(site, size, config, studio.failure(error), True)
            raise
        if compiled:
            found[site] = p.Checked(site, size, config, Outcome(Status.OK, resources=compiled[-1]), True)
        return result

    context.stage("compile")
    try:
        with visiting(None):
            bench.run(steered(bench.workload.function, visit), bench.arguments.fresh())
    except Exception:
        if not found:
            raise
    yield from found.values()


def _stop_launching(arch: str, compiled: list[Resources]) -> None:
    hooks.backend("triton").compile_only(arch, compiled.append)
