"""How many devices and compile workers a job could keep busy just now. A pool on a shared cluster takes no more."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tunefleet.scheduler.state.target import Stage, TargetState
from tunefleet.scheduler.state.workers import Workers

_READY_FOR_A_DEVICE = 4  # trials or other tasks, for one more device to have something to do
_WORK_FOR_A_DEVICE_S = 10.0  # Setting one up takes seconds, so less work than this does not pay for it.
_USUAL_TASK_S = 0.1  # until some have been timed


def devices_for(state: TargetState, workers: Workers, trials_left: int) -> int:
    """At least one, until the target is finished."""
    if state.finished:
        return 0
    busy = sum(name in workers.assignments for name in state.devices)
    if busy < len(state.devices):
        return max(busy, 1)
    if state.stage is Stage.TUNING:
        ready = state.new_trials.size + state.retries.size + _READY_FOR_A_DEVICE * len(state.finals)
        trial_s = state.costs.trials_s / state.costs.trials if state.costs.trials else _USUAL_TASK_S
        work_s = trials_left * trial_s + state.finals_need_s() * max(busy, 1)
    else:
        ready = len(state.discovery.queue)
        work_s = ready * _USUAL_TASK_S
    useful = min(busy + math.ceil(ready / _READY_FOR_A_DEVICE), math.ceil(work_s / _WORK_FOR_A_DEVICE_S))
    return max(busy, useful, 1)


def compile_workers_for(states: Iterable[TargetState]) -> int:
    return sum(
        math.ceil((len(state.compiles.running) + state.compiles.queued) / state.compiles.group_size) for state in states
    )
