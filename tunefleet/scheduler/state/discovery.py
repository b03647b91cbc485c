"""A target's first stage: finding the cases, and each case's kernels."""

from __future__ import annotations

import collections
from collections.abc import Callable

from tunefleet.model import Case, Fields, Target
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.workers import protocol as p

_DEATHS = 2  # A workload that takes this many children with it, and has no case that works, is given up.


class Discovery:
    def __init__(self, target: Target, spec: JobSpec) -> None:
        self._target, self._roster = target, spec
        self.queue: collections.deque[p.Inspect | p.Discover] = collections.deque(
            p.Inspect(Case(workload, Fields()), spec.nightly) for workload in spec.workloads
        )
        self.unanswered = len(self.queue)
        self.described: list[p.Discovered] = []
        self.mistakes: list[p.WorkloadError] = []  # not yet passed on
        self.first_cases: dict[str, Case] = {}
        self._signatures: dict[str, p.Signature] = {}
        self._listed = False
        self._working: set[str] = set()
        self._deaths: collections.Counter[str] = collections.Counter()
        self._settle()

    def answer(self, reply: p.Signature | p.Discovered | p.WorkloadError) -> None:
        self.unanswered -= 1
        if isinstance(reply, p.Signature):
            self._signatures[reply.workload] = reply
        elif isinstance(reply, p.Discovered):
            self.described.append(reply)
            self._working.add(reply.pinned_case.case.workload)
        else:
            self.mistakes.append(reply)
            workload = reply.case.workload
            self._deaths[workload] += reply.deadly
            if self._deaths[workload] >= _DEATHS:
                self.give_up(workload)
        self._settle()

    def give_up(self, workload: str) -> None:
        """Drops a workload's other cases, unless one has worked."""
        if workload not in self._working:
            self.drop(lambda case: case.workload == workload)

    def drop(self, unwanted: Callable[[Case], bool]) -> list[Case]:
        """Takes cases off the queue."""
        dropped = [task.case for task in self.queue if unwanted(task.case)]
        self.queue = collections.deque(task for task in self.queue if not unwanted(task.case))
        self.unanswered -= len(dropped)
        self._settle()
        return dropped

    def _settle(self) -> None:
        if not self.unanswered and not self._listed:
            self._listed = True
            cases, mistakes = self._roster.cases(self._target, self._signatures)
            self.mistakes += mistakes
            self.queue.extend(map(p.Discover, cases))
            self.unanswered = len(self.queue)
            self.first_cases = {case.workload: case for case in reversed(cases)}
