"""Which study's strategy to ask for configs next, and when a search has run out of them."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode

STUDIES_AT_ONCE = 32  # few enough for a device's process to keep the inputs of them all
_FAILURES_AT_TOP_PRIORITY = 64  # A study with no valid config goes before all others until this many have failed.
_LEAST_TRIAL_S = 0.02
# The classes of study under a budget, the most urgent first. The second has stored results to check again: either just
# its winner (a recheck), or the finalists of an unfinished search (its revalidations).
_NO_ANSWER_YET, _TO_RECHECK, _IMPROVING, _KEEPS_FAILING = range(4)


@dataclass
class _Family:
    """Studies whose strategies learn from each other, and so end their searches together."""

    members: list[Study] = field(default_factory=list)
    active: set[Study] = field(default_factory=set)  # those that are to be asked, or that wait for trials
    asked_when_last_idle: int | None = None  # how many configs they had proposed when the whole family was last idle


class AskOrder:
    """A priority queue of the studies that may have more to propose. Its ``TargetState`` changes it.

    A study leaves the queue when it is asked, and comes back when it is woken.
    """

    def __init__(self, budgeted: bool) -> None:
        self._budgeted = budgeted
        self._heap: list[tuple[tuple[float, ...], int, Study]] = []
        self._queued: set[Study] = set()
        self._position: dict[Study, int] = {}  # in the job's own order
        self._family_of: dict[Study, _Family] = {}
        self._to_revalidate: set[Study] = set()  # Their revalidations have yet to be queued.

    def __contains__(self, study: Study) -> bool:
        return study in self._queued

    def __len__(self) -> int:
        return len(self._heap)

    def start(self, studies: Sequence[Study]) -> None:
        families: dict[object, _Family] = {}
        for position, study in enumerate(studies):
            if study.phase is not Phase.SEARCH:
                continue
            self._position[study] = position
            self._family_of[study] = families.setdefault(study.family, _Family())
            self._family_of[study].members.append(study)
            if study.revalidations:
                self._to_revalidate.add(study)
            self.wake(study)

    def priority(self, study: Study) -> tuple[float, ...]:
        """The lowest goes first."""
        effort = study.effort
        if not self._budgeted:  # In groups, in the job's order; within a group, the least asked first.
            return self._position[study] // STUDIES_AT_ONCE, effort.asked
        if study.plan.mode is StudyMode.RECHECK:
            return (_TO_RECHECK,)
        if study.best is None:
            return (_NO_ANSWER_YET if effort.failed < _FAILURES_AT_TOP_PRIORITY else _KEEPS_FAILING), effort.asked
        if study in self._to_revalidate:
            return (_TO_RECHECK,)
        # The expected gain for a second of device time. The chance that a trial is a new best falls as one over the
        # trials so far, and so does the size of the gain. The trials since the last new best count twice.
        tried = study.configs_tried + effort.measured - effort.measured_at_best
        cost_s = max(effort.spent_s / max(effort.measured, 1), _LEAST_TRIAL_S)
        best_us, _ = study.best
        return _IMPROVING, -study.plan.weight * best_us / (tried**2 * cost_s)

    def wake(self, study: Study) -> None:
        """Something has changed, so the study's strategy may have more to propose, or be done."""
        if study.phase is Phase.SEARCH and study not in self._queued:
            self._queued.add(study)
            self._family_of[study].active.add(study)
            heapq.heappush(self._heap, (self.priority(study), self._position[study], study))

    def pop(self) -> Study:
        _, _, study = heapq.heappop(self._heap)
        self._queued.remove(study)
        return study

    def awaits_revalidation(self, study: Study) -> bool:
        return study in self._to_revalidate

    def mark_revalidations_queued(self, study: Study) -> None:
        self._to_revalidate.remove(study)

    def mark_idle(self, study: Study) -> list[Study]:
        """The study has nothing to propose and waits for nothing. Returns those whose searches are thereby over."""
        family = self._family_of[study]
        family.active.discard(study)
        if family.active:
            return []
        members = [member for member in family.members if member.phase is Phase.SEARCH]
        asked = sum(member.effort.asked for member in members)
        has_learnt_more = family.asked_when_last_idle != asked
        family.asked_when_last_idle = asked
        if len(members) > 1 and has_learnt_more:
            # What one has learnt since another fell idle may give that other more to try.
            for member in members:
                self.wake(member)
            return []
        return members

    def active_relatives(self, study: Study) -> frozenset[Study]:
        """The members of the study's family, itself included, that keep its search from ending."""
        return frozenset(self._family_of[study].active)
