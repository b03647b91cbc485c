"""The scheduler's decisions, as a pure state machine: events in, instructions out, and no I/O or clock."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tunefleet.model import Case, Config, Outcome, Status, Target
from tunefleet.scheduler import events as e
from tunefleet.scheduler.contest import Contest, Phase, Ticket
from tunefleet.scheduler.lane import Lane
from tunefleet.workers import protocol as p

_FAULTS_IN_A_ROW = 3
_STRIKES = 2
_BATCH_S, _BATCH = 0.15, 32
_BACKLOG = 256  # of queued compiles, past which no new config is attempted


@dataclass(eq=False)
class _Worker:
    name: str
    hello: p.Hello
    number: int = 0
    task: p.Task | None = None
    lane: Lane | None = None
    contest: Contest | None = None
    tickets: dict[Config, Ticket] = field(default_factory=dict)
    attempting: bool = False
    answered: bool = False
    faults: int = 0
    faulted: bool = False
    strikes: int = 0


def can_compile_for(hello: p.Hello, target: Target) -> bool:
    """A compile needs the target's compilers, though not its build of torch. Code for a CPU needs that very model."""
    same = all(hello.toolchain.get(name) == v for name, v in target.toolchain.items() if not name.startswith("torch"))
    return same and (target.arch != "cpu" or hello.cpu == target.device)


