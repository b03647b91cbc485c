"""What a job is to tune."""

from __future__ import annotations

import datetime
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.model import Case, Target
from tunefleet.workers import protocol as p


class JobKind(enum.Enum):
    TUNE = enum.auto()
    # It also rechecks finished cases, reports regressions, outlives broken workloads, and never overruns its budget.
    SWEEP = enum.auto()


@dataclass(frozen=True)
class SearchSettings:
    """How one case is to be searched."""

    strategy: str
    trials: int | None
    weight: float = 1.0
    start_from: tuple[str, ...] = ()  # beside the job's own

    @property
    def tries_every_config(self) -> bool:
        """Whether nothing but a budget ends the search before the space does."""
        return self.strategy in ("exhaustive", "random") and self.trials is None


class JobSpec:
    """The cases of a ``tune`` job, which are the same on every target. A sweep has a subclass."""

    kind = JobKind.TUNE
    # Only a sweep uses these two.
    threshold = 0.0  # the least slowdown that is a regression, as a fraction
    last_answered: Mapping[tuple[str, Case], datetime.datetime] = {}  # each case's latest final, by device model

    def __init__(
        self,
        cases: Sequence[Case],
        own_settings: Mapping[Case, SearchSettings] | None = None,
        recorded_calls: Mapping[Case, float] | None = None,
    ) -> None:
        self._cases = cases
        self.recorded_calls = recorded_calls or {}  # how many of its program's calls each recorded case stands for
        self._own_settings = own_settings or {}
        self.workloads = list(dict.fromkeys(case.workload for case in cases))

    def cases(
        self, target: Target, signatures: Mapping[str, p.Signature]
    ) -> tuple[Sequence[Case], list[p.WorkloadError]]:
        """The cases, the most urgent first, and why any could not be listed.

        ``signatures`` has each workload that could be imported.
        """
        loaded = (case for case in self._cases if case.workload in signatures)
        return [each for case in loaded for each in signatures[case.workload].cases(case.params)], []

    def settings(self, target: Target, case: Case) -> SearchSettings | None:
        """None means that the job's own options apply."""
        return self._own_settings.get(case)

    def probes(self, target: Target, signatures: Mapping[str, p.Signature]) -> Sequence[Case]:
        """Cases whose kernels ``cases`` needs to know. They are tuned, or reported as broken, only if it lists them."""
        return ()

    def on_discovered(self, target: Target, case: Case, answer: p.Discovered | p.WorkloadError) -> None:
        """Hears the answer for each probe, and for each of the job's cases."""

    def options_to_store(self) -> Mapping[str, Any]:
        """What later jobs need to know of the cases that have been discovered so far."""
        return {}
