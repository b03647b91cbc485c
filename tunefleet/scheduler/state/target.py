"""All the work for one target, and the steps that move a study from one phase and queue to the next."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable

from tunefleet.model import OUTSIDE_SPACE, Case, Config, Outcome, Status, Target
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.ask_order import STUDIES_AT_ONCE, AskOrder
from tunefleet.scheduler.state.compile_queue import CompileQueue
from tunefleet.scheduler.state.costs import Costs
from tunefleet.scheduler.state.discovery import Discovery
from tunefleet.scheduler.state.doubts import Doubts
from tunefleet.scheduler.state.finals import Confirmations, FinalsQueue, cases_to_confirm
from tunefleet.scheduler.state.operations import OperationTimes
from tunefleet.scheduler.state.pending_trial import PendingTrial
from tunefleet.scheduler.state.studies import Studies
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.trial_queue import TrialQueue
from tunefleet.search_spaces.strategy import Capacity
from tunefleet.workers import protocol as p

_CONFIGS_ASKED_AT_ONCE = 16
# How many new trials to keep queued. Under a budget the queue is short, so that it follows the latest priorities.
_LEAST_QUEUED = 256
_QUEUED_PER_DEVICE = 32
_QUEUED_PER_DEVICE_ON_BUDGET = 8
# How many configs the strategies are told that they may have pending, to keep the fleet busy.
_LEAST_WINDOW = 16
_WINDOW_PER_DEVICE = 8
_WINDOW_PER_COMPILER = 2


class Stage(enum.Enum):
    DISCOVERY = enum.auto()
    PLANNING = enum.auto()  # `Open` has gone to the driver, and `Opened` has not come back.
    TUNING = enum.auto()


class TargetState:
    """One target's workers, studies and queues. The machine, its dispatcher and its budget call it."""

    def __init__(self, target: Target, spec: JobSpec, budgeted: bool) -> None:
        self.target = target
        self.budgeted = budgeted
        self.stage = Stage.DISCOVERY
        self.devices: dict[str, str] = {}  # each device worker's compile cache, by the worker's name
        # The compile workers that can build for it, each with the backends that it can't build for.
        self.compilers: dict[str, frozenset[str]] = {}
        self.discovery = Discovery(target, spec)
        self.studies = Studies()
        self.ask_order = AskOrder(budgeted)
        self.new_trials = TrialQueue()  # never sent to a device
        self.retries = TrialQueue()  # sent before, and able to run again: after a compile, say, or a lost worker
        self.compiles = CompileQueue(budgeted)
        self.doubts = Doubts()
        self.finals = FinalsQueue()
        self.confirmations = Confirmations()
        self.operation_times = OperationTimes(spec.threshold)
        self.costs = Costs()

    @property
    def finished(self) -> bool:
        return self.stage is Stage.TUNING and not self.studies.unclosed

    def finals_need_s(self) -> float:
        """How long the finals still to come will take. A confirmation counts as one."""
        rechecks = len(self.studies.unclosed_rechecks)
        finals = len(self.studies.unclosed) - rechecks + len(self.confirmations.unconfirmed)
        return self.costs.finals_s(finals=finals, rechecks=rechecks, devices=len(self.devices))

    # Workers

    def add_device(self, worker: str, cache: str) -> None:
        self.devices[worker] = cache

    def add_compiler(self, worker: str, but_for: frozenset[str]) -> None:
        self.compilers[worker] = but_for

    def remove_worker(self, worker: str) -> None:
        self.devices.pop(worker, None)
        self.compilers.pop(worker, None)
        self.retries.add(doubt.trial for doubt in self.doubts.of_worker(worker))

    # To and from the driver

    def take_instructions(self) -> list[e.Instruction]:
        """What the driver has yet to hear: errors from discovery, closed studies, and the end of discovery."""
        instructions: list[e.Instruction] = [
            e.Report(self.target, error.case, error) for error in self.discovery.take_errors()
        ]
        if closed := self.studies.take_newly_closed():
            instructions += map(e.Conclude, closed)
            instructions += self.operation_times.take_settled(closed, self.studies)
        if self.stage is Stage.DISCOVERY and not self.discovery.unanswered:
            self.stage = Stage.PLANNING
            earlier = self.discovery.earlier_answers if self.discovery.earlier_cases else None
            instructions.append(e.Open(self.target, self.discovery.discovered, earlier))
        return instructions

    def discover_earlier_cases(self, tasks: list[p.Discover]) -> None:
        self.stage = Stage.DISCOVERY
        self.discovery.start_second_round(tasks)

    def open(self, studies: list[Study]) -> None:
        self.stage = Stage.TUNING
        self.discovery.forget_answers()
        self.studies = Studies(studies)
        self.ask_order.start(studies)
        for study in self.studies.unclosed:
            self.confirmations.expect(cases_to_confirm(study))

    # Searches

    def refill(self) -> None:
        """Asks strategies until the queue is long enough, and sends studies that are done to their finals."""
        to_feed_compilers = len(self.compilers) * self.compiles.group_size
        if self.budgeted:
            wanted = max(_QUEUED_PER_DEVICE_ON_BUDGET * len(self.devices), to_feed_compilers)
        else:
            wanted = max(_LEAST_QUEUED, _QUEUED_PER_DEVICE * len(self.devices), to_feed_compilers)
        while self.ask_order and self.new_trials.size < wanted:
            study = self.ask_order.pop()
            trials = self._ask(study) if study.phase is Phase.SEARCH else []
            if trials:
                self.new_trials.add(trials)
                self.ask_order.wake(study)
            elif not study.pending and not study.revalidations:
                for done in self.ask_order.mark_idle(study):
                    self._end_search(done)

    def _ask(self, study: Study) -> list[PendingTrial]:
        if self.ask_order.awaits_revalidation(study):
            self.ask_order.mark_revalidations_queued(study)
            return list(study.revalidations)
        if not self.budgeted or study.best is not None:
            return study.ask(_CONFIGS_ASKED_AT_ONCE, self._capacity())
        # Under a budget, every study gets one valid config before any gets more.
        if self.finals.urgent and study.pending:
            return []
        return study.ask(1, self._capacity())

    def _capacity(self) -> Capacity:
        """One search's share of the fleet."""
        devices = max(len(self.devices), 1)
        compilers = max(len(self.compilers), 1)
        sharing = min(max(len(self.studies.in_search), 1), STUDIES_AT_ONCE)
        fleet_window = max(_WINDOW_PER_COMPILER * compilers, _WINDOW_PER_DEVICE * devices)
        config_s = None
        if self.costs.trials:
            trial_s = self.costs.trials_s / self.costs.trials
            config_s = max(trial_s * sharing / devices, self.compiles.mean_s / compilers)
        return Capacity(max(_LEAST_WINDOW, math.ceil(fleet_window / sharing)), config_s)

    def record(self, trial: PendingTrial, outcome: Outcome, *, doubtful: bool = False) -> list[e.Save]:
        """Ends a trial with its outcome. Returns what to store."""
        study = trial.study
        saves = []
        if study.record(trial, outcome, doubtful=doubtful):
            if outcome.status is Status.OK and trial.config in study.plan.outside_space:
                outcome = dataclasses.replace(outcome, message=OUTSIDE_SPACE)
            saves.append(e.Save(trial.case_search.id, trial.config, outcome, first=trial.mode is p.TrialMode.FULL))
        if study.failure is not None:
            self.abandon(study, study.failure)
        self._after_trial(trial)
        return saves

    def refuse(self, trial: PendingTrial) -> None:
        """Ends a trial whose config the space's ``where`` condition refuses."""
        trial.study.refuse(trial)
        self._after_trial(trial)

    def _after_trial(self, trial: PendingTrial) -> None:
        if not trial.vetting:
            self.ask_order.wake(trial.study)
        elif not trial.study.vettings:
            self.finals.put_back(trial.study)

    def drop_stragglers(self, now_s: float) -> None:
        """A search that has an answer, and may skip configs, does not wait for slow compiles alone."""
        late = self.compiles.stragglers(now_s)
        for trial in late:
            study = trial.study
            if not trial.wanted or trial.vetting or trial.mode is p.TrialMode.REVALIDATE:
                continue
            if study.best is None or study.waits_for_every_config or trial.config in study.plan.start_configs:
                continue
            late_configs = {other.config for other in late if other.study is study}
            if study.pending.keys() <= late_configs:
                study.drop(trial.config, counts_as_tried=True)
                self.ask_order.wake(study)

    def stop_search(self, study: Study, *, abandoned: bool = False) -> None:
        """Ends a search where it stands."""
        study.stop(abandoned=abandoned)
        # Requeue it so that `refill` marks it idle; studies that share a model finish together.
        self.ask_order.wake(study)
        self._end_search(study)

    def _end_search(self, study: Study) -> None:
        self.studies.end_search(study)
        self.finals.add(study)
        for case in study.set_aside_broken_cases():
            self._detach(study, case)

    def abandon(self, study: Study, reason: str | None) -> None:
        """Closes a study with no winner, and leaves the store's answer as it is."""
        if study.phase is Phase.CLOSED:
            return
        if study.phase is Phase.SEARCH:
            self.stop_search(study, abandoned=True)
        study.abandon(reason)
        self.studies.close(study)
        self._queue_confirmations(cases_to_confirm(study))

    # Cases that drop out

    def give_up_case(self, case: Case, reason: str) -> None:
        """A case can't be run any more. Each study that has other cases of the job goes on with those."""
        self.confirmations.mark_done(case)
        for study in self.studies.open_ones():
            own_cases = [each.case for each in study.searches]
            if own_cases == [case]:
                self.abandon(study, reason)
                continue
            was_vetting = bool(study.vettings)
            study.give_up_case(case, reason)
            if was_vetting and not study.vettings:
                self.finals.put_back(study)
            if case in own_cases:
                self._detach(study, case)
                self.ask_order.wake(study)
                self._close_if_confirmed(study)

    def _detach(self, study: Study, case: Case) -> None:
        self.studies.detach(study, case)
        if case in self.studies.by_case:
            self._queue_confirmations([case])
        else:
            self.confirmations.mark_done(case)

    # Finals

    def reject_finalist(self, study: Study, reply: p.Measured) -> list[e.Save]:
        """A config that had passed has failed in a final. Returns what to store."""
        assert reply.outcome is not None
        saves = []
        for case_search in study.searches:
            result = case_search.results.get(reply.config)
            if case_search.case != reply.case or result is None or result.status is not Status.OK:
                continue
            if reply.may_be_workers_fault:
                study.record_doubtful_failure(case_search, reply.config, reply.outcome)
            elif study.record_later_failure(case_search, reply.config, reply.outcome):
                saves.append(e.Save(case_search.id, reply.config, reply.outcome, first=False))
        if study.failure is not None:
            self.abandon(study, study.failure)
        return saves

    def on_decided(self, study: Study, task: p.Final, decided: p.Decided, *, took_s: float) -> None:
        if study.phase is not Phase.FINAL:
            return  # It was abandoned while its final ran.
        if len(task.pinned_cases) != len(study.searches):  # A case was given up while it ran.
            self.finals.put_back(study)
            return
        if decided.winner is None:
            study.exclude(task.finalists)
            self.finals.put_back(study)
            return
        self.costs.add_final(study.plan.mode, took_s)
        study.set_winner(task, decided)
        self.end_final(study)

    def end_final(self, study: Study) -> None:
        """The study has its winner, or no config is left that could be one."""
        study.end_final()
        if study.winner is None or not cases_to_confirm(study):
            self.studies.close(study)
        self._queue_confirmations(cases_to_confirm(study))

    # Checking a case's winners together

    def winners_of(self, case: Case) -> dict[p.KernelKey, Config]:
        studies = self.studies.by_case.get(case, ())
        return {study.plan.kernel_key: study.winner.config for study in studies if study.winner is not None}

    def _queue_confirmations(self, cases: Iterable[Case]) -> None:
        """Queues each of the cases that has a winner to confirm, and no kernel still undecided."""
        for case in cases:
            phases = {other.phase for other in self.studies.by_case[case]}
            if Phase.DECIDED in phases and phases <= {Phase.DECIDED, Phase.CLOSED}:
                self.confirmations.add(case)

    def on_confirmed(self, task: p.Confirm, confirmed: p.Confirmed) -> list[e.Report]:
        """Returns what to report. A later report on the same case replaces it."""
        case = task.pinned_case.case
        if case not in self.confirmations.unconfirmed:
            return []  # It was given up while it ran.
        if task.winners != self.winners_of(case):
            self.confirmations.put_back(case)  # The confirmation of another case has changed one of them.
            return []
        self.confirmations.mark_done(case)
        self.operation_times.add(task, confirmed)
        decided = [study for study in self.studies.by_case[case] if study.phase is Phase.DECIDED]
        if confirmed.failure is not None:
            for study in decided:
                study.revoke_winner(f"the winners of {case} fail together: {confirmed.failure}")
                self.studies.close(study)
        elif confirmed.defaults_are_faster:
            self._fall_back_to_defaults(decided)
        for study in decided:
            self._close_if_confirmed(study)
        return [e.Report(self.target, case, confirmed)]

    def _fall_back_to_defaults(self, studies: list[Study]) -> None:
        """Each case whose winners change is confirmed again, so that what is checked and timed is what has won."""
        for study in studies:
            if study.fall_back_to_default():
                self.confirmations.expect(cases_to_confirm(study))
                self._queue_confirmations(cases_to_confirm(study))

    def _close_if_confirmed(self, study: Study) -> None:
        if study.phase is Phase.DECIDED and self.confirmations.unconfirmed.isdisjoint(cases_to_confirm(study)):
            self.studies.close(study)
