"""Describes a workload and its cases for the driver, on the device that they will be tuned on."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterable

from tunefleet.backends import registry
from tunefleet.errors import BadInput
from tunefleet.model import Basis, Config, Fields, digest, plain
from tunefleet.naming.kernels import names_of
from tunefleet.runtime.fingerprint import Walk, first_fingerprint
from tunefleet.runtime.tunable import Tunable, TunableCall
from tunefleet.runtime.workload import Workload
from tunefleet.workers import protocol as p
from tunefleet.workers.accuracy.compare import COMPARISON_VERSION
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.parameters import call_with, parameters_of
from tunefleet.workers.execution.pinning import kernel_key_of
from tunefleet.workers.execution.prepared_case import PreparedCase
from tunefleet.workers.execution.runner import TrialRunner, direct_call
from tunefleet.workers.replay.shipping import is_recorded
from tunefleet.workers.tasks.find_kernels import KernelFinder, kernel_info, prefetch

_CALLED_ONCE = (
    "it runs on the first call only, so its result or its compiled kernel is cached. "
    "To tune it, write a workload that calls it every time."
)


def _is_fractional(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, float) or parameter.annotation in (float, "float")


def signature(runner: TrialRunner, task: p.Inspect) -> p.Signature:
    if is_recorded(task.case.workload):
        from tunefleet.workers.tasks import discover_recorded

        return discover_recorded.signature(runner, task)
    runner.context.case = task.case
    with runner.context.staged("import"):
        workload = loading.load_workload(task.case.workload)
        reached = Walk(workload.function).reached if task.kernels else []
    parameters, open_ended = parameters_of(workload)
    without_default = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return p.Signature(
        workload=task.case.workload,
        parameters=tuple(parameters),
        required=frozenset(without_default - workload.grid.keys()),
        fractional=frozenset(name for name, parameter in parameters.items() if _is_fractional(parameter)),
        open_ended=open_ended,
        kernels=frozenset(name for each in reached for name in names_of(each)),
        grid={name: plain(list(values)) for name, values in workload.grid.items()},
    )


@functools.cache
def _looks_direct(workload: Workload) -> bool:
    """Whether the workload's function is a tunable whose code mentions no other kernel that has a config."""
    if not isinstance(workload.function, Tunable):
        return False
    reached = Walk(workload.function.function).reached
    return not any(isinstance(other, Tunable) or hasattr(other, "configs") for other in reached)


def _basis_of(workload: Workload) -> Basis:
    """Without the case's parameters. It is taken before any of the code runs, since running may change what it sees."""
    tolerance = Fields(
        rtol=workload.rtol,
        atol=workload.atol,
        check=None if workload.check is None else first_fingerprint(workload.check),
        backward=workload.backward,
        version=COMPARISON_VERSION,
    )
    return Basis(
        params=Fields(),
        inputs=first_fingerprint(workload.build),
        function="" if _looks_direct(workload) else first_fingerprint(workload.function),
        reference=None if workload.reference is None else first_fingerprint(workload.reference),
        tolerance=tolerance,
    )


def discover(runner: TrialRunner, task: p.Discover) -> p.Discovered:
    if is_recorded(task.case.workload):
        from tunefleet.workers.tasks import discover_recorded

        return discover_recorded.discover(runner, task)
    context = runner.context
    context.case = task.case
    context.config = None
    with context.importing(task.case.workload):
        workload = loading.load_workload(task.case.workload)
    basis = _basis_of(workload)
    direct = _looks_direct(workload)
    pinned_case = p.PinnedCase(task.case, scope=p.Scope.DIRECT if direct else p.Scope.OPERATION, sources=task.sources)
    prepared = runner.prepare(pinned_case)
    basis = dataclasses.replace(basis, params=Fields(plain(prepared.params)))

    discovered = p.Discovered(pinned_case, kernels=_tunable_itself(runner, task, prepared), basis=basis)
    if workload.reference is not None:
        prepared.expected()
    if not direct or workload.reference is None:
        discovered = _by_running(KernelFinder(runner, task, prepared), discovered)
    if workload.reference is not None:  # Otherwise what it is compared with depends on the pins, which it lacks.
        runner.keep(task.case, prepared)
    return dataclasses.replace(discovered, flops=_amount(prepared, "flops"), bytes=_amount(prepared, "bytes"))


