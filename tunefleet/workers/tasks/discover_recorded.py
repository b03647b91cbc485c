"""Describes a recording's kernels and samples for the driver, on the device that they will be tuned on."""

from __future__ import annotations

import dataclasses

from tunefleet.errors import BadInput, NotTunable
from tunefleet.model import Basis, Config, Fields, digest, plain
from tunefleet.workers import protocol as p
from tunefleet.workers.accuracy.compare import COMPARISON_VERSION
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.recorded_case import RecordedCase
from tunefleet.workers.execution.runner import TrialRunner
from tunefleet.workers.replay.kernels import inputs_digest
from tunefleet.workers.replay.tensors import SCALED_DOWN_TO, has_large_floats
from tunefleet.workers.tasks.find_kernels import KernelFinder

_NOT_FINITE = "its own output is not finite when its float inputs are rebuilt from their distribution"
_USE_VALUES = "Record with --values to keep the real ones."
_CHANGED = (
    "its code has changed since it was recorded, or differs on this device. Today's code is tuned on the recorded "
    "arguments: record again if the way that it is launched has changed too"
)


def signature(runner: TrialRunner, task: p.Inspect) -> p.Signature:
    runner.context.case = task.case
    with runner.context.staged("import"):
        kernel = loading.load_recorded_kernel(runner.context, task.case.workload)
    return p.Signature(
        workload=task.case.workload,
        parameters=("call", "shape"),
        required=frozenset(["call", "shape"]),
        fractional=frozenset(),
        open_ended=False,
        kernels=frozenset([kernel.name]),
    )


def discover(runner: TrialRunner, task: p.Discover) -> p.Discovered:
    """The case has one kernel. Any that it calls in turn keep their first configs, and have samples of their own."""
    context = runner.context
    context.case = task.case
    context.config = None
    pinned_case = p.PinnedCase(
        task.case, scope=p.Scope.OPERATION, reference=p.Reference.PINS, sources=task.sources, replay=p.Replay()
    )
    first = runner.prepare(pinned_case)
    assert isinstance(first, RecordedCase)
    places = {tensor["place"] for tensor in first.sample["tensors"]}
    if "cpu" in places and "device" not in places and context.device.torch_device != "cpu":
        raise NotTunable(
            "its tensors are on the CPU, so a winner for this device would never be served: add --arch cpu"
        )
    finder = KernelFinder(runner, task, first)
    _find_first_config(finder, first)
    kernel_key = next((each for each, call in finder.calls.items() if call.owner is first.kernel.owner), None)
    if kernel_key is None:
        raise BadInput("replaying it calls no kernel that has a config to choose")
    call = finder.calls[kernel_key]
    scope = p.Scope.OPERATION if call.returns_kernel else p.Scope.CALLS
    pins = {each: Config(plain(config)) for each, config in finder.pins.items()}
    pinned_case = _with_finite_outputs(runner, dataclasses.replace(pinned_case, pins=pins, scope=scope))
    _require_repeatable(runner, pinned_case)

    assert pinned_case.replay is not None
    caveats = [_CHANGED] if first.kernel.has_changed(call) or first.kernel.predates_edit(first.sample) else []
    if pinned_case.replay.scaled_down:
        caveats.append(f"{_NOT_FINITE}, so it is tuned with them scaled to within ±{SCALED_DOWN_TO:g}. {_USE_VALUES}")
    if first.sample["uniform_inputs"] and _prepared(runner, pinned_case).gives_only_zeros():
        caveats.append("it gives only zeros, as in a warm-up, so a wrong config could pass: record it on real inputs")
    inner = sorted(info.fingerprint for each, info in finder.infos.items() if each != kernel_key)
    basis = Basis(
        params=task.case.params,
        inputs=inputs_digest(first.sample),
        function=digest(inner) if inner else "",
        reference=None,
        tolerance=Fields(version=COMPARISON_VERSION, against=digest(sorted(each.text for each in pins.values()))),
    )
    info = dataclasses.replace(finder.infos[kernel_key], fingerprint=first.kernel.fingerprint(call), scope=scope)
    info = dataclasses.replace(info, factory="")  # The factory may have been edited since it made what was recorded.
    return p.Discovered(pinned_case, kernels=(info,), basis=basis, caveats=tuple(caveats))


def _find_first_config(finder: KernelFinder, prepared: RecordedCase) -> None:
    """The call ran when it was recorded. So if the code is the same, a failure now is due to the rebuilt inputs."""
    try:
        finder.run()
    except BadInput as error:
        _, found, cause = str(error).partition("first configs: ")
        if not found:
            raise
        calls = [call for call in finder.calls.values() if call.owner is prepared.kernel.owner]
        if prepared.sample["with_values"] or any(map(prepared.kernel.has_changed, calls)):
            raise BadInput(f"each of its first configs fails: {cause}") from None
        raise NotTunable(
            f"each of its first configs fails on the rebuilt inputs. {_USE_VALUES} The cause: {cause}"
        ) from None


def _prepared(runner: TrialRunner, pinned_case: p.PinnedCase) -> RecordedCase:
    prepared = runner.prepared(pinned_case)
    assert isinstance(prepared, RecordedCase)
    return prepared


def _with_finite_outputs(runner: TrialRunner, pinned_case: p.PinnedCase) -> p.PinnedCase:
    """Floats that are drawn one by one lose their order, so a difference that was never positive may now overflow."""
    runner.forget(pinned_case.case)
    prepared = _prepared(runner, pinned_case)
    if not prepared.gives_anything():
        raise NotTunable("it returns nothing and changes none of its tensors, so there is nothing to compare")
    if prepared.sample["with_values"] or prepared.gives_finite_values():
        return pinned_case
    runner.forget(pinned_case.case)
    if has_large_floats(prepared.sample):
        scaled_down = dataclasses.replace(pinned_case, replay=p.Replay(scaled_down=True))
        if _prepared(runner, scaled_down).gives_finite_values():
            return scaled_down
    raise NotTunable(f"{_NOT_FINITE}. {_USE_VALUES}")


def _require_repeatable(runner: TrialRunner, pinned_case: p.PinnedCase) -> None:
    prepared = _prepared(runner, pinned_case)
    runner.context.stage("validate")
    problem = prepared.check(runner.operation(prepared, pinned_case, pinned_case.pins)).problem
    if problem is not None:
        raise NotTunable(
            f"its own config does not pass a comparison with itself, so no other can be checked: {problem}"
        )
