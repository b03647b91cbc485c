"""The scheduler's decisions, as a pure state machine: events in, instructions out, and no I/O or clock."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from tunefleet.errors import Unavailable
from tunefleet.model import Case, Fields, Outcome, Status, Target
from tunefleet.scheduler.job_spec import JobSpec, SearchSettings
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import endless, invariants
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.budget import Budget
from tunefleet.scheduler.state.compile_queue import BuildState
from tunefleet.scheduler.state.dispatch import Dispatcher
from tunefleet.scheduler.state.doubts import Doubt
from tunefleet.scheduler.state.ending import Ending
from tunefleet.scheduler.state.pending_trial import PendingTrial
from tunefleet.scheduler.state.study_plan import StudyMode
from tunefleet.scheduler.state.target import TargetState
from tunefleet.scheduler.state.workers import Assignment, Worker, Workers, backends_beyond, can_compile_for
from tunefleet.workers import blame
from tunefleet.workers import protocol as p

_LONG_QUEUE_S = 2.0  # Jobs on one device take turns trial by trial, which is not worth a word.


class Machine:
    """All the scheduling state of one job. Only ``handle`` changes it; the driver reads it to show progress."""

    def __init__(
        self, spec: JobSpec, options: Options, *, elastic: bool = False, dry_run: bool = False, prefetch: int = 0
    ) -> None:
        """``elastic``: workers may join at any time. ``prefetch``: see ``Dispatcher``."""
        self.targets: dict[Target, TargetState] = {}
        self.workers = Workers()
        self.cache_misses = 0  # compiles that devices' own processes had to do
        self._spec = spec
        self._budget_s = None if dry_run else options.budget
        self._wait_s = options.wait
        self._options = options
        self._budgets: dict[TargetState, Budget] = {}
        self._dispatcher = Dispatcher(self.workers, prefetch)
        self._ending = Ending(options, elastic=elastic, dry_run=dry_run)
        # For a target and a workload, the workers that have had a streak of errors while running only that workload.
        self._victims: dict[tuple[Target, str | None], set[str]] = collections.defaultdict(set)
        self._told: set[str] = set()
        self._now_s = 0.0
        self._instructions: list[e.Instruction] = []  # of the current step

    def handle(self, events: Iterable[e.Event]) -> list[e.Instruction]:
        """One step. The instructions are to be performed in order."""
        self._instructions = []
        pool_status = None
        for event in events:
            match event:
                case e.Replied():
                    self._on_reply(event)
                case e.Tick():
                    self._on_tick(event.now_s)
                case e.Joined() if event.worker not in self.workers.by_name:
                    self._on_joined(event.worker, event.hello)
                case e.Lost() if event.worker in self.workers.by_name:
                    self._remove(self.workers.by_name[event.worker])
                case e.Opened():
                    self.targets[event.target].open(event.studies)
                case e.EarlierCasesWanted():
                    self.targets[event.target].discover_earlier_cases(event.tasks)
                case e.CompilesBegun():
                    self._on_compiles_begun(event)
                case e.PoolStatus():
                    pool_status = event
        states = self.targets.values()
        self._instructions += self._dispatcher.dispatch(states, self._now_s)
        while any(self._settle_a_doubt(state) for state in states):
            self._instructions += self._dispatcher.dispatch(states, self._now_s)
        for state in states:
            self._instructions += state.take_instructions()
        self._instructions += self._ending.decide(states, self._now_s, pool_status)
        return self._instructions

    def check_invariants(self) -> None:
        """Raises ``BrokenInvariant`` if the parts of the state disagree. It reads all of it, so it is for tests."""
        invariants.check(self.workers, self.targets.values())

    # Workers

    def _on_joined(self, name: str, hello: p.Hello) -> None:
        if hello.target is None:
            self.workers.add(Worker(name, hello, state=None))
            for state in self.targets.values():
                if can_compile_for(hello, state.target):
                    state.add_compiler(name, but_for=backends_beyond(hello, state.target))
        else:
            state = self.targets.get(hello.target) or self._add_target(hello.target)
            self.workers.add(Worker(name, hello, state))
            state.add_device(name, hello.cache)

    def _add_target(self, target: Target) -> TargetState:
        state = self.targets[target] = TargetState(target, self._spec, budgeted=self._budget_s is not None)
        if self._budget_s is not None:
            self._budgets[state] = Budget(state, self._spec, self._budget_s)
        for worker in self.workers:
            if worker.state is None and can_compile_for(worker.hello, target):
                state.add_compiler(worker.name, but_for=backends_beyond(worker.hello, target))
        return state

    def _retire(self, worker: Worker, reason: str) -> None:
        self._remove(worker)
        self._instructions.append(e.Retire(worker.name, reason))

    def _remove(self, worker: Worker) -> None:
        self._release(worker)
        self.workers.remove(worker)
        for state in self.targets.values():
            state.remove_worker(worker.name)

    def _release(self, worker: Worker) -> None:
        """Ends the worker's task, and puts back whatever it left unanswered."""
        assignment = self.workers.release(worker)
        if assignment is None:
            return
        task, state, study = assignment.task, assignment.state, assignment.study
        took_s = self._now_s - assignment.sent_s
        if isinstance(task, p.Compile):
            state.compiles.put_back(task.builds)
        elif isinstance(task, p.Measure):
            assert study is not None
            state.retries.add(assignment.trials.values())
            study.add_device_time(took_s)
        elif assignment.calibration:
            state.costs.add_final(StudyMode.SEARCH, took_s)
            state.finals.end_calibration()
        elif not assignment.answered:
            if isinstance(task, p.Inspect | p.Discover):
                state.discovery.put_back(task)
            elif isinstance(task, p.Confirm):
                state.confirmations.put_back(task.pinned_case.case)
            elif study is not None:
                state.finals.put_back(study)

    # Replies

    def _on_reply(self, event: e.Replied) -> None:
        assignment = self.workers.assignments.get(event.worker)
        if assignment is None or assignment.number != event.number:
            return  # Its task has ended, or its worker has left the job.
        worker = self.workers.by_name[event.worker]
        reply, task = event.reply, assignment.task
        match reply:
            case p.Measured() if isinstance(task, p.Final):
                assert assignment.study is not None
                self._instructions += assignment.state.reject_finalist(assignment.study, reply)
            case p.Measured():
                self._on_measured(worker, assignment, reply)
            case p.CompileNeeded():
                self._on_compile_needed(worker, assignment, reply)
            case p.Built() if isinstance(task, p.Compile):
                self._on_built(worker, assignment.state, reply, group=len(task.builds))
            case p.Queued():
                self._on_queued(worker, assignment, reply)
                return
            case p.Done():
                if not assignment.had_worker_error:
                    worker.clear_errors()
                self._release(worker)
            case p.WorkerError():
                self._on_worker_error(worker, assignment, reply)
            case _ if not assignment.answered:
                self._on_answer(assignment, reply)
        assignment.mark_heard(self._now_s)

    def _on_queued(self, worker: Worker, assignment: Assignment, queued: p.Queued) -> None:
        if queued.waited_s >= _LONG_QUEUE_S and queued.message not in self._told:
            self._told.add(queued.message)
            self._instructions.append(e.Tell(queued.message))
        if self._wait_s is not None and queued.waited_s >= self._wait_s:
            self._retire(worker, f"another job has held the device's lock for {self._wait_s:g} s")
        elif budget := self._budgets.get(assignment.state):
            budget.on_queued(self._now_s)

    def _on_answer(self, assignment: Assignment, reply: p.Reply) -> None:
        """Handles the replies of which a task has only one."""
        task, state, study = assignment.task, assignment.state, assignment.study
        match reply:
            case p.Signature() | p.Discovered():
                self._answer_discovery(assignment, reply)
            case p.WorkloadError():
                self._on_workload_error(assignment, reply)
            case p.Decided() if isinstance(task, p.Final) and study is not None and not assignment.calibration:
                assignment.mark_answered()
                state.on_decided(study, task, reply, took_s=max(reply.device_s, self._now_s - assignment.sent_s))
            case p.Confirmed() if isinstance(task, p.Confirm):
                assignment.mark_answered()
                self._instructions += state.on_confirmed(task, reply)

    def _answer_discovery(self, assignment: Assignment, reply: p.Signature | p.Discovered | p.WorkloadError) -> None:
        assert isinstance(assignment.task, p.Inspect | p.Discover)
        assignment.mark_answered()
        state, case, options = assignment.state, assignment.task.case, self._options
        if isinstance(reply, p.Discovered) and state.discovery.is_to_be_searched(case):
            settings = self._spec.settings(state.target, case) or SearchSettings(options.strategy, options.trials)
            reply = endless.refusal(reply, settings, has_budget=options.budget is not None) or reply
        state.compiles.clear_announced()
        state.discovery.answer(assignment.task, reply)

    # Trials and their compiles

    def _on_compile_needed(self, worker: Worker, assignment: Assignment, request: p.CompileNeeded) -> None:
        state = assignment.state
        trial = assignment.take_trial(request.config)
        if trial is None:
            if not request.wanted:
                state.compiles.prefetch(request)
        elif state.compiles.need(request, trial, worker.hello.cache) is not BuildState.PENDING:
            self._after_compile(state, trial, state.compiles.failure_of(request.build.id))

    def _on_compiles_begun(self, event: e.CompilesBegun) -> None:
        state = self.targets[event.target]
        for name, (number, requests) in event.running.items():
            task = p.Compile(state.compiles.adopt(requests, self._now_s))
            assignment = Assignment(number, task, state, sent_s=self._now_s, heard_s=self._now_s)
            self.workers.assign(self.workers.by_name[name], assignment)
        for request in event.queued:
            state.compiles.prefetch(request)

    def _on_built(self, worker: Worker, state: TargetState, built: p.Built, *, group: int) -> None:
        for trial in state.compiles.finish(built, cache=worker.hello.cache, now_s=self._now_s, group=group):
            self._after_compile(state, trial, built.failure)

    def _after_compile(self, state: TargetState, trial: PendingTrial, failure: Outcome | None) -> None:
        if failure is None:
            state.retries.add([trial])
        elif trial.wanted:  # The same failure, recorded for another trial, may just have closed its study.
            self._instructions += state.record(trial, failure)

    def _on_measured(self, worker: Worker, assignment: Assignment, reply: p.Measured) -> None:
        trial = assignment.take_trial(reply.config)
        if trial is None:
            return
        task, state, outcome = assignment.task, assignment.state, reply.outcome
        self.cache_misses += reply.local_compiles
        if outcome is None:
            state.refuse(trial)
            return
        state.costs.add_trial(trial.mode, outcome)
        if outcome.status is Status.OK:
            if trial.failed_on is not None and trial.failed_on != worker.name:
                self._on_disagreement(trial.failed_on)
            self._instructions += state.record(trial, outcome)
            if trial.mode is p.TrialMode.FULL:
                self._store_as_configs_errors(state, state.doubts.cleared_by_pass(worker.name, reply.case.workload))
            return

        assert isinstance(task, p.Measure)
        # Configs that are known to be good do not speak for the host's compilers or its disk.
        known_good = 0 if reply.may_be_workers_fault else len(task.known_good)
        if trial.failed_on is None and blame.needs_second_opinion(
            outcome.status, known_good=known_good, devices=len(state.devices)
        ):
            trial.seek_second_opinion(failed_on=worker.name)
            state.retries.add([trial])
            return
        if reply.may_be_workers_fault:
            state.doubts.hold(Doubt(trial, outcome, worker.name))
            return
        self._instructions += state.record(trial, outcome)
        if state in self._budgets:
            self._budgets[state].on_failed_trial(trial.study, self._now_s - assignment.heard_s, outcome.status)

    # Errors that may be a config's or its worker's

    def _settle_a_doubt(self, state: TargetState) -> bool:
        """Returns whether there was one on which the evidence is in."""
        verdict = state.doubts.next_verdict(may_propose=lambda study: study.is_searching and study in state.ask_order)
        if verdict is None:
            return False
        culprit, doubts = verdict
        if culprit is blame.Culprit.CONFIG:
            self._store_as_configs_errors(state, doubts)
            return True
        state.retries.add(doubt.trial for doubt in doubts)
        last = doubts[-1]
        worker = self.workers.by_name[last.worker]
        if last.trial.vetting:  # The finalists have passed the job's own cases, so the trouble is with that one.
            state.give_up_case(last.trial.case_search.case, last.outcome.message)
            return True
        victims = self._victims[state.target, last.workload]
        is_one_workloads = len(self._spec.workloads) > 1 and len({doubt.workload for doubt in doubts}) == 1
        if is_one_workloads and blame.workload_is_likelier(victims - {worker.name}, devices=len(state.devices)):
            self._give_up_workload(state, last.workload, f"{last.workload}: {last.outcome.message}")
            return True
        if is_one_workloads:
            victims.add(worker.name)
        self._retire(worker, last.outcome.message)
        return True

    def _store_as_configs_errors(self, state: TargetState, doubts: list[Doubt]) -> None:
        for doubt in doubts:
            if doubt.trial.wanted:  # An earlier one may just have closed its study.
                self._instructions += state.record(doubt.trial, doubt.outcome, doubtful=True)

    # Failures that are not a config's

    def _on_disagreement(self, name: str) -> None:
        """A config that failed on the named device has passed on another."""
        worker = self.workers.by_name.get(name)
        if worker is None:
            return
        worker.add_disagreement()
        if blame.device_is_unreliable(worker.disagreements):
            self._retire(worker, "the device fails configs that pass on another")

    def _on_worker_error(self, worker: Worker, assignment: Assignment, error: p.WorkerError) -> None:
        state = assignment.state
        workload = p.workload_of(assignment.task)
        workloads = len(self._spec.workloads)
        assignment.mark_worker_error()
        worker.add_error(workload)
        victims = self._victims[state.target, workload]
        culprit = blame.for_worker_errors(
            worker.error_streak,
            fatal=error.fatal,
            other_victims=victims - {worker.name},
            devices=len(state.devices),
            workloads=workloads,
        )
        if culprit is None:
            return
        cases = _cases_of(assignment.task)
        if not error.fatal and not state.discovery.earlier_cases.isdisjoint(cases):
            # Another job's case never costs this one a worker. If the worker is bad, the job's own cases will show it.
            worker.clear_errors()
            self._on_workload_error(assignment, p.WorkloadError(cases[0], error.message))
            return
        if not error.fatal and blame.is_one_workloads_streak(worker.error_streak, workloads):
            victims.add(worker.name)
        if culprit is blame.Culprit.WORKER:
            self._retire(worker, error.message)
            return
        assert workload is not None
        worker.clear_errors()
        message = f"{workload}: {error.message}"
        # Worker errors can condemn a workload after its task has been answered, and discovery must count that once.
        if isinstance(assignment.task, p.Inspect | p.Discover) and not assignment.answered:
            self._answer_discovery(assignment, p.WorkloadError(cases[0], message, Unavailable.exit_code))
            state.discovery.drop_workload(workload, message, Unavailable.exit_code)
        else:
            self._give_up_workload(state, workload, message)

    def _give_up_workload(self, state: TargetState, workload: str, message: str) -> None:
        case = Case(workload, Fields())
        self._instructions.append(e.Report(state.target, case, p.WorkloadError(case, message, Unavailable.exit_code)))
        state.discovery.drop_workload(workload, message, Unavailable.exit_code)
        for case in state.studies.cases_of(workload):
            state.give_up_case(case, message)

    def _on_workload_error(self, assignment: Assignment, error: p.WorkloadError) -> None:
        """What else the task was to do is put back when it ends."""
        state = assignment.state
        if isinstance(assignment.task, p.Inspect | p.Discover):
            if not assignment.answered:
                self._answer_discovery(assignment, error)
            return
        cases = _cases_of(assignment.task)
        for case in [error.case] if error.case in cases else cases:
            if case in state.studies.by_case:
                self._instructions.append(e.Report(state.target, case, error))
                if error.kind is not None:  # No config can be judged on this case, so none may win its key.
                    for study in list(state.studies.by_case[case]):
                        state.abandon(study, error.message)
            state.give_up_case(case, error.message)

    # Time

    def _on_tick(self, now_s: float) -> None:
        self._now_s = now_s
        for state in self.targets.values():
            if state in self._budgets and not state.finished:
                self._budgets[state].enforce(now_s)
                self._cancel_overdue_tasks(state)
            state.drop_stragglers(now_s)

    def _cancel_overdue_tasks(self, state: TargetState) -> None:
        for worker in self.workers:
            assignment = self.workers.assignments.get(worker.name)
            if assignment is None or assignment.state is not state or assignment.cancelled or assignment.answered:
                continue
            overdue = self._budgets[state].overdue(assignment, self._now_s)
            if overdue is None:
                continue
            if overdue.error is not None:
                self._answer_discovery(assignment, overdue.error)
            assignment.mark_cancelled()
            self._instructions.append(e.Cancel(worker.name, assignment.number))


def _cases_of(task: p.Task) -> list[Case]:
    if isinstance(task, p.Compile | p.Warm):
        return []
    if isinstance(task, p.Final):
        return [each.case for each in task.pinned_cases]
    return [task.pinned_case.case if isinstance(task, p.Measure | p.Confirm) else task.case]
