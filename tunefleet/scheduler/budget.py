"""Keeps one target's work inside the job's budget."""

from __future__ import annotations

from tunefleet.model import Case
from tunefleet.scheduler.contest import Contest, Phase
from tunefleet.scheduler.lane import Lane
from tunefleet.workers import protocol as p

OUT_OF_TIME = "the budget ended first"
_INTAKE_SHARE = 0.5  # of the time that is left once the first case has been described
_ONE_WORKLOAD_SHARE = 0.4  # that a sweep waits for one import or one reference
_HOPELESS_SHARE = 0.1  # that a search may spend with no valid config, while others wait
_REHEARSALS = 3
_REHEARSE_AT = 8.0  # times the finals' estimated length
_LAST_SHARE = 0.25  # With no more than this left, a guess has to do.


class Budget:
    def __init__(self, lane: Lane, total_s: float, strict: bool) -> None:
        """Unless ``strict``, finals that are due at the deadline are still held."""
        self._lane, self._total_s, self._strict = lane, total_s, strict
        self._intake_ends_s = total_s
        self._expired = False

    def keep(self, now_s: float) -> None:
        lane, left_s = self._lane, self._total_s - now_s
        if not lane.opened:
            if lane.intake.described:
                self._intake_ends_s = min(self._intake_ends_s, now_s + _INTAKE_SHARE * left_s)
            if now_s >= self._intake_ends_s:
                while dropped := lane.intake.drop(lambda case: True):
                    lane.intake.mistakes += map(self._late, dropped)
        elif left_s <= 0:
            self._expire()
        else:
            self._wind_down(left_s)

    @staticmethod
    def _late(case: Case) -> p.Mistake:
        return p.Mistake(case, f"{case}: {OUT_OF_TIME}", 1)

    def _expire(self) -> None:
        lane = self._lane
        for contest in lane.contests if not self._expired else ():
            if self._strict:
                lane.abandon(contest, None)
            elif contest.phase is Phase.SEARCH:
                lane.stop(contest)
        self._expired = True

    def _wind_down(self, left_s: float) -> None:
        """Searches end one by one while the finals need all that is left, so a poor estimate corrects itself."""
        lane, need_s = self._lane, self._lane.finals_need_s()
        # No search is ended on a guess. A few finals are rehearsed first, unless that would be most of them.
        unsure = len(lane.final_times_s) < _REHEARSALS < lane.searching / 2 and left_s > _LAST_SHARE * self._total_s
        if unsure and left_s <= _REHEARSE_AT * need_s and not lane.rehearsing:
            answered = [c for c in lane.contests if c.phase is Phase.SEARCH and c.best]
            lane.rehearsal = answered[len(lane.final_times_s) * len(answered) // _REHEARSALS] if answered else None
        lane.closing = left_s <= need_s and not unsure
        for _ in range(len(lane.devices) - len(lane.finals) if lane.closing else 0):
            searches = [c for c in lane.contests if c.phase is Phase.SEARCH and c.strategy is not None]
            answered = [contest for contest in searches if contest.best]
            # Cases with no winner yet have most to lose, so they go first, if need be before their first trial.
            newcomers = [c for c in searches if c.incumbent is None and (c.best or not c.spent_s)]
            if newcomers:
                answered = [contest for contest in newcomers if contest.best]
            if answered:
                lane.stop(max(answered, key=lane.priority))

    def note_spent(self, contest: Contest) -> None:
        lane = self._lane
        hopeless = contest.best is None and contest.failed and contest.spent_s > _HOPELESS_SHARE * self._total_s
        if hopeless and contest.phase is Phase.SEARCH and lane.searching > 1:
            lane.stop(contest)

    def overdue(self, task: p.Task, running_s: float, now_s: float) -> p.Mistake | bool:
        """Whether a running task is to be cancelled. A mistake answers it for good."""
        lane = self._lane
        if isinstance(task, p.Inspect | p.Describe):
            if now_s >= self._intake_ends_s + (0 if self._strict else self._total_s) and running_s > 1:
                return self._late(task.case)
            if self._strict and running_s > _ONE_WORKLOAD_SHARE * self._total_s and lane.several_workloads:
                message = f"{task.case}: loading it took over {_ONE_WORKLOAD_SHARE:.0%} of the budget"
                return p.Mistake(task.case, message, deadly=True)
            return False
        if self._expired:
            return self._strict or isinstance(task, p.Measure | p.Compile)
        # A trial that hangs must not cost other cases their finals.
        return isinstance(task, p.Measure) and lane.closing and bool(lane.finals) and running_s > 1.0