class Machine:
    def __init__(
        self, cases: Sequence[Case], budget_s: float | None = None, prefetch: Callable[[Case], int] = lambda case: 0
    ) -> None:
        self._cases, self._budget_s, self._prefetch = cases, budget_s, prefetch
        self.lanes: dict[Target, Lane] = {}
        self._workers: dict[str, _Worker] = {}
        self._idle: dict[str, _Worker] = {}
        self._out: list[e.Instruction] = []
        self._number = 0
        self.now_s = 0.0
        self.cache_misses = 0

    @property
    def finished(self) -> bool:
        return bool(self.lanes) and all(lane.finished for lane in self.lanes.values())

    def handle(self, events: Iterable[e.Event]) -> list[e.Instruction]:
        for event in events:
            match event:
                case e.Replied(name, number, reply):
                    worker = self._workers.get(name)
                    if worker is not None and worker.task is not None and worker.number == number:
                        self._on_reply(worker, reply)
                case e.Tick():
                    self._on_tick(event.now_s)
                case e.Joined() if event.worker not in self._workers:
                    self._on_join(_Worker(event.worker, event.hello))
                case e.Lost() if event.worker in self._workers:
                    self._remove(self._workers[event.worker])
                case e.Opened():
                    self.lanes[event.target].open(event.contests)
        self._dispatch()
        for lane in self.lanes.values():
            self._out += map(e.Conclude, lane.concluded)
            lane.concluded.clear()
        out, self._out = self._out, []
        return out

    # Workers

    def _on_join(self, worker: _Worker) -> None:
        self._workers[worker.name] = self._idle[worker.name] = worker
        target = worker.hello.target
        if target is not None:
            if target not in self.lanes:
                self.lanes[target] = Lane(target, self._cases, self._budget_s is not None)
            worker.lane = self.lanes[target]
            worker.lane.devices.add(worker.name)
            worker.lane.caches[worker.hello.cache] += 1
        for lane in self.lanes.values() if target is None else [self.lanes[target]]:
            for other in [worker] if target is None else self._workers.values():
                if other.hello.target is None and can_compile_for(other.hello, lane.target):
                    lane.compilers.add(other.name)

    def _remove(self, worker: _Worker, reason: str | None = None) -> None:
        self._release(worker)
        del self._workers[worker.name]
        self._idle.pop(worker.name, None)
        for lane in self.lanes.values():
            lane.compilers.discard(worker.name)
            if worker.name in lane.devices:
                lane.devices.remove(worker.name)
                lane.caches.subtract([worker.hello.cache])
        if reason is not None:
            self._out.append(e.Retire(worker.name, reason))

    def _release(self, worker: _Worker) -> None:
        """Ends the worker's task, and puts back whatever it left unanswered."""
        task, lane = worker.task, worker.lane
        worker.task = None
        self._idle[worker.name] = worker
        if task is None or lane is None:
            return
        if isinstance(task, p.Compile):
            lane.builds.put_back(task.builds)
        elif isinstance(task, p.Measure):
            lane.attempting -= len(worker.tickets) * worker.attempting
            lane.ready.add(worker.tickets.values())
            worker.tickets = {}
        elif not worker.answered:
            if isinstance(task, p.Describe):
                lane.to_describe.appendleft(task.case)
            elif isinstance(task, p.Confirm):
                lane.confirms.appendleft(task.scene.case)
            elif worker.contest is not None:
                lane.finals.appendleft(worker.contest)

    # Replies

    def _on_reply(self, worker: _Worker, reply: p.Reply) -> None:
        lane, task = worker.lane, worker.task
        assert lane is not None
        match reply:
            case p.Done():
                worker.faults *= worker.faulted
                self._release(worker)
            case p.Fault():
                worker.faults, worker.faulted = worker.faults + 1, True
                if reply.fatal or worker.faults >= _FAULTS_IN_A_ROW:
                    self._remove(worker, reply.message)
            case p.Measured() if isinstance(task, p.Final):
                self._on_rejected(worker, reply)
            case p.Measured() | p.Needs():
                ticket = worker.tickets.pop(reply.config, None)
                lane.attempting -= ticket is not None and worker.attempting
                ticket = None if ticket is None or ticket.void else ticket
                if isinstance(reply, p.Needs):
                    self._on_needs(worker, lane, reply, ticket)
                elif ticket is not None:
                    self._on_measured(worker, lane, reply, ticket)
            case p.Built() if isinstance(task, p.Compile):
                for ticket in lane.builds.finish(reply, worker.hello.cache, self.now_s, len(task.builds)):
                    self._settle(lane, ticket, reply.failure)
            case _ if worker.answered:
                pass
            case p.Described():
                worker.answered = True
                lane.described.append(reply)
                self._one_described(lane)
            case p.Mistake():
                self._on_mistake(worker, lane, reply)
            case p.Decided() if isinstance(task, p.Final) and worker.contest is not None:
                worker.answered = True
                lane.on_decided(worker.contest, task, reply)
            case p.Confirmed() if isinstance(task, p.Confirm):
                worker.answered = True
                self._out.append(e.Report(lane.target, task.scene.case, reply))
                lane.on_confirmed(task.scene.case, reply.failure)

    def _one_described(self, lane: Lane, count: int = 1) -> None:
        lane.undescribed -= count
        lane.foreseen = 0
        if not lane.undescribed:
            self._out.append(e.Open(lane.target, lane.described))
            lane.described = []

    def _on_needs(self, worker: _Worker, lane: Lane, needs: p.Needs, ticket: Ticket | None) -> None:
        if ticket is not None or not needs.wanted:
            lane.foreseen = needs.more
            verdict = lane.builds.need(needs, ticket, worker.hello.cache, self._budget_s is not None)
            if verdict and ticket is not None:
                self._settle(lane, ticket, verdict if isinstance(verdict, Outcome) else None)

    def _settle(self, lane: Lane, ticket: Ticket, failure: Outcome | None) -> None:
        """A ticket's compile is over."""
        if failure is None:
            lane.ready.add([ticket])
        elif not ticket.void:
            self._record(lane, ticket, failure)

    def _on_measured(self, worker: _Worker, lane: Lane, reply: p.Measured, ticket: Ticket) -> None:
        outcome = reply.outcome
        self.cache_misses += reply.local_compiles
        if outcome is None:
            ticket.contest.drop(ticket.config)
            return lane.wake(ticket.contest)
        lane.trials += 1
        lane.trial_s += outcome.device_s
        assert isinstance(worker.task, p.Measure)
        at_run_time = outcome.status not in (Status.OK, Status.COMPILE_ERROR)
        if at_run_time and len(worker.task.witnesses) < 2 and len(lane.devices) > 1 and ticket.doubter is None:
            # Nothing yet shows that this device is sound, so another gives a second opinion.
            ticket.doubter = worker.name
            return lane.ready.add([ticket])
        doubter = self._workers.get(ticket.doubter or "")
        if doubter is not None and doubter is not worker and outcome.status is Status.OK:
            doubter.strikes += 1
            if doubter.strikes >= _STRIKES:
                self._remove(doubter, "the device fails configs that pass on another")
        return self._record(lane, ticket, outcome)

    def _record(self, lane: Lane, ticket: Ticket, outcome: Outcome) -> None:
        self._out.append(e.Save(ticket.heat.id, ticket.config, outcome))
        ticket.contest.tell(ticket, outcome)
        lane.wake(ticket.contest)

    def _on_rejected(self, worker: _Worker, reply: p.Measured) -> None:
        assert worker.contest is not None
        for heat in worker.contest.heats:
            known = heat.known.get(reply.config)
            if heat.scene.case == reply.case and reply.outcome and known and known.status is Status.OK:
                worker.contest.revise(heat, reply.config, reply.outcome)
                self._out.append(e.Save(heat.id, reply.config, reply.outcome, first=False))

    def _on_mistake(self, worker: _Worker, lane: Lane, mistake: p.Mistake) -> None:
        worker.answered = True
        self._out.append(e.Report(lane.target, mistake.case, mistake))
        if isinstance(worker.task, p.Describe):
            return self._one_described(lane)
        for contest in lane.by_case.get(mistake.case, ()):
            lane.abandon(contest, mistake.message)
        return None

    # Time

    def _on_tick(self, now_s: float) -> None:
        self.now_s = now_s
        for lane in self.lanes.values():
            if self._budget_s is not None and not lane.finished:
                self._keep_budget(lane, self._budget_s - now_s)
            late = lane.builds.stragglers(now_s)
            for ticket in late:
                contest = ticket.contest
                only_late = {other.config for other in late if other.contest is contest} >= contest.tickets.keys()
                if only_late and contest.best and contest.strategy and not contest.strategy.patient and not ticket.void:
                    contest.drop(ticket.config, counts=True)
                    lane.wake(contest)

    def _keep_budget(self, lane: Lane, left_s: float) -> None:
        if not lane.opened:
            if left_s <= 0 and lane.to_describe:
                count = len(lane.to_describe)
                for case in lane.to_describe:
                    self._out.append(e.Report(lane.target, case, p.Mistake(case, f"{case}: the budget ended first", 1)))
                lane.to_describe.clear()
                self._one_described(lane, count)
            return
        if lane.stopping or left_s > lane.finals_need_s():
            return
        if left_s > 0 and not lane.finals_done and lane.unclosed > 1 and lane.stop_one():
            return  # Its final will show how long the others' take.
        if left_s <= 0 or any(contest.best for contest in lane.contests) or not lane.searching:
            lane.stop()
            for worker in self._workers.values():
                if worker.lane is lane and isinstance(worker.task, p.Measure | p.Compile):
                    self._out.append(e.Cancel(worker.name))

    # Giving out work

    def _dispatch(self) -> None:
        for lane in self.lanes.values():
            if not lane.compilers:
                lane.ready.add(lane.builds.give_up())
        sent = self._feed_devices()
        # Asking a strategy can take a while, so it waits for a moment when no instruction waits on it.
        if not sent or any(worker.hello.target for worker in self._idle.values()):
            for lane in self.lanes.values():
                lane.refill()
            self._feed_devices()
        compilers = [worker for worker in self._idle.values() if worker.hello.target is None]
        for index, worker in enumerate(compilers):
            lanes = [lane for lane in self.lanes.values() if lane.builds.queued and worker.name in lane.compilers]
            for lane in sorted(lanes, key=lambda lane: lane.builds.running):
                coming = lane.coming()
                if builds := lane.builds.take(len(compilers) - index, coming, self.now_s):
                    worker.lane = lane
                    ship = any(count and cache != worker.hello.cache for cache, count in lane.caches.items())
                    self._send(worker, p.Compile(builds, ship))
                    break

    def _feed_devices(self) -> bool:
        before = self._number
        for worker in list(self._idle.values()):
            if worker.hello.target is not None and worker.lane is not None and not worker.lane.finished:
                self._feed_device(worker, worker.lane)
        return self._number > before

    def _send(self, worker: _Worker, task: p.Task, contest: Contest | None = None) -> None:
        self._number += 1
        worker.number, worker.task, worker.contest = self._number, task, contest
        worker.answered = worker.faulted = False
        del self._idle[worker.name]
        self._out.append(e.Send(worker.name, self._number, task))

    def _feed_device(self, worker: _Worker, lane: Lane) -> None:
        if lane.to_describe:
            case = lane.to_describe.popleft()
            return self._send(worker, p.Describe(case, self._prefetch(case) if lane.compilers else 0))
        # An attempt at a new config is what finds the next compile, so it comes first while cores would sit idle.
        hungry = lane.builds.in_use and lane.builds.queued < len(lane.compilers) * lane.builds.group_size
        if hungry and self._send_trials(worker, lane, fresh=True):
            return None
        if self._send_confirm(worker, lane) or self._send_final(worker, lane) or self._send_trials(worker, lane, False):
            return None
        if lane.builds.queued < _BACKLOG:
            self._send_trials(worker, lane, fresh=True)
        return None

    def _send_trials(self, worker: _Worker, lane: Lane, fresh: bool) -> bool:
        queue = lane.fresh if fresh else lane.ready
        share = math.ceil((lane.fresh.size + lane.ready.size) / len(lane.devices))
        count = int(_BATCH_S * lane.trials / lane.trial_s) if lane.trial_s else 8 if lane.builds.in_use else 2
        tickets = queue.take(max(1, min(count, _BATCH, share)), worker.name if len(lane.devices) > 1 else None)
        if not tickets:
            return False
        first = tickets[0]
        worker.tickets, worker.attempting = {ticket.config: ticket for ticket in tickets}, fresh
        lane.attempting += len(tickets) * fresh
        needed = (build for ticket in tickets for build in ticket.builds)
        task = p.Measure(
            first.heat.scene,
            first.contest.site,
            tuple(worker.tickets),
            first.heat.best_us,
            tuple(first.heat.witnesses),
            first.compile_here or not lane.compilers,
            lane.builds.artifacts_for(needed, worker.hello.cache),
        )
        self._send(worker, task, first.contest)
        return True

    def _send_final(self, worker: _Worker, lane: Lane) -> bool:
        while lane.finals:
            contest = lane.finals.popleft()
            if contest.phase is not Phase.FINAL:
                continue
            task = contest.final_task()
            if task is None:
                lane.decide(contest)
                continue
            needed = (build for config in (*task.finalists, task.default) for build in contest.builds.get(config, ()))  # type: ignore[arg-type]
            artifacts = lane.builds.artifacts_for(needed, worker.hello.cache)
            self._send(worker, dataclasses.replace(task, artifacts=artifacts), contest)
            return True
        return self._send_confirm(worker, lane)

    def _send_confirm(self, worker: _Worker, lane: Lane) -> bool:
        if not lane.confirms:
            return False
        case = lane.confirms.popleft()
        contests = lane.by_case[case]
        scene = next(heat.scene for heat in contests[0].heats if heat.scene.case == case)
        winners = {contest.site: contest.winner.config for contest in contests if contest.winner}
        defaults = {contest.site: contest.default for contest in contests if contest.default is not None}
        self._send(worker, p.Confirm(scene, winners, defaults))
        return True
