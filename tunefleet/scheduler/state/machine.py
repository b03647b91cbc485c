"""The scheduler's decisions, as a pure state machine: events in, instructions out, and no I/O or clock."""

from __future__ import annotations

from collections.abc import Iterable

from tunefleet.model import Case, Fields, Outcome, Status, Target
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.budget import Budget
from tunefleet.scheduler.state.dispatch import Dispatcher, Worker
from tunefleet.scheduler.state.study import PendingTrial
from tunefleet.scheduler.state.target import TargetState
from tunefleet.workers import protocol as p

_FAULTS_IN_A_ROW = 3
_STRIKES = 2


def can_compile_for(hello: p.Hello, target: Target) -> bool:
    """A compile needs the target's compilers, though not its build of torch. Code for a CPU needs that very model."""
    same = all(hello.toolchain.get(name) == v for name, v in target.toolchain.items() if not name.startswith("torch"))
    return same and (target.arch != "cpu" or hello.cpu == target.device)


class Machine:
    def __init__(self, spec: JobSpec, budget_s: float | None = None, prefetch: int = 0) -> None:
        self._roster, self._budget_s = spec, budget_s
        self._budgets: dict[TargetState, Budget] = {}
        self.lanes: dict[Target, TargetState] = {}
        self._workers: dict[str, Worker] = {}
        self._dispatcher = Dispatcher(prefetch)
        self._out: list[e.Instruction] = []
        self.now_s = 0.0
        self.cache_misses = 0

    def handle(self, events: Iterable[e.Event]) -> list[e.Instruction]:
        for event in events:
            match event:
                case e.Replied(name, number, reply):
                    worker = self._workers.get(name)
                    if worker is not None and worker.task is not None and worker.number == number:
                        self._on_reply(worker, reply)
                        worker.heard_s = self.now_s
                case e.Tick():
                    self._on_tick(event.now_s)
                case e.Joined() if event.worker not in self._workers:
                    self._on_join(Worker(event.worker, event.hello))
                case e.Lost() if event.worker in self._workers:
                    self._remove(self._workers[event.worker])
                case e.Opened():
                    self.lanes[event.target].open(event.studies)
        self._out += self._dispatcher.dispatch(self.lanes.values(), self.now_s)
        for lane in self.lanes.values():
            intake = lane.intake
            self._out += (e.Report(lane.target, mistake.case, mistake) for mistake in intake.mistakes)
            self._out += map(e.Conclude, lane.concluded)
            intake.mistakes, lane.concluded = [], []
            if not intake.unanswered and not lane.opening:
                self._out.append(e.Open(lane.target, intake.described))
                lane.opening, intake.described = True, []
        out, self._out = self._out, []
        return out

    # Workers

    def _on_join(self, worker: Worker) -> None:
        self._workers[worker.name] = self._dispatcher.idle[worker.name] = worker
        target = worker.hello.target
        if target is not None:
            if target not in self.lanes:
                lane = self.lanes[target] = TargetState(target, self._roster, self._budget_s is not None)
                if self._budget_s is not None:
                    self._budgets[lane] = Budget(lane, self._budget_s, self._roster.nightly)
            worker.lane = self.lanes[target]
            worker.lane.devices.add(worker.name)
            worker.lane.caches[worker.hello.cache] += 1
        for lane in self.lanes.values() if target is None else [self.lanes[target]]:
            for other in [worker] if target is None else self._workers.values():
                if other.hello.target is None and can_compile_for(other.hello, lane.target):
                    lane.compilers.add(other.name)

    def _remove(self, worker: Worker, reason: str | None = None) -> None:
        self._release(worker)
        del self._workers[worker.name]
        self._dispatcher.idle.pop(worker.name, None)
        for lane in self.lanes.values():
            lane.compilers.discard(worker.name)
            if worker.name in lane.devices:
                lane.devices.remove(worker.name)
                lane.caches.subtract([worker.hello.cache])
        if reason is not None:
            self._out.append(e.Retire(worker.name, reason))

    def _release(self, worker: Worker) -> None:
        """Ends the worker's task, and puts back whatever it left unanswered."""
        task, lane = worker.task, worker.lane
        worker.task = None
        self._dispatcher.idle[worker.name] = worker
        if task is None or lane is None:
            return
        if isinstance(task, p.Compile):
            lane.builds.put_back(task.builds)
        elif isinstance(task, p.Measure):
            lane.attempting -= len(worker.tickets) * worker.attempting
            lane.ready.add(worker.tickets.values())
            worker.tickets = {}
            assert worker.study is not None
            worker.study.spent_s += self.now_s - worker.sent_s
        elif worker.rehearsing:
            lane.final_times_s.append(self.now_s - worker.sent_s)
            lane.rehearsing = worker.rehearsing = False
        elif not worker.answered:
            if isinstance(task, p.Inspect | p.Discover):
                lane.intake.queue.appendleft(task)
            elif isinstance(task, p.Confirm):
                lane.confirms.appendleft(task.pinned_case.case)
            elif worker.study is not None:
                lane.queue_final(worker.study, first=True)

    # Replies

    def _on_reply(self, worker: Worker, reply: p.Reply) -> None:
        lane, task = worker.lane, worker.task
        assert lane is not None
        match reply:
            case p.Done():
                worker.faults *= worker.faulted
                self._release(worker)
            case p.WorkerError():
                self._on_fault(worker, lane, reply)
            case p.Measured() if isinstance(task, p.Final):
                self._on_rejected(worker, lane, reply)
            case p.Measured() | p.CompileNeeded():
                ticket = worker.tickets.pop(reply.config, None)
                lane.attempting -= ticket is not None and worker.attempting
                ticket = None if ticket is None or ticket.void else ticket
                if isinstance(reply, p.CompileNeeded):
                    self._on_needs(worker, lane, reply, ticket)
                elif ticket is not None:
                    self._on_measured(worker, lane, reply, ticket)
            case p.Built() if isinstance(task, p.Compile):
                for ticket in lane.builds.finish(reply, worker.hello.cache, self.now_s, len(task.builds)):
                    self._settle(lane, ticket, reply.failure)
            case _ if worker.answered:
                pass
            case p.Signature() | p.Discovered():
                self._on_intake(worker, lane, reply)
            case p.WorkloadError():
                self._on_mistake(worker, lane, reply)
            case p.Decided() if isinstance(task, p.Final) and worker.study is not None and not worker.rehearsing:
                worker.answered = True
                lane.on_decided(worker.study, task, reply, max(reply.device_s, self.now_s - worker.sent_s))
            case p.Confirmed() if isinstance(task, p.Confirm):
                worker.answered = True
                self._out.append(e.Report(lane.target, task.pinned_case.case, reply))
                lane.on_confirmed(task.pinned_case.case, reply.failure)

    def _on_intake(
        self, worker: Worker, lane: TargetState, reply: p.Signature | p.Discovered | p.WorkloadError
    ) -> None:
        worker.answered, lane.foreseen = True, 0
        lane.intake.answer(reply)

    def _on_fault(self, worker: Worker, lane: TargetState, fault: p.WorkerError) -> None:
        workload = p.workload_of(worker.task)
        worker.faults.append(workload)
        worker.faulted = True
        if not fault.fatal and len(worker.faults) < _FAULTS_IN_A_ROW:
            return
        if not fault.fatal and lane.several_workloads and workload is not None and set(worker.faults) == {workload}:
            # Once it has stopped a second worker, or would stop the last, the workload is the likelier cause.
            lane.faults[workload].add(worker.name)
            if len(lane.faults[workload]) > 1 or len(lane.devices) == 1:
                worker.faults = []
                self._on_mistake(
                    worker, lane, p.WorkloadError(Case(workload, Fields()), f"{workload}: {fault.message}", 3)
                )
                lane.intake.drop(lambda case: case.workload == workload)
                for study in (c for case, cs in lane.by_case.items() if case.workload == workload for c in cs):
                    lane.abandon(study, f"{workload}: {fault.message}")
                return
        self._remove(worker, fault.message)

    def _on_needs(self, worker: Worker, lane: TargetState, needs: p.CompileNeeded, ticket: PendingTrial | None) -> None:
        if ticket is not None or not needs.wanted:
            lane.foreseen = needs.more
            verdict = lane.builds.need(needs, ticket, worker.hello.cache, self._budget_s is not None)
            if verdict and ticket is not None:
                self._settle(lane, ticket, verdict if isinstance(verdict, Outcome) else None)

    def _settle(self, lane: TargetState, ticket: PendingTrial, failure: Outcome | None) -> None:
        """A ticket's compile is over."""
        if failure is None:
            lane.ready.add([ticket])
        elif not ticket.void:
            self._record(lane, ticket, failure)

    def _on_measured(self, worker: Worker, lane: TargetState, reply: p.Measured, ticket: PendingTrial) -> None:
        outcome = reply.outcome
        self.cache_misses += reply.local_compiles
        if outcome is None:
            ticket.study.refuse(ticket)
            return lane.wake(ticket.study)
        lane.trials += not ticket.again
        lane.trial_s += outcome.device_s
        lane.recent_trials_s += [outcome.device_s] * (outcome.timing is not None)
        assert isinstance(worker.task, p.Measure)
        at_run_time = outcome.status not in (Status.OK, Status.COMPILE_ERROR)
        if at_run_time and len(worker.task.known_good) < 2 and len(lane.devices) > 1 and ticket.doubter is None:
            # Nothing yet shows that this device is sound, so another gives a second opinion.
            ticket.doubter = worker.name
            return lane.ready.add([ticket])
        doubter = self._workers.get(ticket.doubter or "")
        if doubter is not None and doubter is not worker and outcome.status is Status.OK:
            doubter.strikes += 1
            if doubter.strikes >= _STRIKES:
                self._remove(doubter, "the device fails configs that pass on another")
        self._record(lane, ticket, outcome)
        if outcome.status is not Status.OK and lane in self._budgets:
            self._budgets[lane].note_failure(ticket.study, self.now_s - worker.heard_s, outcome.status)
        return None

    def _record(self, lane: TargetState, ticket: PendingTrial, outcome: Outcome) -> None:
        study = ticket.study
        if not ticket.again:
            study.tell(ticket, outcome)
        if not ticket.again or study.tell_rerun(ticket, outcome):
            self._out.append(e.Save(ticket.heat.id, ticket.config, outcome, first=not ticket.again))
        if study.failure is not None:
            lane.abandon(study, study.failure)
        lane.wake(study)

    def _on_rejected(self, worker: Worker, lane: TargetState, reply: p.Measured) -> None:
        study, outcome = worker.study, reply.outcome
        assert study is not None and outcome is not None
        for heat in study.heats:
            known = heat.known.get(reply.config)
            passed = heat.pinned_case.case == reply.case and known and known.status is Status.OK
            if passed and study.overturn(heat, reply.config, outcome):
                self._out.append(e.Save(heat.id, reply.config, outcome, first=False))
        if study.failure is not None:
            lane.abandon(study, study.failure)

    def _on_mistake(self, worker: Worker, lane: TargetState, mistake: p.WorkloadError) -> None:
        if isinstance(worker.task, p.Inspect | p.Discover):
            return self._on_intake(worker, lane, mistake)
        worker.answered = True
        self._out.append(e.Report(lane.target, mistake.case, mistake))
        for study in lane.by_case.get(mistake.case, ()):
            lane.abandon(study, mistake.message)
        return None

    # Time

    def _on_tick(self, now_s: float) -> None:
        self.now_s = now_s
        for lane in self.lanes.values():
            if lane in self._budgets and not lane.finished:
                self._keep_budget(lane, self._budgets[lane])
            late = lane.builds.stragglers(now_s)
            for ticket in late:
                study = ticket.study
                only_late = {other.config for other in late if other.study is study} >= study.tickets.keys()
                hasty = study.best and study.strategy and not study.strategy.patient
                if only_late and hasty and not ticket.void and not ticket.again:
                    study.drop(ticket.config, counts=True)
                    lane.wake(study)

    def _keep_budget(self, lane: TargetState, budget: Budget) -> None:
        budget.keep(self.now_s)
        for worker in self._workers.values():
            if worker.lane is lane and worker.task is not None and not (worker.cancelled or worker.answered):
                given_up = bool(worker.tickets) and all(ticket.void for ticket in worker.tickets.values())
                verdict = budget.overdue(worker.task, self.now_s - worker.sent_s, self.now_s, given_up)
                if isinstance(verdict, p.WorkloadError):
                    self._on_intake(worker, lane, verdict)
                if verdict:
                    worker.cancelled = True
                    self._out.append(e.Cancel(worker.name, worker.number))
