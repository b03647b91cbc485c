"""The last step for a workload of several kernels: its winners, each tuned alone, are checked and timed together."""

from __future__ import annotations

from typing import Any

from tunefleet.model import Timing
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.prepared_case import PreparedCase
from tunefleet.workers.execution.runner import TrialRunner
from tunefleet.workers.select_winner import clearly_slower
from tunefleet.workers.timing.rounds import BASELINE, control_watches, repeat_if_slow, take_round
from tunefleet.workers.timing.sampling import interleave

_CHECKS = 8


def _problem_with(runner: TrialRunner, prepared: PreparedCase, operation: Operation) -> str | None:
    try:
        for count in range(_CHECKS):
            runner.context.stage("validate")
            if problem := prepared.check(operation, poison_variant=count).problem:
                return problem
    except Exception as error:
        outcome = runner.failure(error)
        if runner.last_error_may_be_workers:  # It says nothing about the winners.
            raise
        return outcome.message
    return None


def _runs(runner: TrialRunner, prepared: PreparedCase, operation: Operation) -> bool:
    """What is timed only for comparison may fail without harm, unless it takes the device with it."""
    try:
        prepared.run(operation, prepared.arguments.fresh())
    except Exception:
        if runner.context.device_lost():
            raise
        return False
    return True


def confirm(runner: TrialRunner, task: p.Confirm) -> p.Confirmed:
    context, pinned_case = runner.context, task.pinned_case
    with context.exclusive():
        prepared = runner.prepared(pinned_case)
        prepared.expected()
        context.config = None
        winners = {**pinned_case.pins, **task.winners}
        tuned = runner.operation(prepared, pinned_case, winners)
        problem = _problem_with(runner, prepared, tuned)
        if problem is not None:
            return p.Confirmed(problem)

        comparisons = {}
        if prepared.workload.baseline is not None:
            comparisons[BASELINE] = Operation(prepared.workload.baseline)
        if task.defaults:
            comparisons["default"] = runner.operation(prepared, pinned_case, {**winners, **task.defaults})
        watches = {"tuned": runner.operation_watch(prepared, tuned)}
        for name, operation in comparisons.items():
            if _runs(runner, prepared, operation):
                watches[name] = runner.operation_watch(prepared, operation)
        controls = control_watches(context.device)

        def take_times() -> dict[Any, Timing]:
            timer = runner.timer_for(pinned_case)
            return interleave(watches | controls, timer, lambda name: context.stage("time"), tuple(controls))

        def new_round() -> p.Round:
            return take_round(context.device, take_times)

        round_ = new_round()
        # Each winner was no slower than its default with the other kernels pinned, but together they may be.
        defaults_are_faster = (
            "default" in round_.timings
            and any(
                winners[kernel_key] != default for kernel_key, default in task.defaults.items() if kernel_key in winners
            )
            and clearly_slower("tuned", "default", [round_.timings])
            and clearly_slower("tuned", "default", [new_round().timings])
            and _problem_with(runner, prepared, comparisons["default"]) is None
        )
        round_ = repeat_if_slow(round_, "tuned", alarm_us=task.alarm_us, again=new_round)
    return p.Confirmed(
        None,
        tuned=round_.timings["tuned"],
        default=round_.timings.get("default"),
        baseline=round_.baseline,
        defaults_are_faster=defaults_are_faster,
        controls_us=round_.controls_us,
        disturbances=round_.disturbances,
        card=context.device.card,
    )
