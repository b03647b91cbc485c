"""What a job gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tunefleet.api.workloads import shown_name
from tunefleet.db.jobs import Finding
from tunefleet.db.winners import exact_answer
from tunefleet.model import Answer, Fields, Key, Record, Target
from tunefleet.scheduler.contest import Contest, Phase
from tunefleet.scheduler.driver import Ending
from tunefleet.workers import protocol as p

_EXIT_CODES = {"unavailable": 3, "regression": 4, "wrong": 4, "mistake": 2, "failed": 1, "unanswered": 1}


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


def operations_of(ending: Ending) -> list[Operation]:
    return [
        Operation(
            shown_name(report.case.workload),
            report.case.params,
            report.target,
            found.tuned.time_us,
            found.tuned.timer,
            found.default and found.default.time_us,
            found.baseline and found.baseline.time_us,
        )
        for report in ending.reports
        if isinstance(found := report.finding, p.Confirmed) and found.tuned is not None
    ]


def findings_of(ending: Ending, mistakes_are: str) -> list[Finding]:
    found = [Finding("unavailable", "", Key(), "", message) for message in ending.unavailable]
    mistakes = set()
    for report in ending.reports:
        if isinstance(mistake := report.finding, p.Mistake) and mistake.message not in mistakes:
            mistakes.add(mistake.message)
            kind = "unanswered" if mistake.exit_code == 1 else mistakes_are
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
        size = contest.strategy and contest.strategy.space.size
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
