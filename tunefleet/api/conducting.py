"""Conducts a job whose pool is open, from opening the store to closing its row."""

from __future__ import annotations

import functools
import importlib
import os
import shlex
import socket
import time
from collections.abc import Sequence
from typing import Any

from tunefleet.api import commits, lost_models, plans, results, starts
from tunefleet.api.job_request import JobRequest
from tunefleet.api.results import JobResult
from tunefleet.db import gates, sections
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, NoAnswer, Unavailable
from tunefleet.findings import Finding, by_urgency
from tunefleet.operations import with_operations
from tunefleet.reports.rules import fit_rules
from tunefleet.runtime.lookup import Rule
from tunefleet.scheduler.driver import Driver, JobOutcome, Watcher
from tunefleet.scheduler.job_spec import JobKind, JobSpec
from tunefleet.scheduler.planner import Planner
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.recorder import Recorder
from tunefleet.scheduler.state.events import Event
from tunefleet.scheduler.state.study import Study
from tunefleet.starting_points.matching import StartingPoints
from tunefleet.workers.protocol import WorkloadError

_MOST_ERRORS_SHOWN = 20


def conduct(
    job: JobRequest, pool: Pool, so_far: Sequence[Event], *, offered: StartingPoints, watcher: Watcher
) -> JobResult:
    """``so_far`` is what has happened in the pool already."""
    options = job.options
    if options.strategy in ("auto", "guided") and "torch" in job.sources.preload:
        importlib.import_module("tunefleet.search_spaces.guided")  # now, while the workers load torch
    with Database(job.store, writing=not job.dry_run) as database:
        database.on_outage = watcher.note
        if job.command != gates.COMMAND:
            database.read(lambda connection: gates.refuse_own_tag(connection, options.tag), None)
        inside_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
        if inside_ray_job and database.address.path is not None:
            watcher.note(_where_results_go(database))
        extra = {"paths": job.sources.paths, **job.extra_options}
        extra |= commits.job_options([path for path, _ in job.sources.files.values()])
        if job.sources.recordings:
            extra["recordings"] = {name: folder.path for name, folder in job.sources.recordings.items()}
        recorder = Recorder(database, options, command=job.command, subject=job.subject, extra=extra)
        driver = Driver(
            pool,
            job.spec,
            options,
            planner=(job.planner or Planner)(database, options, job.spec, job.sources, offered.for_kernel),
            recorder=recorder,
            watcher=watcher,
            dry_run=job.dry_run,
            started=job.started,
        )
        outcome = driver.run(so_far)
        try:
            return _finish(job, outcome, recorder=recorder, driver=driver, offered=offered)
        except BaseException as error:
            recorder.abort(error)
            raise


def _finish(
    job: JobRequest, outcome: JobOutcome, *, recorder: Recorder, driver: Driver, offered: StartingPoints
) -> JobResult:
    """Puts the result together, and closes the job's row."""
    database = recorder.database
    own = job.recorded.relabelled(results.findings_of(outcome, job.spec))
    started = starts.starting_points_of(outcome.studies, dry_run=job.dry_run)
    own = [*own, *starts.findings_of(started, offered)]
    findings = by_urgency([*own, *job.recorded.skipped, *recorder.not_stored, *job.more_findings(outcome)])
    if _no_case_could_be_tuned(outcome, job.spec):
        _raise_why_nothing_ran(outcome, findings, is_gate=job.command == gates.COMMAND)
    plan = plans.plan_of(outcome.studies, database) if job.dry_run else []
    if not job.dry_run:
        _refit_rules(database, job.options.tag, outcome.studies)
    if recorder.is_night:
        recorder.add_options({lost_models.MODELS_OPTION: lost_models.models_of(outcome.had)})
    result = JobResult(
        job=recorder.job,
        measured=recorder.measured,
        reused=recorder.reused,
        winners=with_operations(results.winners_of(outcome.studies), (each.time for each in outcome.operations)),
        cache_misses=recorder.cache_misses,
        duration_s=time.monotonic() - job.started,
        operations=results.operations_of(outcome),
        findings=findings,
        plan=plan,
        estimated_s=plans.wall_time_s(plan, driver.machine.targets) if job.dry_run else None,
        changes=results.changes_of(outcome.studies),
        starting_points=started,
        unused=offered.unused(),
        store=database.address.with_password,
        searches=[each.id for study in outcome.studies for each in (*study.searches, *study.set_aside)],
        cases=results.cases_of(outcome, database.address.with_password),
    )
    # A sweep that finds a regression has done its work.
    has_failed = bool(result.exit_code) and not any(finding.kind == "regression" for finding in findings)
    recorder.finish("failed" if has_failed else "done", findings[0].message if findings else "", findings)
    return job.complete(result, outcome)


def _workload_errors(outcome: JobOutcome) -> list[WorkloadError]:
    return [report.finding for report in outcome.reports if isinstance(report.finding, WorkloadError)]


def _no_case_could_be_tuned(outcome: JobOutcome, spec: JobSpec) -> bool:
    """A sweep that has started a study always has a result, which its webhook and its report need."""
    if spec.kind is JobKind.SWEEP:
        return not outcome.studies
    messages = {error.message for error in _workload_errors(outcome) if error.exit_code != NoAnswer.exit_code}
    return all(study.failure in messages for study in outcome.studies)


def _raise_why_nothing_ran(outcome: JobOutcome, findings: Sequence[Finding], *, is_gate: bool) -> None:
    """Raises if there was no device, or if a workload is broken. A job that only ran out of time has a result.

    So has a gate whose workloads are broken: the pull request has broken them, and its summary must say how.
    """
    if outcome.unavailable:
        raise Unavailable("\n".join(outcome.unavailable))
    broken = list(dict.fromkeys(finding.message for finding in findings if finding.kind == "broken"))
    if not broken:
        return
    message = "\n".join(broken[:_MOST_ERRORS_SHOWN])
    if len(broken) > _MOST_ERRORS_SHOWN:
        message += f"\nand {len(broken) - _MOST_ERRORS_SHOWN:,} more"
    errors = [error for error in _workload_errors(outcome) if error.kind is None]
    if all(error.exit_code == Unavailable.exit_code for error in errors):
        raise Unavailable(message)
    if not is_gate:
        raise BadInput(message)


def _may_change_rules(study: Study) -> bool:
    if not study.decided_now:
        return False
    return study.effort.measured > 0 or study.winner is None or study.winner.config != study.plan.previous


def _refit_rules(database: Database, tag: str, studies: Sequence[Study]) -> None:
    """Stores the rules that choose a config for a key that was never tuned.

    They are fitted when winners change, so that `best` need not fit them, and answers as an exported table does.
    """
    changed = {(study.plan.kernel_key.kernel, study.target) for study in studies if _may_change_rules(study)}
    # A version that is the head again, as after an edit was undone, has lost its rules.
    answered = {(study.plan.kernel_key.kernel, study.target) for study in studies if study.winner is not None}

    def fit(connection: Any) -> dict[int, dict[str, Rule]]:
        return {
            section.head.version: fit_rules(section)
            for kernel, target in changed | answered
            for section in sections.sections(connection, tag, kernel)
            if section.target == target and ((kernel, target) in changed or section.head.rules is None)
        }

    for version, rules in database.read(fit, {}).items():
        database.write(functools.partial(sections.save_rules, tag=tag, version=version, rules=rules))


def _where_results_go(database: Database) -> str:
    path = shlex.quote(str(database.address))
    return (
        f"results go to {database.address} on {socket.gethostname()}. Query them with: "
        f"ray job submit -- tunefleet best KERNEL --store {path}"
    )
