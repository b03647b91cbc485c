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
from tunefleet.workers.execution.pinning import steered, visiting
from tunefleet.workers.execution.runner import TrialRunner
from tunefleet.workers.tasks.discover import allowed_configs, describe


def check(runner: TrialRunner, task: p.Check) -> Iterator[p.Checked]:
    runner.context.interpreting = True
    return _compile_only(runner, task, task.arch) if task.arch else _run_once(runner, task)


def _run_once(runner: TrialRunner, task: p.Check) -> Iterator[p.Checked]:
    described = describe(runner, p.Discover(task.case))
    pinned_case = described.pinned_case
    bench = runner.bench(pinned_case)
    for info in described.kernels:
        config = pinned_case.pins.get(info.kernel_key)
        if config is None:
            call = TunableCall(bench.workload.function, *bench.arguments.original)  # type: ignore[arg-type]
            config = next(runner.spaces.starters(call, info.kernel_key))
        outcome = runner.check(bench, pinned_case, info.kernel_key, config)
        yield p.Checked(info.kernel_key, info.space.size, config, outcome, described.basis.verified)


def _compile_only(runner: TrialRunner, task: p.Check, arch: str) -> Iterator[p.Checked]:
    """No kernel runs, so the results are garbage and are not compared."""
    context = runner.context
    context.case = task.case
    compiled: list[Resources] = []
    found: dict[p.KernelKey, p.Checked] = {}
    # Imported first: a library that saw a GPU driver would go on to ask torch about the card.
    bench = runner.new_bench(p.PinnedCase(task.case))
    hooks.when_imported("triton", functools.partial(_stop_launching, arch, compiled))

    def visit(call: KernelCall, kernel_key: p.KernelKey) -> Any:
        size = allowed_configs(runner, call, kernel_key).size
        config: Config = next(runner.spaces.starters(call, kernel_key))
        compiled.clear()
        try:
            result = call.run(config)
        except Exception as error:
            found[kernel_key] = p.Checked(kernel_key, size, config, runner.failure(error), True)
            raise
        if compiled:
            found[kernel_key] = p.Checked(kernel_key, size, config, Outcome(Status.OK, resources=compiled[-1]), True)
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
