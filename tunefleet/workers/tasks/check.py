"""``tunefleet check`` in the child: each kernel once, on the device, in an interpreter, or compiled only."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.backends.registry import BACKENDS
from tunefleet.model import Outcome, Resources, Status
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.runner import Subject, TrialRunner, direct_call
from tunefleet.workers.replay.shipping import is_recorded
from tunefleet.workers.tasks.discover import discover
from tunefleet.workers.tasks.find_kernels import allowed_configs


def check(runner: TrialRunner, task: p.Check) -> Iterator[p.Checked]:
    runner.context.checking_only = True
    if task.arch:
        return _compile_only(runner, task, task.arch)
    return _run_once(runner, task)


def _run_once(runner: TrialRunner, task: p.Check) -> Iterator[p.Checked]:
    discovered = discover(runner, p.Discover(task.case))
    pinned_case = discovered.pinned_case
    prepared = runner.prepared(pinned_case)
    for kernel_key, reason in discovered.skipped.items():
        runner.context.note(f"{kernel_key.kernel} is skipped: {reason}")
    for kernel in discovered.kernels:
        config = pinned_case.pins.get(kernel.kernel_key)
        if config is None:  # A tunable that has a reference is discovered without being run, so it has no pin.
            config = next(runner.spaces.first_configs(direct_call(prepared), kernel.kernel_key))
        outcome = runner.check(prepared, Subject(discovered.pinned_for(kernel), kernel.kernel_key), config)
        yield p.Checked(
            kernel.kernel_key,
            configs=kernel.space.size,
            config=config,
            outcome=outcome,
            verified=discovered.basis.verified,
        )


def _compile_only(runner: TrialRunner, task: p.Check, arch: str) -> Iterator[p.Checked]:
    """No kernel runs, so the results are garbage and are not compared."""
    context = runner.context
    context.case = task.case
    compiled: list[Resources] = []
    found: dict[p.KernelKey, p.Checked] = {}
    # The workload is imported before the compilers pretend to have a GPU. A library that saw one at import would go
    # on to ask torch about it, and fail.
    prepared = runner.prepare(p.PinnedCase(task.case, replay=p.Replay() if is_recorded(task.case.workload) else None))
    for name, backend in BACKENDS.items():
        if backend.compiles_without_device:
            when_imported(name, functools.partial(backend.compile_only, arch, compiled.append))

    def visit(call: KernelCall, kernel_key: p.KernelKey) -> Any:
        size = allowed_configs(runner, call, kernel_key).space.size
        config = next(runner.spaces.first_configs(call, kernel_key))
        checked = functools.partial(p.Checked, kernel_key, configs=size, config=config, verified=True)
        compiled.clear()
        try:
            result = call.run(config)
        except Exception as error:
            found[kernel_key] = checked(outcome=runner.failure(error))
            raise
        if compiled:
            found[kernel_key] = checked(outcome=Outcome(Status.OK, resources=compiled[-1]))
        return result

    context.stage("compile")
    try:
        prepared.run(Operation(prepared.workload.function, visit), prepared.arguments.fresh())
    except Exception:
        if not found:  # Otherwise it is a kernel's failure, or host code that has tripped over the garbage.
            raise
    yield from found.values()
