"""Chooses each idle worker's next task. Like the state machine that it serves, it does no I/O."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from tunefleet.model import Config
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.study import PendingTrial, Phase, Study
from tunefleet.scheduler.state.target import TargetState
from tunefleet.workers import protocol as p

_BATCH_S, _BATCH, _SLOW_S = 0.15, 32, 1.0
_BACKLOG = 256  # of queued compiles, past which no new config is attempted


@dataclass(eq=False)
class Worker:
    name: str
    hello: p.Hello
    number: int = 0
    sent_s: float = 0.0
    heard_s: float = 0.0
    cancelled: bool = False
    task: p.Task | None = None
    lane: TargetState | None = None
    study: Study | None = None
    tickets: dict[Config, PendingTrial] = field(default_factory=dict)
    attempting: bool = False
    rehearsing: bool = False
    answered: bool = False
    faults: list[str | None] = field(default_factory=list)  # the workloads of its latest tasks, if they all faulted
    faulted: bool = False
    strikes: int = 0


class Dispatcher:
    def __init__(self, prefetch: int) -> None:
        """``prefetch``: a workload's first case has any space up to this size compiled at once."""
        self.idle: dict[str, Worker] = {}
        self._prefetch, self._number, self._now_s = prefetch, 0, 0.0
        self._out: list[e.Send] = []

    def dispatch(self, lanes: Collection[TargetState], now_s: float) -> list[e.Send]:
        self._now_s = now_s
        for lane in lanes:
            if not lane.compilers:
                lane.ready.add(lane.builds.give_up())
        sent = self._feed_devices()
        # Asking a strategy can take a while, so it waits for a moment when no instruction waits on it.
        if not sent or any(worker.hello.target for worker in self.idle.values()):
            for lane in lanes:
                lane.refill()
            self._feed_devices()
        compilers = [worker for worker in self.idle.values() if worker.hello.target is None]
        for index, worker in enumerate(compilers):
            able = [lane for lane in lanes if lane.builds.queued and worker.name in lane.compilers]
            for lane in sorted(able, key=lambda lane: lane.builds.running):
                coming = lane.coming()
                if builds := lane.builds.take(len(compilers) - index, coming, self._now_s):
                    worker.lane = lane
                    ship = any(count and cache != worker.hello.cache for cache, count in lane.caches.items())
                    self._send(worker, p.Compile(builds, ship))
                    break
        out, self._out = self._out, []
        return out

    def _feed_devices(self) -> bool:
        before = self._number
        for worker in list(self.idle.values()):
            if worker.hello.target is not None and worker.lane is not None and not worker.lane.finished:
                self._feed_device(worker, worker.lane)
        return self._number > before

    def _send(self, worker: Worker, task: p.Task, study: Study | None = None) -> None:
        self._number += 1
        worker.number, worker.task, worker.study = self._number, task, study
        worker.answered = worker.faulted = worker.cancelled = False
        worker.sent_s = worker.heard_s = self._now_s
        del self.idle[worker.name]
        self._out.append(e.Send(worker.name, self._number, task))

    def _feed_device(self, worker: Worker, lane: TargetState) -> None:
        if lane.intake.queue:
            task = lane.intake.queue.popleft()
            if isinstance(task, p.Discover) and lane.compilers and task.case in lane.intake.first_cases.values():
                task = dataclasses.replace(task, prefetch=self._prefetch)
            return self._send(worker, task)
        if self._send_rehearsal(worker, lane):
            return None
        # An attempt at a new config is what finds the next compile, so it comes first while cores would sit idle.
        hungry = lane.builds.in_use and lane.builds.queued < len(lane.compilers) * lane.builds.group_size
        if hungry and not lane.closing and self._send_trials(worker, lane, fresh=True):
            return None
        if self._send_confirm(worker, lane) or self._send_final(worker, lane, lane.finals):
            return None
        # With too little time for everything, a case with no answer comes before a check of one that has.
        if not lane.closing and self._send_final(worker, lane, lane.checks):
            return None
        if self._send_trials(worker, lane, fresh=False):
            return None
        if lane.builds.queued >= _BACKLOG or not self._send_trials(worker, lane, fresh=True):
            self._send_final(worker, lane, lane.checks)
        return None

    def _send_trials(self, worker: Worker, lane: TargetState, fresh: bool) -> bool:
        queue = lane.fresh if fresh else lane.ready
        share = math.ceil((lane.fresh.size + lane.ready.size) / len(lane.devices))
        count = int(_BATCH_S * lane.trials / lane.trial_s) if lane.trial_s else 8 if lane.builds.in_use else 2

        def batch(study: Study) -> int:
            """A few at a time for a kernel whose trials are slow, or under a budget may yet prove so."""
            slow = study.spent_s > _SLOW_S * study.measured > 0 or (lane.budgeted and not study.measured)
            return max(1, min(count, 2 if slow else _BATCH, share))

        tickets = queue.take(batch, worker.name if len(lane.devices) > 1 else None)
        if not tickets:
            return False
        first = tickets[0]
        worker.tickets, worker.attempting = {ticket.config: ticket for ticket in tickets}, fresh
        lane.attempting += len(tickets) * fresh
        needed = (build for ticket in tickets for build in ticket.builds)
        task = p.Measure(
            first.heat.pinned_case,
            first.study.kernel_key,
            tuple(worker.tickets),
            first.heat.best_us,
            () if first.again else tuple(first.heat.known_good),
            first.compile_here or not lane.compilers,
            lane.builds.artifacts_for(needed, worker.hello.cache),
            p.TrialMode.REVALIDATE if first.again else p.TrialMode.FULL,
        )
        self._send(worker, task, first.study)
        return True

    def _send_final(self, worker: Worker, lane: TargetState, queue: collections.deque[Study]) -> bool:
        while queue:
            study = queue.popleft()
            if study.phase is not Phase.FINAL:
                continue
            task = study.final_task()
            if task is None:
                lane.decide(study)
                continue
            self._hold_final(worker, lane, study, task)
            return True
        return self._send_confirm(worker, lane)

    def _send_rehearsal(self, worker: Worker, lane: TargetState) -> bool:
        study, lane.rehearsal = lane.rehearsal, None
        if study is None or study.phase is not Phase.SEARCH or (task := study.final_task()) is None:
            return False
        lane.rehearsing = worker.rehearsing = True
        self._hold_final(worker, lane, study, task)
        return True

    def _hold_final(self, worker: Worker, lane: TargetState, study: Study, task: p.Final) -> None:
        configs = filter(None, (*task.finalists, task.default))
        needed = (build for config in configs for build in study.builds.get(config, ()))
        self._send(
            worker, dataclasses.replace(task, artifacts=lane.builds.artifacts_for(needed, worker.hello.cache)), study
        )

    def _send_confirm(self, worker: Worker, lane: TargetState) -> bool:
        if not lane.confirms:
            return False
        case = lane.confirms.popleft()
        studies = lane.by_case[case]
        pinned_case = next(heat.pinned_case for heat in studies[0].heats if heat.pinned_case.case == case)
        winners = {study.kernel_key: study.winner.config for study in studies if study.winner}
        defaults = {
            study.kernel_key: study.default for study in studies if study.default and not study.banned(study.default)
        }
        self._send(worker, p.Confirm(pinned_case, winners, defaults))
        return True
