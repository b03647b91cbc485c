"""Keeps one target's work inside the job's time limit."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from tunefleet.errors import NoAnswer
from tunefleet.model import Case, Status
from tunefleet.scheduler.job_spec import JobKind, JobSpec
from tunefleet.scheduler.state.costs import LEAST_FINAL_S
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode
from tunefleet.scheduler.state.target import Stage, TargetState
from tunefleet.scheduler.state.workers import Assignment
from tunefleet.workers import protocol as p

_DISCOVERY_SHARE = 0.5  # of the time that is left once the first case has been discovered
# Shares of the whole budget.
_SET_UP_SHARE = {p.Inspect: 0.4, p.Discover: 0.25}  # that a sweep waits for one import, and for one case's set-up
_FAILURES_SHARE = 0.1  # that a workload may spend on cases with no valid config, while others wait
_NO_CALIBRATION_SHARE = 0.25  # With no more than this left, a guess at the length of a final has to do.

_FEWEST_CALIBRATIONS = 3
_MOST_CALIBRATIONS = 8
_CALIBRATE_AT = 8.0  # Calibration starts when the time left is this many times the estimate for the finals.
_LOCK_GRACE_S = 3.0  # past the deadline, in which a final may wait for its device
_LEAST_RUN_S = 1.0  # Until the deadline, a batch of trials runs at least this long before it is cancelled.


@dataclass(frozen=True)
class Overdue:
    """A running task is to be cancelled."""

    error: p.WorkloadError | None = None  # If set, this answers the task, which is then not run again.


class Budget:
    """One target's deadlines, and the time that its workloads have wasted. The machine calls it on every tick.

    A sweep ends at its deadline. Any other job still holds the finals that are due then, unless its device is locked.
    """

    def __init__(self, state: TargetState, spec: JobSpec, total_s: float) -> None:
        self._state = state
        self._total_s = total_s
        self._hard_deadline = spec.kind is JobKind.SWEEP
        self._several_workloads = len(spec.workloads) > 1
        self._discovery_ends_s = total_s
        self._unanswered_at_last_tick = state.discovery.unanswered
        self._in_second_round = False  # of discovery
        self._expired = False
        self._wasted_s: dict[str, float] = collections.defaultdict(float)  # by workload

    def enforce(self, now_s: float) -> None:
        left_s = self._total_s - now_s
        if self._state.stage is not Stage.TUNING:
            self._limit_discovery(now_s, left_s)
        elif left_s > 0:
            self._leave_time_for_finals(left_s)
        elif not self._expired:
            self._expire()

    def _limit_discovery(self, now_s: float, left_s: float) -> None:
        discovery = self._state.discovery
        if discovery.earlier_cases and not self._in_second_round:
            self._in_second_round = True
            self._discovery_ends_s = self._total_s  # Without its own share, it would hold back every new config.
        if discovery.discovered:
            self._discovery_ends_s = min(self._discovery_ends_s, now_s + _DISCOVERY_SHARE * left_s)
        # Keep queued cases while discovery is stuck on one: cancelling it may free enough time.
        stuck = discovery.unanswered == self._unanswered_at_last_tick
        if now_s >= self._discovery_ends_s and (left_s <= 0 or not stuck):
            discovery.fail_queued(_out_of_time)
        self._unanswered_at_last_tick = discovery.unanswered

    def on_queued(self, now_s: float) -> None:
        """A task is waiting for its device's lock."""
        if now_s > self._total_s + _LOCK_GRACE_S and not self._hard_deadline:
            self._hard_deadline = True
            self._expire()

    def _expire(self) -> None:
        self._expired = True
        for study in self._state.studies:
            if self._hard_deadline:
                self._state.abandon(study, None)
            elif study.phase is Phase.SEARCH:
                self._state.stop_search(study)

    def _leave_time_for_finals(self, left_s: float) -> None:
        """Searches end one by one while the finals need all that is left, so a poor estimate corrects itself."""
        state = self._state
        need_s = state.finals_need_s()
        # No search is ended on a guess. A few finals are timed first, and more while there is time to spare.
        time_to_spare = left_s > max(self._total_s / 2, need_s / 3)
        samples_wanted = _MOST_CALIBRATIONS if time_to_spare else _FEWEST_CALIBRATIONS
        should_calibrate = self._should_calibrate(samples_wanted, left_s)
        if should_calibrate and left_s <= _CALIBRATE_AT * need_s and not state.finals.calibrating:
            state.finals.request_calibration(self._study_to_calibrate(samples_wanted))

        state.finals.set_urgent(left_s <= need_s and not should_calibrate)
        if state.finals.urgent:
            # Only as many as give each device a final to hold.
            for _ in range(len(state.devices) - state.finals.waiting(StudyMode.SEARCH)):
                study = self._search_to_stop()
                if study is not None:
                    state.stop_search(study)

    def _should_calibrate(self, samples_wanted: int, left_s: float) -> bool:
        """Whether too few finals have been timed to trust the estimate, and there is time to hold another."""
        state = self._state
        unclosed = len(state.studies.unclosed)
        too_few = state.costs.finals_timed < min(samples_wanted, unclosed // 2)
        least_need_s = LEAST_FINAL_S * unclosed / max(1, len(state.devices))
        return too_few and left_s > max(_NO_CALIBRATION_SHARE * self._total_s, least_need_s)

    def _study_to_calibrate(self, samples_wanted: int) -> Study | None:
        """Successive calibrations are spread evenly over the studies that could hold a final."""
        answered = [study for study in self._state.studies if study.phase is Phase.SEARCH and study.best]
        if not answered:
            return None
        return answered[self._state.costs.finals_timed * len(answered) // samples_wanted]

    def _search_to_stop(self) -> Study | None:
        """Of the searches that have a valid config, the one with the least to gain."""
        searching = [study for study in self._state.studies if study.is_searching]
        # Studies with no stored winner have the most to lose, so their finals go first, even if that means waiting for
        # their first trial.
        without_winner = [
            study for study in searching if study.plan.incumbent is None and (study.best or not study.effort.spent_s)
        ]
        answered = [study for study in without_winner or searching if study.best]
        return max(answered, key=self._state.ask_order.priority, default=None)

    def on_failed_trial(self, study: Study, took_s: float, status: Status) -> None:
        """Abandons a workload's studies that have no valid config, once they have taken too much from the others."""
        state = self._state
        workload = study.workload
        if study.best is None and study.is_searching:
            self._wasted_s[workload] += took_s
        if self._wasted_s[workload] <= _FAILURES_SHARE * self._total_s:
            return
        own = [other for other in state.studies if other.workload == workload]
        hopeless = [other for other in own if other.is_searching and not other.best]
        # Those with no failure of their own are spared, unless nothing of the workload works and others are waiting.
        if not self._several_workloads or any(other.best or other.winner for other in own):
            hopeless = [other for other in hopeless if other.effort.failed]
        if len(hopeless) >= len(state.studies.unclosed):
            return  # No other study would gain the time.
        reason = f"the workload's failed trials took {_FAILURES_SHARE:.0%} of the budget (the last: {status})"
        for other in hopeless:
            state.abandon(other, reason)

    def overdue(self, assignment: Assignment, now_s: float) -> Overdue | None:
        """None if the task may go on."""
        task = assignment.task
        running_s = now_s - assignment.sent_s
        if isinstance(task, p.Inspect | p.Discover):
            return self._overdue_set_up(task, running_s, now_s)
        if self._expired:
            return Overdue() if self._hard_deadline or not self._leads_to_a_final(assignment) else None
        if not isinstance(task, p.Measure) or running_s <= _LEAST_RUN_S:
            return None
        trials = assignment.trials.values()
        unwanted = bool(trials) and not any(trial.wanted for trial in trials)
        # A trial that hangs must not cost other cases their finals.
        finals = self._state.finals
        delays_finals = finals.urgent and finals.waiting(StudyMode.SEARCH) > 0
        return Overdue() if unwanted or delays_finals else None

    def _leads_to_a_final(self, assignment: Assignment) -> bool:
        if isinstance(assignment.task, p.Measure):
            return any(trial.vetting for trial in assignment.trials.values())
        if isinstance(assignment.task, p.Compile):
            return any(study.vettings for study in self._state.studies.unclosed)
        return True

    def _overdue_set_up(self, task: p.Inspect | p.Discover, running_s: float, now_s: float) -> Overdue | None:
        if not self._hard_deadline:
            return Overdue(_out_of_time(task.case)) if now_s >= self._total_s else None
        share = _SET_UP_SHARE[type(task)]
        too_slow = running_s > share * self._total_s
        if too_slow and self._several_workloads:
            self._discovery_ends_s = self._total_s  # The other workloads' time starts afresh.
            reason = f"{task.case}: setting it up took over {share:.0%} of the budget"
            self._state.discovery.drop_workload_unless_it_works(task.case.workload, reason)
            return Overdue(p.WorkloadError(task.case, reason))
        if (too_slow or now_s >= self._total_s) and now_s >= self._discovery_ends_s:
            return Overdue(_out_of_time(task.case))
        return None


def _out_of_time(case: Case) -> p.WorkloadError:
    return p.WorkloadError(case, f"{case}: the budget ended first", NoAnswer.exit_code)
