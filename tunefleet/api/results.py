"""What a job gives back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.api.changes import Change
from tunefleet.api.plans import Planned
from tunefleet.api.queries import trials_of_searches
from tunefleet.api.starts import StartingPoint
from tunefleet.db.trials import Trial
from tunefleet.db.winners import exact_answer
from tunefleet.errors import NoAnswer
from tunefleet.findings import Finding
from tunefleet.model import Answer, Case, Config, Fields, Key, Operation, Record, Target, Timing, geomean
from tunefleet.reports.gate import Verdict
from tunefleet.rows import Tabular
from tunefleet.scheduler.driver import JobOutcome
from tunefleet.scheduler.job_spec import JobKind, JobSpec
from tunefleet.scheduler.state.events import Report
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.starting_points.matching import Unused
from tunefleet.wording import shown_name
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.pinning import pinned_function
from tunefleet.workers.replay.shipping import is_recorded, split_address

# A job's exit code is that of the first kind of finding here that it has.
_EXIT_CODES = {"regression": 4, "unavailable": 3, "broken": 1, "failed": 1, "suspect": 1, "unanswered": 1}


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
        if is_recorded(self._workload):
            raise NoAnswer("a recorded call has no function: export a table, and run the program with it")
        if not self.winners or self._function is None:
            raise NoAnswer(f"{self._workload} {self.case} has no winner")
        pins = {p.KernelKey(winner.kernel, winner.key): winner.config for winner in self.winners}
        return pinned_function(self._function(), pins, self.target)


@dataclass(frozen=True)
class JobResult(Record, Tabular):
    """What ``tune`` and ``sweep`` return."""

    job: int | None  # its id in the store; None if it stored nothing
    measured: int  # trials that it ran
    reused: int  # trials that it took from the store
    winners: list[Answer]
    cache_misses: int = 0
    duration_s: float = 0.0
    operations: list[Operation] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    plan: list[Planned] = field(default_factory=list)  # of a dry run
    estimated_s: float | None = None  # of the plan
    changes: list[Change] = field(default_factory=list)
    store: str | None = field(default=None, repr=False)
    searches: list[int] = field(default_factory=list, repr=False)
    cases: list[CaseResult] = field(default_factory=list, repr=False)
    verdicts: list[Verdict] = field(default_factory=list)  # of a gate
    markdown: str = ""  # of a gate: its summary for a pull request
    starting_points: list[StartingPoint] = field(default_factory=list)  # the configs from `start_from`
    unused: list[Unused] = field(default_factory=list)  # what in those files fitted no kernel

    def _lists(self) -> dict[str, Sequence[Record]]:
        return {"plan": self.plan} if self.plan else {"winners": self.winners}

    @property
    def exit_code(self) -> int:
        kinds = {finding.kind for finding in self.findings}
        return next((code for kind, code in _EXIT_CODES.items() if kind in kinds), 0)


def winners_of(studies: Sequence[Study]) -> list[Answer]:
    answers = []
    for study in studies:
        search = study.searches[0].search
        if study.winner is not None and study.phase is Phase.CLOSED:
            answers.append(
                exact_answer(search.kernel, search.key, search.target, study.winner, search.flops, search.bytes)
            )
    return answers


def cases_of(outcome: JobOutcome, store: str) -> list[CaseResult]:
    # For each case, the study of each of its kernels, with the id of the case's own search in that study.
    by_case: dict[tuple[Case, Target], list[tuple[Study, int]]] = {}
    set_aside: dict[tuple[Case, Target], list[int]] = {}  # the searches that had no say in their studies' winners
    for study in outcome.studies:
        for case_search in study.searches:
            by_case.setdefault((case_search.case, study.target), []).append((study, case_search.id))
        for case_search in study.set_aside:
            set_aside.setdefault((case_search.case, study.target), []).append(case_search.id)
    for case_and_target in set_aside:
        by_case.setdefault(case_and_target, [])
    confirmations = _confirmations(outcome)
    results = []
    for (case, target), kernels in by_case.items():
        time_us, baseline_us = _case_times_us(kernels, confirmations.get((case, target)))
        results.append(
            CaseResult(
                case=case.params,
                target=target,
                winners=winners_of([study for study, _ in kernels]),
                time_us=time_us,
                baseline_us=baseline_us,
                _workload=case.workload,
                _searches=[search_id for _, search_id in kernels] + set_aside.get((case, target), []),
                _store=store,
            )
        )
    return results


def _confirmations(outcome: JobOutcome) -> dict[tuple[Case, Target], p.Confirmed]:
    """The last of each case, which was with the configs that have won."""
    return {
        (report.case, report.target): report.finding
        for report in outcome.reports
        if isinstance(report.finding, p.Confirmed)
    }


def _case_times_us(
    kernels: Sequence[tuple[Study, int]], confirmed: p.Confirmed | None
) -> tuple[float | None, float | None]:
    """A case's tuned time and its baseline's: from its confirmation, or else from the final of its only kernel."""
    if confirmed is not None:
        return _time_us(confirmed.tuned), _time_us(confirmed.baseline)
    if len(kernels) != 1:
        return None, None
    study, search_id = kernels[0]
    if study.winner is not None:
        for time in study.winner.times:
            if time.search == search_id:
                return time.timing.time_us, time.baseline_us
    return None, None


def _time_us(timing: Timing | None) -> float | None:
    return timing.time_us if timing else None


def operations_of(outcome: JobOutcome) -> list[Operation]:
    operations = []
    for (case, target), confirmed in _confirmations(outcome).items():
        if confirmed.tuned is not None:
            operations.append(
                Operation(
                    workload=shown_name(case.workload),
                    case=case.params,
                    target=target,
                    time_us=confirmed.tuned.time_us,
                    timer=confirmed.tuned.timer,
                    default_us=_time_us(confirmed.default),
                    baseline_us=_time_us(confirmed.baseline),
                )
            )
    return operations


def findings_of(outcome: JobOutcome, spec: JobSpec) -> list[Finding]:
    found = [Finding("unavailable", kernel="", key=Key(), device="", message=text) for text in outcome.unavailable]
    kind = "unavailable" if spec.kind is JobKind.SWEEP else "skipped"  # A sweep is meant to cover every model.
    found += [Finding(kind, kernel="", key=Key(), device="", message=text) for text in outcome.passed_over]
    reported = set()  # the messages of workload errors, so that the studies which they ended do not repeat them
    for report in outcome.reports:
        error = report.finding
        if isinstance(error, p.WorkloadError):
            reported.add(error.message)
            found.append(
                Finding(
                    kind=_kind_of_error(error, report, spec, has_studies=bool(outcome.studies)),
                    kernel=shown_name(report.case.workload),
                    key=report.case.params,
                    device=report.target.device,
                    message=_message_of(error),
                )
            )
    for target, kernel_key, reason in outcome.skipped:
        found.append(Finding("skipped", kernel_key.kernel, kernel_key.key, device=target.device, message=reason))
    for target, kernel_key, caveat in outcome.caveats:
        found.append(Finding("caveat", kernel_key.kernel, kernel_key.key, device=target.device, message=caveat))
    found += [each.finding for each in outcome.operations if each.finding is not None]
    for study in outcome.studies:
        if study.phase is not Phase.CLOSED:
            continue
        found += study.findings
        shortfall = _shortfall(study)
        if shortfall is not None and study.failure not in reported:
            kind, message = shortfall
            kernel_key = study.plan.kernel_key
            found.append(Finding(kind, kernel_key.kernel, kernel_key.key, device=study.target.device, message=message))
    return found


def _kind_of_error(error: p.WorkloadError, report: Report, spec: JobSpec, *, has_studies: bool) -> str:
    if error.kind is not None:
        return error.kind
    if error.exit_code == NoAnswer.exit_code:  # The budget ended first.
        has_older_answer = (report.target.device, report.case) in spec.last_answered
        return "unfinished" if has_older_answer else "unanswered"
    # A program's kernels are many and others' work, so one that can't be replayed does not fail the rest. In a sweep
    # it does, since someone must hear that it is no longer checked.
    is_one_of_many = is_recorded(report.case.workload) and has_studies and spec.kind is JobKind.TUNE
    return "skipped" if is_one_of_many else "broken"


def _message_of(error: p.WorkloadError) -> str:
    """A recorded case's error names its kernel, which a workload's has no need to."""
    if not is_recorded(error.case.workload) or error.kind is not None:
        return error.message
    _, kernel = split_address(error.case.workload)
    return f"{kernel} can't be replayed: {error.message.removeprefix(str(error.case)).lstrip(': ')}"


def _shortfall(study: Study) -> tuple[str, str] | None:
    """The kind and message of the finding for a study that did not end with a winner from a whole search."""
    if study.winner is not None:
        return ("unfinished", "the budget ended its search") if study.cut_short else None
    if not study.cut_short:
        return "failed", study.failure or "no config is valid"
    if study.plan.incumbent is None or study.plan.verdict_signature:  # A gate does not pass what it has not judged.
        return "unanswered", study.failure or "the budget ended before it had a winner"
    return "unfinished", study.failure or "the budget ended before its winner was checked"


def changes_of(studies: Sequence[Study]) -> list[Change]:
    changes = []
    for study in studies:
        winner = study.winner
        before = study.plan.previous
        if study.phase is not Phase.CLOSED or winner is None or before is None or winner.config == before:
            continue
        speedups = [time.previous_us / time.timing.time_us for time in winner.times if time.previous_us]
        changes.append(
            Change(
                kernel=study.plan.kernel_key.kernel,
                key=study.plan.kernel_key.key,
                target=study.target,
                before=before,
                config=winner.config,
                gain=geomean(speedups) - 1 if speedups else None,
            )
        )
    return changes
