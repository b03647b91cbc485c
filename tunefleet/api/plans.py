"""What a job would do, and what that is likely to cost."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunefleet.db import trials
from tunefleet.db.database import Database
from tunefleet.model import Key, Record, Target
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.target import TargetState

# For a kernel that the store knows nothing of: a trial's time on the device, and its compile.
_ASSUMED_S = (0.03, 1.0)
_FINAL_TRIALS, _CHECK_TRIALS = 20, 10  # A final costs about as much as this many trials.


@dataclass(frozen=True)
class Planned(Record):
    """For one kernel, key and target."""

    kernel: str
    key: Key
    target: Target
    cases: int
    configs: int | None  # None: the search has finished
    stored: int
    to_measure: int
    estimated_s: float  # device_s and compile_s together
    action: str  # nothing, check, resume, search, or "search again" for a key that had a winner
    device_s: float
    compile_s: float  # of one core, were no compile shared with another shape
    assumed: bool  # the store has no trial of this kernel to go by


def _action(study: Study) -> str:
    if study.strategy is None:
        return "nothing" if study.phase is Phase.CLOSED else "check"
    return "resume" if study.reused else "search again" if study.previous else "search"


def plan_of(studies: Sequence[Study], database: Database) -> list[Planned]:
    costs = functools.cache(lambda kernel: database.read(lambda c: trials.mean_costs(c, kernel), None))
    plan = []
    for study in studies:
        kernel_key, action, to_measure = study.kernel_key, _action(study), study.expected
        trial_s, build_s = costs(kernel_key.kernel) or _ASSUMED_S
        final = {"nothing": 0, "check": _CHECK_TRIALS}.get(action, _FINAL_TRIALS)
        device_s, compile_s = (to_measure + final * len(study.heats)) * trial_s, to_measure * build_s
        plan.append(
            Planned(
                kernel_key.kernel,
                kernel_key.key,
                study.heats[0].search.target,
                len(study.heats),
                study.space.size if study.strategy else None,
                study.reused,
                to_measure,
                device_s + compile_s,
                action,
                device_s,
                compile_s,
                assumed=costs(kernel_key.kernel) is None,
            )
        )
    return plan


def wall_time_s(plan: Sequence[Planned], lanes: Mapping[Target, TargetState]) -> float:
    """Devices and cores work side by side, and so do targets."""
    times = [0.0]
    for target, lane in lanes.items():
        own = [item for item in plan if item.target == target]
        times.append(sum(item.device_s for item in own) / max(len(lane.devices), 1))
        times.append(sum(item.compile_s for item in own) / max(len(lane.compilers), 1))
    return max(times)
