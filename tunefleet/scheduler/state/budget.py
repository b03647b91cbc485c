"""Keeps one target's work inside the job's budget."""

from __future__ import annotations

import collections

from tunefleet.model import Case, Status
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.target import LEAST_FINAL_S, TargetState
from tunefleet.workers import protocol as p

_INTAKE_SHARE = 0.5  # of the time that is left once the first case has been described
_WAITED_SHARE = {p.Inspect: 0.4, p.Discover: 0.25}  # that a sweep waits for one import, and for one case's set-up
_HOPELESS_SHARE = 0.1  # that a workload may spend on cases with no valid config, while others wait
_FEWEST_REHEARSALS, _MOST_REHEARSALS = 3, 8
_REHEARSE_AT = 8.0  # times the finals' estimated length
_LAST_SHARE = 0.25  # With no more than this left, a guess has to do.


class Budget:
    def __init__(self, lane: TargetState, total_s: float, strict: bool) -> None:
        """Unless ``strict``, finals that are due at the deadline are still held."""
        self._lane, self._total_s, self._strict = lane, total_s, strict
        self._intake_ends_s = total_s
        self._unanswered = lane.intake.unanswered
        self._expired = False
        self._wasted_s: dict[str, float] = collections.defaultdict(float)

    def keep(self, now_s: float) -> None:
        lane, left_s = self._lane, self._total_s - now_s
        if not lane.opened:
            if lane.intake.described:
                self._intake_ends_s = min(self._intake_ends_s, now_s + _INTAKE_SHARE * left_s)
            # Not while one case holds the rest up, as it may yet be given up for that.
            if now_s >= self._intake_ends_s and (left_s <= 0 or self._unanswered != lane.intake.unanswered):
                while dropped := lane.intake.drop(lambda case: True):
                    lane.intake.mistakes += map(self._late, dropped)
            self._unanswered = lane.intake.unanswered
        elif left_s <= 0:
            self._expire()
        else:
            self._wind_down(left_s)

    @staticmethod
    def _late(case: Case) -> p.WorkloadError:
        return p.WorkloadError(case, f"{case}: the budget ended first", 1)

    def _expire(self) -> None:
        lane = self._lane
        for study in lane.studies if not self._expired else ():
            if self._strict:
                lane.abandon(study, None)
            elif study.phase is Phase.SEARCH:
                lane.stop(study)
        self._expired = True

    def _wind_down(self, left_s: float) -> None:
        """Searches end one by one while the finals need all that is left, so a poor estimate corrects itself."""
        lane, need_s = self._lane, self._lane.finals_need_s()
        # No search is ended on a guess. Some finals are rehearsed first, and more while there is time to spare.
        wanted = _MOST_REHEARSALS if left_s > max(self._total_s / 2, need_s / 3) else _FEWEST_REHEARSALS
        held = len(lane.final_times_s) + len(lane.check_times_s)
        least_s = LEAST_FINAL_S * lane.unclosed / max(1, len(lane.devices))
        unsure = held < min(wanted, lane.unclosed // 2) and left_s > max(_LAST_SHARE * self._total_s, least_s)
        if unsure and left_s <= _REHEARSE_AT * need_s and not lane.rehearsing:
            answered = [c for c in lane.studies if c.phase is Phase.SEARCH and c.best]
            lane.rehearsal = answered[held * len(answered) // wanted] if answered else None
        lane.closing = left_s <= need_s and not unsure
        for _ in range(len(lane.devices) - len(lane.finals) if lane.closing else 0):
            searches = [c for c in lane.studies if c.phase is Phase.SEARCH and c.strategy is not None]
            answered = [study for study in searches if study.best]
            # Cases with no winner yet have most to lose, so they go first, if need be before their first trial.
            newcomers = [c for c in searches if c.incumbent is None and (c.best or not c.spent_s)]
            if newcomers:
                answered = [study for study in newcomers if study.best]
            if answered:
                lane.stop(max(answered, key=lane.priority))

    def note_failure(self, study: Study, took_s: float, status: Status) -> None:
        """Gives a workload's hopeless cases up for tonight, once their failures have taken too much from the others."""
        lane, workload = self._lane, study.heats[0].pinned_case.case.workload
        self._wasted_s[workload] += took_s * (study.best is None and study.strategy is not None)
        if self._wasted_s[workload] <= _HOPELESS_SHARE * self._total_s:
            return
        own = [other for other in lane.studies if other.heats[0].pinned_case.case.workload == workload]
        works = any(other.best or other.winner for other in own) or not lane.several_workloads
        hopeless = [c for c in own if c.phase is Phase.SEARCH and c.strategy and not c.best and (c.failed or not works)]
        for other in hopeless if len(hopeless) < lane.unclosed else ():
            lane.abandon(
                other, f"the workload's failed trials took {_HOPELESS_SHARE:.0%} of the budget (the last: {status})"
            )

    def overdue(self, task: p.Task, running_s: float, now_s: float, given_up: bool) -> p.WorkloadError | bool:
        """Whether a running task is to be cancelled. A mistake answers it for good."""
        lane = self._lane
        if isinstance(task, p.Inspect | p.Discover):
            share = _WAITED_SHARE[type(task)]
            if self._strict and running_s > share * self._total_s and lane.several_workloads:
                self._intake_ends_s = self._total_s  # The others' time starts afresh.
                lane.intake.give_up(task.case.workload)
                return p.WorkloadError(task.case, f"{task.case}: setting it up took over {share:.0%} of the budget")
            patient = not self._strict or (running_s <= share * self._total_s and now_s < self._total_s)
            return False if patient or now_s < self._intake_ends_s else self._late(task.case)
        if self._expired:
            return self._strict or isinstance(task, p.Measure | p.Compile)
        # A trial that hangs must not cost other cases their finals.
        return isinstance(task, p.Measure) and (given_up or (lane.closing and bool(lane.finals))) and running_s > 1.0
