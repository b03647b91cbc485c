"""Trials whose errors read like a fault of the host, such as a full disk, and may yet be their configs' own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tunefleet.model import Outcome
from tunefleet.scheduler.state.pending_trial import PendingTrial
from tunefleet.scheduler.state.study import Study
from tunefleet.workers import blame
from tunefleet.workers import protocol as p


@dataclass(frozen=True, eq=False)
class Doubt:
    """A trial's error, which is not stored until other trials have shown whose fault it is."""

    trial: PendingTrial
    outcome: Outcome
    worker: str

    @property
    def cause(self) -> str:
        return blame.cause_of(self.outcome.message)

    @property
    def workload(self) -> str:
        return self.trial.case_search.case.workload


class Doubts:
    """One target's held errors, and the workloads of which a config has passed. The machine changes it.

    A held trial is still pending. Every method that returns doubts also lets go of them.
    """

    def __init__(self) -> None:
        self._held: list[Doubt] = []
        self._working: set[str] = set()

    def __iter__(self) -> Iterator[Doubt]:
        return (doubt for doubt in self._held if doubt.trial.wanted)

    def hold(self, doubt: Doubt) -> None:
        self._held.append(doubt)

    def cleared_by_pass(self, worker: str, workload: str) -> list[Doubt]:
        """A full trial has passed. It vouches for its own workload only, as another may need other compilers."""
        self._working.add(workload)
        return self._take(lambda doubt: doubt.worker == worker and doubt.workload == workload)

    def of_worker(self, worker: str) -> list[Doubt]:
        return self._take(lambda doubt: doubt.worker == worker)

    def next_verdict(self, may_propose: Callable[[Study], bool]) -> tuple[blame.Culprit, list[Doubt]] | None:
        """Some doubts with one cause on which the evidence is in, and whether it is the configs' or the workers'."""
        in_a_row: dict[tuple[str, str], list[Doubt]] = {}
        by_study: dict[Study, list[Doubt]] = {}
        for doubt in self:
            in_a_row.setdefault((doubt.worker, doubt.cause), []).append(doubt)
            by_study.setdefault(doubt.trial.study, []).append(doubt)
        for doubts in in_a_row.values():
            if blame.too_many_share_a_cause(_distinct_configs(doubts)):
                return blame.Culprit.WORKER, self._take(doubts.__contains__)
        for study, doubts in by_study.items():
            if not may_propose(study) and len(doubts) == len(list(study.pending_trials())):
                return self._verdict_at_the_end(study, doubts)
        return None

    def _verdict_at_the_end(self, study: Study, doubts: list[Doubt]) -> tuple[blame.Culprit, list[Doubt]]:
        by_cause: dict[str, list[Doubt]] = {}
        for doubt in doubts:
            by_cause.setdefault(doubt.cause, []).append(doubt)
        alike = max(by_cause.values(), key=_distinct_configs)
        # Any other result, even a failure, shows that the worker can run this kernel. A stored one is taken to show it
        # too, but not against a config that has passed before.
        has_other_results = len(by_cause) > 1 or study.effort.measured > 0 or study.effort.revalidated > 0
        if all(doubt.trial.mode is p.TrialMode.FULL for doubt in alike):
            has_other_results = has_other_results or any(each.results for each in study.searches)
        culprit = blame.for_shared_cause(
            _distinct_configs(alike), others_fared_differently=has_other_results or alike[0].workload in self._working
        )
        return culprit, self._take(alike.__contains__)

    def _take(self, wanted: Callable[[Doubt], bool]) -> list[Doubt]:
        taken = list(filter(wanted, self))
        self._held = [doubt for doubt in self if doubt not in taken]
        return taken


def _distinct_configs(doubts: list[Doubt]) -> int:
    """One config that fails on many cases counts once."""
    return len({doubt.trial.config for doubt in doubts})
