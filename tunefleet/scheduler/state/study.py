"""A study finds the winner for one kernel, key and target. It has a search for each case that has the key."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tunefleet.findings import Finding
from tunefleet.model import Config, Outcome, Search, Status, Target, TrialSummary, Winner
from tunefleet.scheduler.state import finalists, regressions
from tunefleet.scheduler.state.case_search import CaseSearch, mean_time_us
from tunefleet.scheduler.state.study_plan import StudyMode, StudyPlan
from tunefleet.search_spaces.space import edges
from tunefleet.search_spaces.strategy import Capacity, Strategy
from tunefleet.workers import blame
from tunefleet.workers import protocol as p

_PARTIAL = "partial: the budget ended the search"


class Phase(enum.Enum):
    """A study goes through these in order, and may skip to the last."""

    SEARCH = enum.auto()  # Its trials are running.
    FINAL = enum.auto()  # Its final is queued or running.
    DECIDED = enum.auto()  # It has a winner, which has yet to be checked with those of its cases' other kernels.
    CLOSED = enum.auto()


@dataclass(eq=False)
class PendingTrial:
    """A trial with no result yet. Its study makes and ends it; meanwhile it is in one queue, or on one device."""

    study: Study
    case_search: CaseSearch
    config: Config
    mode: p.TrialMode = p.TrialMode.FULL
    builds: list[str] = field(default_factory=list)  # the compiles that it is known to need
    compile_here: bool = False  # No compile worker can help, so the device's own process is to compile it.
    failed_on: str | None = None  # a device that failed it, and is not known to be sound
    wanted: bool = True  # False: it has ended, and whatever still holds it is to discard it

    def needs_build(self, build: str) -> None:
        if build not in self.builds:
            self.builds.append(build)

    def compile_on_device(self) -> None:
        self.compile_here = True

    def seek_second_opinion(self, failed_on: str) -> None:
        self.failed_on = failed_on

    def end(self) -> None:
        self.wanted = False


@dataclass
class Effort:
    """What this job has spent on a study. The study counts it, and the budget is shared out by it."""

    asked: int = 0  # configs
    measured: int = 0  # trials
    failed: int = 0  # trials
    measured_at_best: int = 0  # what `measured` was when the best config so far was found
    spent_s: float = 0.0  # of devices' time


class Study:
    """The results, the pending trials and the verdict for one kernel, key and target.

    The planner makes it, and from then on its ``TargetState`` moves it through its phases.
    """

    def __init__(
        self,
        plan: StudyPlan,
        searches: list[CaseSearch],
        strategy: Strategy | None = None,
        excluded: Iterable[Config] = (),
    ) -> None:
        """Only a study in ``StudyMode.SEARCH`` has a strategy. The ``excluded`` configs may not win."""
        self.plan = plan
        self.searches = searches
        self.phase = Phase.SEARCH
        self.effort = Effort()
        self.best: tuple[float, Config] | None = None  # the lowest mean time so far, in microseconds, and its config
        self._strategy = strategy
        self._excluded = set(excluded)

        self.pending: dict[Config, list[PendingTrial]] = {}  # the trials that the strategy waits for
        self.revalidations: list[PendingTrial] = []  # pending trials of configs that passed in an earlier job
        self._builds: dict[Config, list[str]] = {}  # what each config needed compiled, which its final needs too

        self.winner: Winner | None = None
        self.decided_now = False  # The verdict is this job's, and not one from the store.
        self.cut_short = False  # It was stopped with work left to do.
        self.failure: str | None = None  # why it has no winner
        self.findings: list[Finding] = []
        self._last_winners_error = ""

        if strategy is not None:
            passed = ((time_us, config) for config, time_us in strategy.times.items() if time_us)
            self.best = min(passed, key=lambda entry: entry[0], default=None)

    @classmethod
    def already_finished(cls, plan: StudyPlan, searches: list[CaseSearch]) -> Study:
        """A closed study whose stored winner stands."""
        study = cls(plan, searches)
        study.winner = plan.incumbent
        study.close()
        return study

    @property
    def target(self) -> Target:
        return self.searches[0].search.target

    @property
    def workload(self) -> str:
        """That of its first case."""
        return self.searches[0].case.workload

    @property
    def is_searching(self) -> bool:
        """Whether its strategy may still propose configs."""
        return self.phase is Phase.SEARCH and self.plan.mode is StudyMode.SEARCH

    @property
    def waits_for_every_config(self) -> bool:
        """Whether its strategy needs each config's result, however long the compile takes."""
        return self._strategy is not None and self._strategy.patient

    @property
    def family(self) -> object:
        """Equal for studies whose strategies learn from each other. A study that learns alone is its own family."""
        if self._strategy is not None and self._strategy.family is not None:
            return self._strategy.family
        return self

    @property
    def configs_tried(self) -> int:
        """In this job or an earlier one, those that are pending included."""
        return len(self._strategy.times) + len(self.pending) if self._strategy else 0

    @property
    def expected_trials(self) -> int:
        """How many trials this job will probably have run for it in the end."""
        if self._strategy is None or self.phase is not Phase.SEARCH:
            return self.effort.measured
        configs_left = self._strategy.expected - len(self._strategy.times)
        return self.effort.measured + configs_left * len(self.searches)

    def pending_trials(self) -> Iterator[PendingTrial]:
        for trials in self.pending.values():
            yield from trials
        yield from self.revalidations

    # Trials

    def ask(self, count: int, capacity: Capacity) -> list[PendingTrial]:
        """The trials of up to ``count`` new configs. Empty if there is nothing to try until another result comes."""
        if self._strategy is None or self.cut_short:
            return []
        trials: list[PendingTrial] = []
        while not trials and (configs := self._strategy.ask(count, capacity)):
            for config in configs:
                if self.plan.is_banned(config):
                    self._strategy.drop(config)
                    continue
                self.pending[config] = [
                    PendingTrial(self, each, config) for each in self.searches if config not in each.results
                ]
                trials += self.pending[config]
                self.effort.asked += 1
        return trials

    def plan_revalidations(self) -> None:
        """Stored finalists go through the fleet's compile workers first, so that no final waits for a compile."""
        task = self.final_task()
        if task is not None:
            self.revalidations = [
                PendingTrial(self, each, config, mode=p.TrialMode.REVALIDATE)
                for config in finalists.configs_of(task)
                for each in self.searches
            ]

    def record(self, trial: PendingTrial, outcome: Outcome) -> bool:
        """Ends a trial with its outcome. Returns whether that is to be stored."""
        trial.end()
        config = trial.config
        if trial.mode is p.TrialMode.REVALIDATE:
            self.revalidations.remove(trial)
            self._builds[config] = trial.builds
            if outcome.status is Status.OK:
                return False
            return self.record_later_failure(trial.case_search, config, outcome)

        self.effort.measured += 1
        if outcome.status is not Status.OK:
            self.effort.failed += 1
        self._set_result(trial.case_search, config, outcome)
        if trial.builds:
            self._builds[config] = trial.builds
        waiting = self.pending[config]
        waiting.remove(trial)
        if not waiting:
            del self.pending[config]
            self._tell_strategy(config, outcome.resources.compile_s)
        return True

    def _tell_strategy(self, config: Config, compile_s: float | None) -> None:
        assert self._strategy is not None
        time_us = mean_time_us(self.searches, config)
        self._strategy.tell(config, time_us, compile_s)
        if time_us is not None and (self.best is None or time_us < self.best[0]):
            self.best = (time_us, config)
            self.effort.measured_at_best = self.effort.measured

    def record_later_failure(self, case_search: CaseSearch, config: Config, outcome: Outcome) -> bool:
        """A config that had passed has failed. Returns whether that is to be stored."""
        if blame.overturns_stored_pass(outcome.status) or not case_search.results[config].stored:
            self._set_result(case_search, config, outcome)
            return True
        self._excluded.add(config)
        incumbent = self.plan.incumbent
        if incumbent is not None and config == incumbent.config:
            self.failure = f"its winner could not be run ({outcome.status}), and stays"
            self._report_broken_winner(case_search.search, outcome.status, outcome.message)
        return False

    def _set_result(self, case_search: CaseSearch, config: Config, outcome: Outcome) -> None:
        timing = outcome.timing
        if timing is None:
            case_search.record(config, TrialSummary(outcome.status))
        else:
            case_search.record(config, TrialSummary(outcome.status, timing.time_us, timing.timer))
        history = self.plan.history
        if history is not None and config == history.config and outcome.message:
            self._last_winners_error = outcome.message

    def refuse(self, trial: PendingTrial) -> None:
        """Ends a trial whose config the space's ``where`` condition refuses. Nothing is stored."""
        if trial.mode is p.TrialMode.REVALIDATE:
            trial.end()
            self.revalidations.remove(trial)
            self._excluded.add(trial.config)
        else:
            self.drop(trial.config)

    def drop(self, config: Config, counts_as_tried: bool = False) -> None:
        """Ends a config's pending trials with no result."""
        for trial in self.pending.pop(config, ()):
            trial.end()
        if self._strategy is not None:
            self._strategy.drop(config, counts_as_tried)

    def add_device_time(self, took_s: float) -> None:
        self.effort.spent_s += took_s

    # The end of the search

    def stop(self, *, abandoned: bool = False) -> None:
        """Gives up whatever has not been measured."""
        for trial in self.revalidations:
            trial.end()
        self.revalidations = []
        # Asking the strategy whether it had more to try takes a while, so that comes last.
        self.cut_short = abandoned or bool(self.pending) or bool(self.ask(1, Capacity()))
        for config in list(self.pending):
            self.drop(config)

    def end_search(self) -> None:
        self.phase = Phase.FINAL

    # The final

    def final_task(self) -> p.Final | None:
        return finalists.final_task(self.plan, self.searches, self._excluded)

    def builds_for(self, task: p.Final) -> list[str]:
        return [build for config in finalists.configs_of(task) for build in self._builds.get(config, ())]

    def exclude(self, configs: Iterable[Config]) -> None:
        self._excluded.update(configs)

    def set_winner(self, decided: p.Decided) -> None:
        config = decided.winner
        assert config is not None
        rounds = list(zip(self.searches, decided.rounds, strict=True))
        alarm = None
        if self.plan.history is not None:
            alarm = regressions.worst_slowdown(self.plan.history, [each.search for each in self.searches], decided)
        if alarm is not None:
            self.findings.append(alarm)
        self.winner = Winner(
            config=config,
            times=tuple(finalists.case_time(self.plan, each.id, config, round_) for each, round_ in rounds),
            verified=all(each.search.basis.verified for each in self.searches),
            flags=(*decided.flags, _PARTIAL) if self.cut_short else decided.flags,
            signature=self._signature(config),
            edges=edges(self.plan.space, config),
            card=decided.card,
            device_s=decided.device_s,
            alarm=alarm.kind if alarm else "",
        )

    def _signature(self, winner: Config) -> str | None:
        """What tells a later job that this search is finished. None if it is not."""
        if self.plan.mode is StudyMode.RECHECK:
            incumbent = self.plan.incumbent
            return incumbent.signature if incumbent and incumbent.config == winner else None
        if self.cut_short:
            return None
        assert self._strategy is not None
        return self.plan.space_signature if self._strategy.complete else self.plan.search_signature

    def end_final(self) -> None:
        """It has no winner if no config was left for a final."""
        self.phase = Phase.DECIDED
        self.decided_now = True

    # Closing

    def revoke_winner(self, reason: str) -> None:
        """Its winner is wrong when it runs with those of the other kernels."""
        self.winner = None
        self.failure = reason
        self._report_broken_winner(self.searches[0].search, Status.WRONG, reason)

    def abandon(self, reason: str | None) -> None:
        """It will have no verdict, so the store's answer stays as it is. No reason means that the budget ended."""
        self.winner = None
        self.failure = reason
        self.cut_short = True

    def close(self) -> None:
        """Frees the results, so that a job's memory follows its open studies and not its length."""
        self._report_if_last_winner_failed()
        self.phase = Phase.CLOSED
        self._strategy = None
        self._builds = {}
        for case_search in self.searches:
            case_search.forget_results()

    def _report_if_last_winner_failed(self) -> None:
        history = self.plan.history
        if history is None:
            return
        unreplaced = self.winner is None and not self.cut_short
        for case_search in self.searches:
            result = case_search.results.get(history.config)
            if result is None or result.status is Status.OK:
                continue
            # A new version may well refuse the old winner's tile sizes. That matters only if nothing replaces it.
            if result.status in (Status.WRONG, Status.CRASHED) or not history.changed or unreplaced:
                self._report_broken_winner(case_search.search, result.status, self._last_winners_error)
                return

    def _report_broken_winner(self, search: Search, status: Status, message: str) -> None:
        if self.plan.history is not None:
            self.findings = [regressions.broken_winner(self.plan.history, search, status, message)]
