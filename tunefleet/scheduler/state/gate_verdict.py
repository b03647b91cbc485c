"""How a gate's reading of a final differs from a night's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tunefleet.findings import Finding
from tunefleet.model import Winner
from tunefleet.scheduler.state import finalists
from tunefleet.scheduler.state.case_search import CaseSearch
from tunefleet.scheduler.state.study_plan import StudyPlan
from tunefleet.workers import protocol as p


def winner_of(
    plan: StudyPlan, searches: Sequence[CaseSearch], decided: p.Decided, *, signature: str | None
) -> tuple[Winner, Finding | None]:
    """Only the controls can excuse a slowdown, or a pull request would pass whenever another gate had the card open.

    An alarm on a device that was slow or disturbed gets no signature, so that a retry measures again.
    """
    calm_rounds = tuple(dataclasses.replace(round_, disturbances=()) for round_ in decided.rounds)
    calm = dataclasses.replace(decided, rounds=calm_rounds)
    winner, alarm = finalists.winner_of(plan, searches, calm, signature=signature)
    was_disturbed = any(round_.disturbances for round_ in decided.rounds)
    if alarm is not None and (was_disturbed or alarm.kind != "regression"):
        winner = dataclasses.replace(winner, signature=None)
    return winner, alarm
