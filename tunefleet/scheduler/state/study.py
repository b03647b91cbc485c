"""A study finds the winner for one kernel, key and target. It has a search for each case that has the key."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tunefleet.findings import Finding
from tunefleet.model import OUTSIDE_SPACE, Case, Config, Outcome, Search, Status, Target, TrialSummary, Winner
from tunefleet.scheduler.state import finalists, gate_verdict, regressions
from tunefleet.scheduler.state.case_search import (
    CaseSearch,
    broken_ones,
    describe,
    mean_time_us,
    sound_ones,
    valid_configs,
)
from tunefleet.scheduler.state.earlier_cases import EarlierCases
from tunefleet.scheduler.state.pending_trial import PendingTrial
from tunefleet.scheduler.state.starts import StartLog
from tunefleet.scheduler.state.study_plan import StudyMode, StudyPlan
from tunefleet.search_spaces.strategy import MAX_DROPS_IN_A_ROW, Capacity, Strategy
from tunefleet.workers import blame
from tunefleet.workers import protocol as p

_PARTIAL = "partial: the budget ended the search"
_GAVE_UP = f"its search gave up after `where` or a ban had refused {MAX_DROPS_IN_A_ROW:,} configs in a row"
_DRAWN = "its grid is too large to find all that `where` allows, so it is searched among {:,} random allowed configs"
_BACK_TO_DEFAULT = "the default, because the whole operation was slower with the configs that are fastest alone"


class Phase(enum.Enum):
    """A study goes through these in order, and may skip to the last."""

    SEARCH = enum.auto()  # Its trials are running.
    FINAL = enum.auto()  # Its final is queued or running, or waits for its finalists to be vetted on earlier cases.
    DECIDED = enum.auto()  # It has a winner, which has yet to be checked with those of its cases' other kernels.
    CLOSED = enum.auto()


@dataclass
class Effort:
    """What this job has spent on a study. The study counts it, and the budget is shared out by it."""

    asked: int = 0  # configs
    measured: int = 0  # trials
    failed: int = 0  # trials
    revalidated: int = 0  # stored passes that have passed again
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
        earlier: EarlierCases | None = None,
    ) -> None:
        """Only a study in ``StudyMode.SEARCH`` has a strategy."""
        self.plan = plan
        self.searches = searches
        self.set_aside: list[CaseSearch] = []  # its own cases that nothing passes, or that have stopped running
        self.earlier = EarlierCases() if earlier is None else earlier
        self.phase = Phase.SEARCH
        self.effort = Effort()
        self.best: tuple[float, Config] | None = None  # the lowest mean time so far, in microseconds, and its config
        self._strategy = strategy
        self._excluded: dict[Config, str] = {}  # why, for each config that may not win whatever its results
        # These are tried first, whatever the strategy and however few trials it has left.
        required = (*plan.start_configs, plan.previous, *plan.outside_space, plan.default)
        self._required = [config for config in required if config is not None]
        self.start_log = StartLog(plan.start_configs)

        self.pending: dict[Config, list[PendingTrial]] = {}  # the trials that the strategy waits for
        self.revalidations: list[PendingTrial] = []  # pending trials of configs that passed in an earlier job
        self.vettings: list[PendingTrial] = []  # pending trials of finalists on earlier cases
        self._builds: dict[Config, list[str]] = {}  # what each config needed compiled, which its final needs too

        self.winner: Winner | None = None
        self.decided_now = False  # The verdict is this job's, and not one from the store.
        self.cut_short = False  # It was stopped with work left to do.
        self.failure: str | None = None  # why it has no winner
        self.findings: list[Finding] = []
        self.spares_incumbent = False  # It has no winner only because its own cases are broken.
        self._last_winners_error = ""
        self._alarm: Finding | None = None  # that its winner has slowed down
        self._default_as_winner: tuple[Winner, Finding | None] | None = None  # with its own alarm
        self._provisional = False  # Some config could not be judged, so the next job is to look again.
        self._notes: list[Finding] = []  # on cases and configs that were left out

        if plan.is_drawn:
            self._note("skipped", _DRAWN.format(plan.space.size))
        if strategy is None:
            self.set_aside_broken_cases()
        else:
            self._find_best()

    @classmethod
    def already_finished(cls, plan: StudyPlan, searches: list[CaseSearch], winner: Winner) -> Study:
        """A closed study whose stored winner stands."""
        study = cls(plan, searches)
        study.winner = winner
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
        untried = [config for config in self.plan.start_configs if config not in self.searches[0].results]
        return self.effort.measured + max(configs_left, len(untried) if self._required else 0) * len(self.searches)

    def pending_trials(self) -> Iterator[PendingTrial]:
        for trials in self.pending.values():
            yield from trials
        yield from self.revalidations
        yield from self.vettings

    # Trials

    def ask(self, count: int, capacity: Capacity) -> list[PendingTrial]:
        """The trials of up to ``count`` new configs. Empty if there is nothing to try until another result comes."""
        if self._strategy is None or self.cut_short:
            return []
        trials: list[PendingTrial] = []
        while not trials and (configs := self._next_configs(count, capacity)):
            for config in configs:
                untried = [each for each in self.searches if config not in each.results]
                if self.plan.is_banned(config):
                    self._excluded[config] = f"{config} is banned"
                    self._strategy.drop(config)
                elif untried:
                    self.pending[config] = [PendingTrial(self, each, config) for each in untried]
                    trials += self.pending[config]
                    self.effort.asked += 1
                else:
                    self._tell_strategy(config)
        return trials

    def _next_configs(self, count: int, capacity: Capacity) -> list[Config]:
        assert self._strategy is not None
        configs = self._insist(self._required) or self._strategy.ask(count, capacity)
        self._required = []
        if configs or self.pending:
            return configs
        broken = broken_ones(self.searches)
        return self._insist(config for each in broken for config in each.second_chances(self.plan.space))

    def _insist(self, configs: Iterable[Config]) -> list[Config]:
        assert self._strategy is not None
        return self._strategy.insist(filter(self.plan.admits, dict.fromkeys(configs)))

    def plan_revalidations(self) -> None:
        """Stored finalists go through the fleet's compile workers first, so that no final waits for a compile."""
        self.revalidations = [
            PendingTrial(self, each, config, mode=p.TrialMode.REVALIDATE)
            for config in finalists.configs_of(self.final_task())
            for each in self.searches
        ]

    def record(self, trial: PendingTrial, outcome: Outcome, *, doubtful: bool = False) -> bool:
        """Ends a trial. Returns whether to store its outcome. ``doubtful``: its error reads like the host's."""
        trial.end()
        config = trial.config
        if trial.mode is p.TrialMode.REVALIDATE:
            self.revalidations.remove(trial)
            self._builds[config] = trial.builds
            if outcome.status is Status.OK:
                self.effort.revalidated += 1
                return False
            if doubtful:
                self.record_doubtful_failure(trial.case_search, config, outcome)
                return False
            return self.record_later_failure(trial.case_search, config, outcome)

        self.effort.measured += 1
        if outcome.status is not Status.OK:
            self.effort.failed += 1
        seemed_broken = trial.case_search.seems_broken
        self._set_result(trial.case_search, config, outcome)
        if trial.vetting:
            self.vettings.remove(trial)
            return True
        if trial.builds:
            self._builds[config] = trial.builds
        self._end_pending(trial, outcome.resources.compile_s)
        if trial.case_search.seems_broken != seemed_broken and len(self.searches) > 1:
            self._find_best()
        return True

    def _end_pending(self, trial: PendingTrial, compile_s: float | None = None) -> None:
        waiting = self.pending[trial.config]
        waiting.remove(trial)
        if not waiting:
            del self.pending[trial.config]
            self._tell_strategy(trial.config, compile_s)

    def _tell_strategy(self, config: Config, compile_s: float | None = None) -> None:
        assert self._strategy is not None
        # To the strategy a failure on any case is a failure, so that it goes on looking for what passes them all.
        if config in self._strategy.pending:  # A default from outside its space is not.
            self._strategy.tell(config, mean_time_us(self.searches, config), compile_s)
        time_us = mean_time_us(sound_ones(self.searches), config)
        if time_us is not None and (self.best is None or time_us < self.best[0]):
            self.best = (time_us, config)
            self.effort.measured_at_best = self.effort.measured

    def _find_best(self) -> None:
        passed = ((time_us, config) for config, time_us in valid_configs(self.searches).items())
        self.best = min(passed, key=lambda entry: entry[0], default=None)

    def record_later_failure(self, case_search: CaseSearch, config: Config, outcome: Outcome) -> bool:
        """A config that had passed has failed. Returns whether that is to be stored."""
        if blame.overturns_stored_pass(outcome.status) or not case_search.results[config].stored:
            self._set_result(case_search, config, outcome)
            return True
        self._pass_over(case_search, config, outcome)
        return False

    def record_doubtful_failure(self, case_search: CaseSearch, config: Config, outcome: Outcome) -> None:
        """A finalist has raised what may be the host's fault. It can't win now, and the next job tries it again."""
        self._pass_over(case_search, config, outcome)
        self._provisional = True
        self._note("skipped", self._excluded[config])

    def _pass_over(self, case_search: CaseSearch, config: Config, outcome: Outcome) -> None:
        self._excluded[config] = f"{config} could not be run again ({describe(outcome.status, outcome.message)})"
        incumbent = self.plan.incumbent
        if incumbent is not None and config == incumbent.config:
            self.failure = f"its winner could not be run ({outcome.status}), and stays"
            self._report_broken_winner(case_search.search, outcome.status, outcome.message)

    def _set_result(self, case_search: CaseSearch, config: Config, outcome: Outcome) -> None:
        timing = outcome.timing
        if timing is None:
            case_search.record(config, TrialSummary(outcome.status), outcome.message)
        else:
            case_search.record(config, TrialSummary(outcome.status, timing.time_us, timing.timer))
        if outcome.status is not Status.OK and case_search in self.searches:
            self.start_log.failed(config, outcome.status, outcome.message)
        history = self.plan.history
        if history is not None and config == history.config and outcome.message:
            self._last_winners_error = outcome.message

    def refuse(self, trial: PendingTrial) -> None:
        """Ends a trial whose config the space's ``where`` condition refuses. Nothing is stored."""
        if trial.mode is p.TrialMode.REVALIDATE:
            trial.end()
            self.revalidations.remove(trial)
            self.start_log.refused(trial.config)
            self._excluded[trial.config] = f"`where` now refuses {trial.config}"
        elif trial.vetting:
            trial.end()
            self.vettings.remove(trial)
            trial.case_search.refuse(trial.config)
        else:
            self.start_log.refused(trial.config)
            self.drop(trial.config)

    def drop(self, config: Config, counts_as_tried: bool = False) -> None:
        """Ends a config's pending trials with no result."""
        for trial in self.pending.pop(config, ()):
            trial.end()
        if self._strategy is not None:
            self._strategy.drop(config, counts_as_tried)

    def add_device_time(self, took_s: float) -> None:
        self.effort.spent_s += took_s

    # Cases that drop out

    def set_aside_broken_cases(self) -> list[Case]:
        """A case that nothing passes is a broken workload, and must not keep a winner from the others."""
        if self.cut_short:
            for each in broken_ones(self.searches):
                each.may_be_sound = bool(each.second_chances(self.plan.space))
        broken = broken_ones(self.searches)
        for each in broken:
            self._note("broken", each.describe_failure())
        self.searches = sound_ones(self.searches)
        self.set_aside += broken
        return [each.case for each in broken]

    def give_up_case(self, case: Case, reason: str) -> None:
        """One of its cases can't be run any more. It may be an earlier one, and may not be the last of its own."""
        for trial in [trial for trial in self.pending_trials() if trial.case_search.case == case]:
            trial.end()
        for each in [each for each in (*self.searches, *self.earlier.searches) if each.case == case]:
            self.earlier.give_up(each, reason)
            if each in self.searches:
                self.searches = [other for other in self.searches if other is not each]
                self.set_aside.append(each)
                self._provisional = True
        self.revalidations = [trial for trial in self.revalidations if trial.wanted]
        self.vettings = [trial for trial in self.vettings if trial.wanted]
        for trial in [trial for trial in self.pending_trials() if not trial.wanted]:
            self._end_pending(trial)

    def _note(self, kind: str, message: str) -> None:
        kernel_key = self.plan.kernel_key
        self._notes.append(Finding(kind, kernel_key.kernel, kernel_key.key, device=self.target.device, message=message))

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
        if self._strategy is not None and self._strategy.gave_up:
            self._provisional = True
            self._note("unfinished", _GAVE_UP)

    # The final

    def plan_vettings(self) -> list[PendingTrial]:
        """The trials on earlier cases that its final must wait for. Once they have ended, there may be more."""
        if self.earlier:
            self.earlier.lapse_outdated(valid_configs(self.searches))
            pairs = self.earlier.to_vet(lambda: self._best_without(self.earlier.rules_out))
            self.vettings = [PendingTrial(self, each, config, vetting=True) for each, config in pairs]
        return list(self.vettings)

    def _final_without(self, is_out: Callable[[Config], bool]) -> p.Final | None:
        return finalists.final_task(self.plan, self.searches, lambda config: config in self._excluded or is_out(config))

    def _best_without(self, is_out: Callable[[Config], bool]) -> list[Config]:
        return finalists.configs_of(self._final_without(is_out))

    def final_task(self) -> p.Final | None:
        """Its verdict may be kept only if ``plan_vettings`` has just found nothing left to do."""
        task = self._final_without(self.earlier.rules_out)
        if task is None or not self.earlier.searches:
            return task
        slowdowns = {config: self.earlier.slowdowns(config) for config in finalists.configs_of(task)}
        return dataclasses.replace(task, elsewhere=slowdowns)

    def builds_for(self, task: p.Final) -> list[str]:
        return [build for config in finalists.configs_of(task) for build in self._builds.get(config, ())]

    def exclude(self, configs: Iterable[Config]) -> None:
        for config in configs:
            self._excluded.setdefault(config, f"{config} failed in the final")

    def set_winner(self, task: p.Final, decided: p.Decided) -> None:
        self._report_on_earlier_cases()
        self.start_log.timed(decided)
        self.winner, self._alarm = self._crown(decided)
        default = task.default
        if default is None or default == decided.winner or default in self._excluded:
            return
        was_timed = all(default in round_.timings for round_ in decided.rounds)
        if was_timed and mean_time_us(self.searches, default) is not None:
            flags = (*decided.flags, _BACK_TO_DEFAULT)
            self._default_as_winner = self._crown(dataclasses.replace(decided, winner=default, flags=flags))

    def _crown(self, decided: p.Decided) -> tuple[Winner, Finding | None]:
        assert decided.winner is not None
        signature = self._signature(decided.winner)
        if self.cut_short:
            decided = dataclasses.replace(decided, flags=(*decided.flags, _PARTIAL))
        if decided.winner in self.plan.outside_space:
            decided = dataclasses.replace(decided, flags=(*decided.flags, OUTSIDE_SPACE))
        if self.plan.verdict_signature:
            return gate_verdict.winner_of(self.plan, self.searches, decided, signature=signature)
        return finalists.winner_of(self.plan, self.searches, decided, signature=signature)

    def fall_back_to_default(self) -> bool:
        """Makes the default its winner, if that was valid in the final. Returns whether the winner has changed."""
        if self._default_as_winner is None:
            return False
        self.winner, self._alarm = self._default_as_winner
        self._default_as_winner = None
        return True

    def _report_on_earlier_cases(self) -> None:
        held_back = self.earlier.held_back(self._best_without)
        if held_back:
            self._provisional = True
        for message in self.earlier.notes(held_back):
            self._note("skipped", message)

    def _signature(self, winner: Config) -> str | None:
        """What tells a later job that this search is finished. None if it is not."""
        if self.plan.verdict_signature:
            return None if self._provisional else self.plan.verdict_signature
        if self.plan.mode is StudyMode.RECHECK:
            incumbent = self.plan.incumbent
            return incumbent.signature if incumbent and incumbent.config == winner else None
        if self.cut_short or self._provisional:
            return None
        assert self._strategy is not None
        is_whole = self._strategy.complete and not self.plan.is_drawn
        return self.plan.space_signature if is_whole else self.plan.search_signature

    def end_final(self) -> None:
        """It has no winner if no config was left for a final."""
        self.phase = Phase.DECIDED
        self.decided_now = True
        if self.winner is not None:
            return
        self._report_on_earlier_cases()
        if not self.cut_short:
            self.failure = finalists.why_none_is_valid(self.searches, self.earlier, self._excluded)
        self.spares_incumbent = self.plan.incumbent_serves_others and not any(each.is_live for each in self.searches)

    # Closing

    def revoke_winner(self, reason: str) -> None:
        """Its winner is wrong when it runs with those of the other kernels."""
        self.winner = None
        self._alarm = None
        self.failure = reason
        self._report_broken_winner(self.searches[0].search, Status.WRONG, reason)

    def abandon(self, reason: str | None) -> None:
        """It will have no verdict, so the store's answer stays as it is. No reason means that the budget ended."""
        self.winner = None
        self.failure = reason
        self.cut_short = True
        for trial in self.vettings:
            trial.end()
        self.vettings = []

    def close(self) -> None:
        """Frees the results, so that a job's memory follows its open studies and not its length."""
        if self._alarm is not None:
            self.findings.append(self._alarm)
        self._report_if_last_winner_failed()
        self.findings += self._notes
        self.phase = Phase.CLOSED
        self._strategy = None
        self._builds = {}
        self.start_log.close(self.searches, lambda config: self.earlier.objection(config) or self._excluded.get(config))
        self.earlier.forget_results()
        for case_search in (*self.searches, *self.set_aside):
            case_search.forget_results()

    def _report_if_last_winner_failed(self) -> None:
        history = self.plan.history
        if history is None or self.spares_incumbent:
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
