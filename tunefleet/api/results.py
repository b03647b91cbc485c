"""What a job gives back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.api.plans import Planned
from tunefleet.api.queries import trials_of_searches
from tunefleet.api.workloads import shown_name
from tunefleet.db.trials import Trial
from tunefleet.db.winners import exact_answer
from tunefleet.errors import NoAnswer
from tunefleet.findings import Finding
from tunefleet.model import Answer, Case, Config, Fields, Key, Record, Target, geomean
from tunefleet.scheduler.driver import JobOutcome
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.pinning import pinned_function

# The most urgent first.
_EXIT_CODES = {"regression": 4, "unavailable": 3, "mistake": 2, "broken": 1, "failed": 1, "unanswered": 1}


@dataclass(frozen=True)
class Change(Record):
    """A key's winner has been replaced."""

    kernel: str
    key: Key
    target: Target
    before: Config
    config: Config | None
    gain: float | None = None  # over the old one, in the same round


@dataclass(frozen=True)
class Operation(Record):
    """A workload that launches kernels of its own, timed as a whole with all their winners."""

    workload: str
    case: Fields
    target: Target
    time_us: float
    timer: str
    default_us: float | None  # with the library's own choices, where those are known
    baseline_us: float | None


@dataclass(frozen=True)
class CaseResult:
    """One case on one target. Where its workload calls several kernels, the times are of the whole."""

    case: Fields
    target: Target
    winners: list[Answer]
    time_us: float | None
    baseline_us: float | None
    _workload: str = field(repr=False)
    _searches: list[int] = field(repr=False)
    _store: str = field(repr=False)
    _function: Callable[[], Callable[..., Any]] | None = field(default=None, repr=False)

    @property
    def config(self) -> Config | None:
        """The winner, if there is exactly one."""
        return self.winners[0].config if len(self.winners) == 1 else None

    @functools.cached_property
    def trials(self) -> list[Trial]:
        return trials_of_searches(self._searches, self._store)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The workload's function with the winners pinned. This imports the workload, if it was given by name."""
        if not self.winners or self._function is None:
            raise NoAnswer(f"{self._workload} {self.case} has no winner")
        pins = {p.KernelKey(winner.kernel, winner.key): winner.config for winner in self.winners}
        return pinned_function(self._function(), pins, self.target)


@dataclass(frozen=True)
class JobResult(Record):
    job: int | None
    measured: int
    reused: int
    winners: list[Answer]
    cache_misses: int = 0
    duration_s: float = 0.0
    operations: list[Operation] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    plan: list[Planned] = field(default_factory=list)
    estimated_s: float | None = None  # of the plan
    changes: list[Change] = field(default_factory=list)
    store: str | None = field(default=None, repr=False)
    searches: list[int] = field(default_factory=list, repr=False)
    cases: list[CaseResult] = field(default_factory=list, repr=False)

    @property
    def exit_code(self) -> int:
        kinds = {finding.kind for finding in self.findings}
        return next((code for kind, code in _EXIT_CODES.items() if kind in kinds), 0)


def winners_of(studies: Sequence[Study]) -> list[Answer]:
    answers = []
    for study in studies:
        search = study.heats[0].search
        if study.winner is not None and study.phase is Phase.CLOSED:
            answers.append(
                exact_answer(search.kernel, search.key, search.target, study.winner, search.flops, search.bytes)
            )
    return answers


def cases_of(ending: JobOutcome, store: str) -> list[CaseResult]:
    groups: dict[tuple[Case, Target], list[tuple[Study, int]]] = {}
    for study in ending.studies:
        for index, heat in enumerate(study.heats):
            groups.setdefault((heat.pinned_case.case, heat.search.target), []).append((study, index))
    wholes = {(r.case, r.target): r.finding for r in ending.reports if isinstance(r.finding, p.Confirmed)}
    results = []
    for (case, target), members in groups.items():
        time_us = baseline_us = None
        study, index = members[0]
        if (whole := wholes.get((case, target))) is not None:
            time_us, baseline_us = (timing.time_us if timing else None for timing in (whole.tuned, whole.baseline))
        elif len(members) == 1 and study.winner is not None:
            for own in (times for times in study.winner.times if times.search == study.heats[index].id):
                time_us, baseline_us = own.timing.time_us, own.baseline_us
        searches = [study.heats[index].id for study, index in members]
        winners = winners_of([study for study, _ in members])
        results.append(CaseResult(case.params, target, winners, time_us, baseline_us, case.workload, searches, store))
    return results


def operations_of(ending: JobOutcome) -> list[Operation]:
    return [
        Operation(
            shown_name(report.case.workload),
            report.case.params,
            report.target,
            found.tuned.time_us,
            found.tuned.timer,
            found.default.time_us if found.default else None,
            found.baseline.time_us if found.baseline else None,
        )
        for report in ending.reports
        if isinstance(found := report.finding, p.Confirmed) and found.tuned is not None
    ]


def findings_of(ending: JobOutcome, spec: JobSpec) -> list[Finding]:
    found = [Finding("unavailable", "", Key(), "", message) for message in ending.unavailable]
    mistakes = set()
    for report in ending.reports:
        if isinstance(mistake := report.finding, p.WorkloadError) and mistake.message not in mistakes:
            mistakes.add(mistake.message)
            case, device = report.case, report.target.device
            late = "unfinished" if (device, case) in spec.answered else "unanswered"
            kind = late if mistake.exit_code == 1 else "broken" if spec.nightly else "mistake"
            found.append(Finding(kind, shown_name(case.workload), case.params, device, mistake.message))
    for study in (study for study in ending.studies if study.phase is Phase.CLOSED):
        found += study.findings
        if study.failure not in mistakes and (shortfall := _shortfall(study)):
            device = study.heats[0].search.target.device
            found.append(Finding(shortfall[0], study.kernel_key.kernel, study.kernel_key.key, device, shortfall[1]))
    return found


def _shortfall(study: Study) -> tuple[str, str] | None:
    if study.winner is not None:
        return ("unfinished", "the budget ended its search") if study.cut_short else None
    if not study.cut_short:
        return "failed", study.failure or "no config is valid"
    if study.incumbent is None:
        return "unanswered", study.failure or "the budget ended before it had a winner"
    return "unfinished", study.failure or "the budget ended before its winner was checked"


def changes_of(studies: Sequence[Study]) -> list[Change]:
    changes = []
    for study in studies:
        winner, before, kernel_key = study.winner, study.previous, study.kernel_key
        if winner is not None and before is not None and study.phase is Phase.CLOSED and winner.config != before:
            ratios = [time.previous_us / time.timing.time_us for time in winner.times if time.previous_us]
            gain = geomean(ratios) - 1 if ratios else None
            changes.append(
                Change(kernel_key.kernel, kernel_key.key, study.heats[0].search.target, before, winner.config, gain)
            )
    return changes
