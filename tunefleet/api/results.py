"""What a job gives back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.api.queries import trials_of_searches
from tunefleet.api.workloads import shown_name
from tunefleet.db.trials import Trial
from tunefleet.db.winners import exact_answer
from tunefleet.errors import NoAnswer
from tunefleet.model import Answer, Case, Config, Fields, Key, Record, Target
from tunefleet.scheduler.contest import Contest, Phase
from tunefleet.scheduler.driver import Ending
from tunefleet.workers import protocol as p
from tunefleet.workers.steering import pinned_function

_EXIT_CODES = {"unavailable": 3, "mistake": 2, "failed": 1, "unanswered": 1}


@dataclass(frozen=True)
class Finding(Record):
    """Something in a job that needs attention."""

    kind: str  # one of those that have an exit code, or "unfinished"
    kernel: str
    key: Key
    device: str
    message: str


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
class Planned(Record):
    """What a job would do for one kernel, key and target."""

    kernel: str
    key: Key
    target: Target
    cases: int
    configs: int | None  # None: the search has finished
    stored: int
    to_measure: int
    estimated_s: float | None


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
        pins = {p.Site(winner.kernel, winner.key): winner.config for winner in self.winners}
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
    searches: list[int] = field(default_factory=list, repr=False)
    cases: list[CaseResult] = field(default_factory=list, repr=False)

    @property
    def exit_code(self) -> int:
        kinds = {finding.kind for finding in self.findings}
        return next((code for kind, code in _EXIT_CODES.items() if kind in kinds), 0)


def winners_of(contests: Sequence[Contest]) -> list[Answer]:
    answers = []
    for contest in contests:
        search = contest.heats[0].search
        if contest.winner is not None and contest.phase is Phase.CLOSED:
            answers.append(
                exact_answer(search.kernel, search.key, search.target, contest.winner, search.flops, search.bytes)
            )
    return answers


def cases_of(ending: Ending, store: str) -> list[CaseResult]:
    groups: dict[tuple[Case, Target], list[tuple[Contest, int]]] = {}
    for contest in ending.contests:
        for index, heat in enumerate(contest.heats):
            groups.setdefault((heat.scene.case, heat.search.target), []).append((contest, index))
    wholes = {(r.case, r.target): r.finding for r in ending.reports if isinstance(r.finding, p.Confirmed)}
    results = []
    for (case, target), members in groups.items():
        time_us = baseline_us = None
        contest, index = members[0]
        if (whole := wholes.get((case, target))) is not None:
            time_us, baseline_us = (timing.time_us if timing else None for timing in (whole.tuned, whole.baseline))
        elif len(members) == 1 and contest.winner is not None:
            own = next(times for times in contest.winner.times if times.search == contest.heats[index].id)
            time_us, baseline_us = own.timing.time_us, own.baseline_us
        searches = [contest.heats[index].id for contest, index in members]
        winners = winners_of([contest for contest, _ in members])
        results.append(CaseResult(case.params, target, winners, time_us, baseline_us, case.workload, searches, store))
    return results


def operations_of(ending: Ending) -> list[Operation]:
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


def findings_of(ending: Ending) -> list[Finding]:
    found = [Finding("unavailable", "", Key(), "", message) for message in ending.unavailable]
    mistakes = set()
    for report in ending.reports:
        if isinstance(mistake := report.finding, p.Mistake) and mistake.message not in mistakes:
            mistakes.add(mistake.message)
            kind = "unanswered" if mistake.exit_code == 1 else "mistake"
            found.append(
                Finding(
                    kind, shown_name(report.case.workload), report.case.params, report.target.device, mistake.message
                )
            )
    for contest in ending.contests:
        site, device = contest.site, contest.heats[0].search.target.device
        if contest.failure in mistakes or contest.phase is not Phase.CLOSED:
            continue
        if contest.winner is None and contest.cut_short:
            kind = "unanswered" if contest.incumbent is None else "unfinished"
            found.append(Finding(kind, site.kernel, site.key, device, "the budget ended before it had a winner"))
        elif contest.winner is None:
            found.append(Finding("failed", site.kernel, site.key, device, contest.failure or "no config is valid"))
        elif contest.cut_short:
            found.append(Finding("unfinished", site.kernel, site.key, device, "the budget ended its search"))
    return found


def plan_of(contests: Sequence[Contest]) -> list[Planned]:
    """Costs come from the store's trials of the same searches, where there are any."""
    plan = []
    for contest in contests:
        known = [known for heat in contest.heats for known in heat.known.values()]
        costs = [(k.device_s or 0.0) + (k.compile_s or 0.0) for k in known]
        to_measure = contest.expected
        estimate = to_measure * sum(costs) / len(costs) if costs else None if to_measure else 0.0
        size = contest.strategy.space.size if contest.strategy else None
        target = contest.heats[0].search.target
        plan.append(
            Planned(
                contest.site.kernel,
                contest.site.key,
                target,
                len(contest.heats),
                size,
                contest.reused,
                to_measure,
                estimate,
            )
        )
    return plan
