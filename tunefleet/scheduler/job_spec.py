"""What a job is to tune."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunefleet.model import Case, Target
from tunefleet.workers import protocol as p


@dataclass(frozen=True)
class SearchSettings:
    """How one case is to be searched."""

    strategy: str
    trials: int | None
    weight: float = 1.0


class JobSpec:
    """Cases that are the same on every target."""

    # Set for a sweep, which also checks finished cases, outlives broken workloads, and never overruns its budget.
    threshold: float | None = None
    answered: Mapping[tuple[str, Case], datetime.datetime] = {}  # when each case last had a final, by device model

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases
        self.workloads = list(dict.fromkeys(case.workload for case in cases))

    @property
    def nightly(self) -> bool:
        return self.threshold is not None

    def cases(
        self, target: Target, signatures: Mapping[str, p.Signature]
    ) -> tuple[Sequence[Case], list[p.WorkloadError]]:
        """The most urgent first."""
        loaded = (case for case in self._cases if case.workload in signatures)
        return [each for case in loaded for each in signatures[case.workload].cases(case.params)], []

    def terms(self, target: Target, case: Case) -> SearchSettings | None:
        """None: the job's own options."""
        return None
