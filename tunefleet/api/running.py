"""Runs one job, from opening its pool to closing its row in the store."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.api import plans, results
from tunefleet.api.results import JobResult
from tunefleet.db import sections
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, Unavailable
from tunefleet.findings import Finding, by_urgency
from tunefleet.reports.rules import fit_rules
from tunefleet.runtime.lookup import Rule
from tunefleet.scheduler.driver import Driver, JobOutcome, Watcher
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.planner import Planner
from tunefleet.scheduler.pools.factory import open_pool
from tunefleet.scheduler.recorder import Recorder
from tunefleet.scheduler.state.study import Study
from tunefleet.workers.protocol import Setup
from tunefleet.workers.sources import Sources


@dataclass
class JobRequest:
    command: str
    subject: str
    sources: Sources
    spec: JobSpec
    options: Options
    store: str | os.PathLike[str] | None = None
    dry_run: bool = False
    started: float = field(default_factory=time.monotonic)
    about: Mapping[str, Any] = field(default_factory=dict)  # stored with its options
    more_findings: Callable[[JobOutcome], Sequence[Finding]] = lambda ending: ()


def with_cluster(options: Options) -> Options:
    """Inside a Ray job, or wherever else ``RAY_ADDRESS`` is set, that cluster is the default."""
    return dataclasses.replace(options, ray=options.ray or os.environ.get("RAY_ADDRESS") or None)


def run(job: JobRequest, watcher: Watcher) -> JobResult:
    options = with_cluster(job.options)
    setup = Setup(job.sources, options.timeout, options.timer, options.verbose, options.compile_timeout or 0.0)
    # The pool comes first, so that its workers import torch while the store opens.
    with open_pool(setup, options) as pool, Database(job.store, writing=not job.dry_run) as database:
        database.on_outage = watcher.note
        if database.address.path is not None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
            watcher.note(_where_results_go(database))
        recorder = Recorder(database, job.command, job.subject, options, {"paths": job.sources.paths, **job.about})
        planner = Planner(database, options, job.spec)
        driver = Driver(pool, job.spec, options, planner, recorder, watcher, job.dry_run, started=job.started)
        ending = driver.run()
        if ending.unavailable and not ending.studies:
            raise Unavailable("\n".join(ending.unavailable))
        findings = by_urgency([*results.findings_of(ending, job.spec), *job.more_findings(ending)])
        if not ending.studies and (broken := [found.message for found in findings if found.kind == "broken"]):
            lacking = all(getattr(report.finding, "exit_code", 2) == Unavailable.exit_code for report in ending.reports)
            raise (Unavailable if lacking else BadInput)("\n".join(broken[:20]))
        plan = plans.plan_of(ending.studies, database) if job.dry_run else []
        _refit_rules(database, options.tag, ending.studies)
        result = JobResult(
            recorder.job,
            recorder.measured,
            recorder.reused,
            results.winners_of(ending.studies),
            recorder.cache_misses,
            time.monotonic() - job.started,
            results.operations_of(ending),
            findings,
            plan,
            plans.wall_time_s(plan, driver.machine.lanes) if job.dry_run else None,
            results.changes_of(ending.studies),
            database.address.with_password,
            [heat.id for study in ending.studies for heat in study.heats],
            results.cases_of(ending, database.address.with_password),
        )
        recorder.finish("failed" if result.exit_code else "done", findings[0].message if findings else "", findings)
    return result


def _refit_rules(database: Database, tag: str, studies: Sequence[Study]) -> None:
    """Done when winners change, so that `best` need not, and so that it answers as an exported table does."""
    news = (c for c in studies if c.decided_now and (c.measured or not c.winner or c.winner.config != c.previous))
    changed = {(study.kernel_key.kernel, study.heats[0].search.target) for study in news}

    def fit(connection: Any) -> dict[int, dict[str, Rule]]:
        found = (
            s for kernel, target in changed for s in sections.sections(connection, tag, kernel) if s.target == target
        )
        return {section.head.version: fit_rules(section) for section in found}

    for version, rules in database.read(fit, {}).items():
        database.write(functools.partial(sections.save_rules, tag=tag, version=version, rules=rules))


def _where_results_go(database: Database) -> str:
    path = shlex.quote(str(database.address))
    return (
        f"results go to {database.address} on {socket.gethostname()}. Query them with: "
        f"ray job submit -- tunefleet best KERNEL --store {path}"
    )
