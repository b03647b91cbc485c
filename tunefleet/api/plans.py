"""What a job would do, and what that is likely to cost."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunefleet.db import trials
from tunefleet.db.database import Database
from tunefleet.model import Key, Record, Target
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode
from tunefleet.scheduler.state.target import TargetState

# For a kernel that the store knows nothing of.
_ASSUMED_TRIAL_S = 0.03
_ASSUMED_COMPILE_S = 1.0
# On each case, a final costs about as much as this many trials.
_TRIALS_IN_A_FINAL = 20
_TRIALS_IN_A_RECHECK = 10


@dataclass(frozen=True)
class Planned(Record):
    """What a job would do for one kernel, key and target."""

    kernel: str
    key: Key
    target: Target
    cases: int
    configs: int | None  # None: the search has finished
    stored: int  # trials that it would reuse
    to_measure: int  # trials that it would run
    estimated_s: float  # device_s and compile_s together
    action: str  # nothing, check, resume, search, or "search again" for a key that had a winner
    device_s: float
    compile_s: float  # of one core, were no compile shared with another shape
    assumed: bool  # the store has no trial of this kernel to go by
    reason: str = ""  # why a key that has had a winner is searched again


def _action(study: Study) -> str:
    if study.phase is Phase.CLOSED:
        return "nothing"
    if study.plan.mode is StudyMode.RECHECK:
        return "check"
    if study.plan.reused:
        return "resume"
    return "search" if study.plan.previous is None else "search again"


def _final_in_trials(study: Study) -> int:
    """What the study's final would cost, as a number of trials."""
    if study.phase is Phase.CLOSED:
        return 0
    per_case = _TRIALS_IN_A_RECHECK if study.plan.mode is StudyMode.RECHECK else _TRIALS_IN_A_FINAL
    return per_case * len(study.searches)


def plan_of(studies: Sequence[Study], database: Database) -> list[Planned]:
    @functools.cache
    def stored_costs_s(kernel: str) -> tuple[float, float] | None:
        return database.read(lambda connection: trials.mean_costs(connection, kernel), None)

    plan = []
    for study in studies:
        kernel_key = study.plan.kernel_key
        costs_s = stored_costs_s(kernel_key.kernel)
        trial_s, build_s = costs_s or (_ASSUMED_TRIAL_S, _ASSUMED_COMPILE_S)
        to_measure = study.expected_trials
        device_s = (to_measure + _final_in_trials(study)) * trial_s
        compile_s = to_measure * build_s
        plan.append(
            Planned(
                kernel=kernel_key.kernel,
                key=kernel_key.key,
                target=study.target,
                cases=len(study.searches),
                configs=study.plan.space.size if study.is_searching else None,
                stored=study.plan.reused,
                to_measure=to_measure,
                estimated_s=device_s + compile_s,
                action=_action(study),
                device_s=device_s,
                compile_s=compile_s,
                assumed=costs_s is None,
                reason=study.plan.why_searched,
            )
        )
    return plan


def wall_time_s(plan: Sequence[Planned], targets: Mapping[Target, TargetState]) -> float:
    """How long the plan would take. Devices and compile workers run side by side, and so do targets."""
    times_s = [0.0]
    for target, state in targets.items():
        own = [item for item in plan if item.target == target]
        times_s.append(sum(item.device_s for item in own) / max(len(state.devices), 1))
        times_s.append(sum(item.compile_s for item in own) / max(len(state.compilers), 1))
    return max(times_s)
