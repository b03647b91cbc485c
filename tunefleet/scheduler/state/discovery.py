"""A target's first stage: finding the cases, and each case's kernels."""

from __future__ import annotations

import collections
from collections.abc import Callable

from tunefleet.errors import BadInput
from tunefleet.model import Case, Fields, Target
from tunefleet.scheduler.job_spec import JobKind, JobSpec
from tunefleet.workers import blame
from tunefleet.workers import protocol as p


class Discovery:
    """The ``Inspect`` and ``Discover`` tasks of one target, and their answers until the machine passes them on.

    Every workload is inspected first. From their signatures the job's spec lists the cases, and each is discovered.
    The spec may first ask for a few *probes*: cases that are discovered only to tell it what a workload calls.
    A second round may follow, for the cases that other jobs have brought to the same keys.
    """

    def __init__(self, target: Target, spec: JobSpec) -> None:
        self._target = target
        self._spec = spec
        self.queue: collections.deque[p.Inspect | p.Discover] = collections.deque(
            p.Inspect(Case(workload, Fields()), kernels=spec.kind is JobKind.SWEEP) for workload in spec.workloads
        )
        self.running = 0  # tasks that have been taken and not answered
        self.cases_listed = 0
        self.discovered: list[p.Discovered] = []
        self.earlier_cases: set[Case] = set()  # those of the second round
        self.earlier_answers: dict[Case, p.Discovered | p.WorkloadError] = {}
        self._errors: list[p.WorkloadError] = []
        self._signatures: dict[str, p.Signature] = {}
        self._probes_listed = False
        self._open_probes: set[Case] = set()
        self._probed: dict[Case, p.Discovered] = {}
        self._has_listed_cases = False
        self._first_cases: dict[str, Case] = {}  # by workload
        self._working: set[str] = set()  # the workloads of which some case has been discovered
        self._deaths: collections.Counter[str] = collections.Counter()  # how many processes each workload has killed
        self._list_cases_when_ready()

    @property
    def unanswered(self) -> int:
        return len(self.queue) + self.running

    def is_first_of_its_workload(self, case: Case) -> bool:
        return self._first_cases.get(case.workload) == case

    def is_to_be_searched(self, case: Case) -> bool:
        """False for an earlier job's case, and for a probe."""
        return not self.earlier_cases and case not in self._open_probes

    def take(self) -> p.Inspect | p.Discover:
        self.running += 1
        return self.queue.popleft()

    def put_back(self, task: p.Inspect | p.Discover) -> None:
        self.running -= 1
        self.queue.appendleft(task)

    def start_second_round(self, tasks: list[p.Discover]) -> None:
        self.earlier_cases = {task.case for task in tasks}
        self.queue += tasks

    def answer(self, task: p.Inspect | p.Discover, reply: p.Signature | p.Discovered | p.WorkloadError) -> None:
        """To be called once for each task that was taken and not put back."""
        self.running -= 1
        workload = task.case.workload
        if isinstance(reply, p.Signature):
            self._signatures[reply.workload] = reply
        else:
            self._keep(task.case, reply)
        if isinstance(reply, p.Discovered):
            self._working.add(workload)
        elif isinstance(reply, p.WorkloadError):
            if reply.deadly:
                self._deaths[workload] += 1
            if blame.workload_is_broken(self._deaths[workload]):
                self.drop_workload_unless_it_works(workload, "other cases of its workload have killed their process")
        self._list_cases_when_ready()

    def _keep(self, case: Case, reply: p.Discovered | p.WorkloadError) -> None:
        """An earlier case's error is for the planner, and is not an error of this job."""
        if self.earlier_cases:
            self.earlier_answers[case] = reply
            return
        self._spec.on_discovered(self._target, case, reply)
        if case in self._open_probes:
            self._open_probes.remove(case)
            if isinstance(reply, p.Discovered):
                self._probed[case] = reply
        elif isinstance(reply, p.Discovered):
            self.discovered.append(reply)
        else:
            self._errors.append(reply)

    def drop_workload(self, workload: str, reason: str, exit_code: int = BadInput.exit_code) -> None:
        """Answers its queued tasks with an error."""
        for case in self._drop(lambda case: case.workload == workload):
            self._keep(case, p.WorkloadError(case, f"{case} was not tried: {reason}", exit_code))

    def drop_workload_unless_it_works(self, workload: str, reason: str) -> None:
        if workload not in self._working:
            self.drop_workload(workload, reason)

    def fail_queued(self, error_for: Callable[[Case], p.WorkloadError]) -> None:
        """Answers every queued task with an error."""
        # Dropping the last inspection lists the cases, and those are then to be dropped too.
        while dropped := self._drop(lambda case: True):
            for case in dropped:
                self._keep(case, error_for(case))

    def take_errors(self) -> list[p.WorkloadError]:
        errors = self._errors
        self._errors = []
        return errors

    def forget_answers(self) -> None:
        """Frees their memory, once the studies have been planned."""
        self.discovered = []
        self.earlier_answers = {}

    def _drop(self, unwanted: Callable[[Case], bool]) -> list[Case]:
        dropped = [task.case for task in self.queue if unwanted(task.case)]
        self.queue = collections.deque(task for task in self.queue if not unwanted(task.case))
        self._list_cases_when_ready()
        return dropped

    def _list_cases_when_ready(self) -> None:
        if self.unanswered or self._has_listed_cases:
            return
        if not self._probes_listed:
            self._probes_listed = True
            if probes := self._spec.probes(self._target, self._signatures):
                self._open_probes = set(probes)
                self.queue += map(p.Discover, probes)
                return
        self._deaths.clear()  # A probe may have sizes that its workload was never meant for.
        self._has_listed_cases = True
        cases, errors = self._spec.cases(self._target, self._signatures)
        self.cases_listed = len(cases)
        self._errors += errors
        for case in cases:
            if case in self._probed:
                self._keep(case, self._probed.pop(case))
            else:
                self.queue.append(p.Discover(case))
            self._first_cases.setdefault(case.workload, case)