def _tunable_itself(runner: TrialRunner, task: p.Discover, prepared: PreparedCase) -> tuple[p.KernelInfo, ...]:
    """The one kernel of a workload whose function is a tunable that calls no other. Else nothing."""
    workload = prepared.workload
    if not isinstance(workload.function, Tunable):
        return ()
    call = direct_call(prepared)
    with loading.blaming(f"{call.kernel} can't take the arguments that {workload.name} builds"):
        kernel_key = kernel_key_of(call)
    if not _looks_direct(workload):
        return ()
    info = kernel_info(runner, call, kernel_key)
    # After a child has died in discovery, the prefetch may have been the cause.
    if registry.imported() and not task.skip and info.space.size <= task.prefetch:
        with runner.context.staged("plan"):
            prefetch(runner, TunableCall(workload.function, *prepared.arguments.fresh()), list(info.space))
    return (info,)


def _by_running(finder: KernelFinder, so_far: p.Discovered) -> p.Discovered:
    """Adds the kernels that a run of the workload calls, and their pins."""
    finder.run()
    case = so_far.pinned_case.case
    if not finder.pins:
        hint = "Decorate a function with @tunefleet.tunable, or name a Triton kernel in tunefleet.override."
        raise BadInput(f"{case} calls no kernel that has a config. {hint}")
    skipped = dict.fromkeys(finder.called_once, _CALLED_ONCE)
    if len(skipped) == len(finder.pins):
        raise BadInput(f"{case} can't be tuned: {next(iter(skipped)).kernel} {_CALLED_ONCE.removeprefix('it ')}")
    direct = so_far.pinned_case.direct and len(finder.pins) == 1
    pins = {kernel_key: Config(plain(config)) for kernel_key, config in finder.pins.items()}
    pinned_case = dataclasses.replace(
        so_far.pinned_case, pins=pins, scope=p.Scope.DIRECT if direct else p.Scope.OPERATION
    )
    kernels = []
    for kernel_key in pins:
        if kernel_key in skipped:
            continue
        timed_alone = not direct and not finder.calls[kernel_key].affects_other_code()
        scope = p.Scope.CALLS if timed_alone else pinned_case.scope
        kernels.append(dataclasses.replace(finder.infos[kernel_key], scope=scope, calls=finder.counts[kernel_key] or 1))
    discovered = dataclasses.replace(so_far, pinned_case=pinned_case, kernels=tuple(kernels), skipped=skipped)
    if so_far.basis.reference is None:
        return _with_substitute_reference(discovered, finder)
    return discovered


def _with_substitute_reference(discovered: p.Discovered, finder: KernelFinder) -> p.Discovered:
    """A workload with no reference is compared with its kernels' own, if all have one, and else with its pins."""
    pinned_case, basis = discovered.pinned_case, discovered.basis
    # Whether a skipped kernel was met depends on what ran earlier in this process, so those are left out.
    tuned = [kernel.kernel_key for kernel in discovered.kernels]
    found = (finder.calls[kernel_key].reference() for kernel_key in tuned)
    references = [reference for reference in found if reference is not None]
    if len(references) == len(tuned):
        limits = (_loosest(each.rtol for each in references), _loosest(each.atol for each in references))
        pinned_case = dataclasses.replace(pinned_case, reference=p.Reference.KERNELS, tolerance=limits)
        fingerprint = first_fingerprint(*(each.function for each in references))
        basis = dataclasses.replace(basis, reference=fingerprint, tolerance=Fields(basis.tolerance, own=list(limits)))
    else:
        pinned_case = dataclasses.replace(pinned_case, reference=p.Reference.PINS)
        against = digest(sorted(pinned_case.pins[kernel_key].text for kernel_key in tuned))
        basis = dataclasses.replace(basis, tolerance=Fields(basis.tolerance, against=against))
    return dataclasses.replace(discovered, pinned_case=pinned_case, basis=basis)


def _loosest(limits: Iterable[float | None]) -> float | None:
    return max((limit for limit in limits if limit), default=None)


def _amount(prepared: PreparedCase, name: str) -> float | None:
    """The workload's ``flops`` or ``bytes`` for this case."""
    function = getattr(prepared.workload, name)
    if function is None:
        return None
    with loading.blaming(f"the {name} function of {prepared.workload.name} failed"):
        return float(call_with(function, prepared.params))
