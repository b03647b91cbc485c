"""``sweep --against``: turns a sweep's job into a gate, and its outcome into verdicts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from tunefleet.api.results import JobResult
from tunefleet.api.running import JobRequest
from tunefleet.db import gates, winners
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, suggest
from tunefleet.findings import Finding
from tunefleet.model import Key
from tunefleet.reports import gate
from tunefleet.reports.gate import Verdict
from tunefleet.scheduler.driver import JobOutcome, Watcher
from tunefleet.scheduler.gate import GatePlanner
from tunefleet.scheduler.state.study import Study
from tunefleet.wording import count, micros


def as_gate(sweep: JobRequest, database: Database, *, remeasure: bool, watcher: Watcher) -> JobRequest:
    """The gate against the tag that ``sweep`` would have changed."""
    against = sweep.options.tag
    database.read(lambda connection: gates.refuse_own_tag(connection, against), None)
    heads = database.read(lambda connection: winners.heads(connection, against), [])
    if not heads:
        tags = database.read(gates.tags_with_winners, [])
        hint = suggest(against, tags) if tags else "Run the sweep first, or check --store."
        raise BadInput(f"{database.address} has no winners under the tag {against} to judge against. {hint}")
    known_devices = {head.target.device for head in heads}

    def more_findings(outcome: JobOutcome) -> list[Finding]:
        # A gate that could judge nothing must not pass.
        kind = "skipped" if outcome.studies else "unavailable"
        message = f"the tag {against} has no winner on this device model, only on {', '.join(sorted(known_devices))}"
        unknown = sorted({target.device for target in outcome.targets} - known_devices)
        return [*sweep.more_findings(outcome), *(Finding(kind, "", Key(), device, message) for device in unknown)]

    def with_verdicts(result: JobResult, outcome: JobOutcome) -> JobResult:
        if sweep.dry_run:
            return result
        if repeated := sum(map(_repeats_a_verdict, outcome.studies)):
            watcher.note(f"an earlier gate judged this code on {count(repeated, 'key')}: --remeasure times it again")
        verdicts = gate.by_urgency([_verdict(study, sweep.spec.threshold) for study in outcome.studies])
        told = {(each.kernel, each.key, each.target.device, each.detail) for each in verdicts}
        others = [each for each in result.findings if (each.kernel, each.key, each.device, each.message) not in told]
        markdown = gate.markdown(against, verdicts, others, passed=not result.exit_code)
        return dataclasses.replace(result, verdicts=verdicts, markdown=markdown)

    return dataclasses.replace(
        sweep,
        command=gates.COMMAND,
        options=dataclasses.replace(sweep.options, tag=gates.tag_of_gates(against)),
        extra_options={"against": against, "threshold": sweep.spec.threshold},
        planner=functools.partial(GatePlanner, against=against, remeasure=remeasure),
        more_findings=more_findings,
        complete=with_verdicts,
    )


def _repeats_a_verdict(study: Study) -> bool:
    return bool(study.plan.verdict_signature) and study.winner is not None and not study.decided_now


def _verdict(study: Study, threshold: float) -> Verdict:
    plan, winner = study.plan, study.winner
    said = functools.partial(Verdict, plan.kernel_key.kernel, plan.kernel_key.key, study.target)
    if not plan.verdict_signature:
        return said("unchanged", config=winner.config if winner else None)
    own = [each for each in study.findings if (each.kernel, each.key) == (plan.kernel_key.kernel, plan.kernel_key.key)]
    regression, slow_device = (_first(own, kind) for kind in ("regression", "slow_device"))
    if winner is None:
        if regression:
            return said("regression", detail=regression.message)
        return said("not judged" if study.cut_short else "failed", detail=study.failure or "")

    before_us, time_us = _worst_case_us(study)
    said = functools.partial(said, before_us=before_us, time_us=time_us, config=winner.config, verified=winner.verified)
    if regression:
        return said("regression", detail=regression.message)
    if slow_device:
        return said("not judged", detail=slow_device.message)
    if before_us is None and plan.history is not None:
        then = f"the tag's {micros(plan.history.time_us)} is of another case or other inputs"
        return said("not judged", detail=f"{then}; {plan.why_searched}")
    if before_us is None:
        return said("new", detail=plan.why_searched)
    return said("faster" if time_us * (1 + threshold) < before_us else "same", detail=plan.why_searched)


def _first(findings: Sequence[Finding], kind: str) -> Finding | None:
    return next((finding for finding in findings if finding.kind == kind), None)


def _worst_case_us(study: Study) -> tuple[float | None, float]:
    """The time to beat and today's, on the case that has slowed down most."""
    assert study.winner is not None
    references = study.plan.history.reference_times if study.plan.history else {}
    case_of = {each.id: each.case for each in study.searches}
    pairs = [
        (reference.time.timing.time_us, time.timing.time_us)
        for time in study.winner.times
        if time.search in case_of and (reference := references.get(case_of[time.search]))
    ]
    if not pairs:
        return None, study.winner.times[0].timing.time_us
    return max(pairs, key=lambda pair: pair[1] / pair[0])
