"""Runs one job, from opening its pool to closing its row in the store."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.api import results
from tunefleet.api.results import JobResult
from tunefleet.db import sections
from tunefleet.db.database import Database
from tunefleet.errors import Unavailable
from tunefleet.model import Case
from tunefleet.reports.rules import fit_rules
from tunefleet.runtime.lookup import Rule
from tunefleet.scheduler.contest import Contest
from tunefleet.scheduler.driver import Driver, Watcher
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.planning import Planner
from tunefleet.scheduler.pool import open_pool
from tunefleet.scheduler.recorder import Recorder
from tunefleet.workers.protocol import Setup
from tunefleet.workers.sources import Sources


@dataclass
class Job:
    command: str
    subject: str
    sources: Sources
    cases: Sequence[Case]
    options: Options
    store: str | os.PathLike[str] | None = None
    dry_run: bool = False
    started: float = field(default_factory=time.monotonic)


def with_cluster(options: Options) -> Options:
    """Inside a Ray job, or wherever else ``RAY_ADDRESS`` is set, that cluster is the default."""
    return dataclasses.replace(options, ray=options.ray or os.environ.get("RAY_ADDRESS") or None)


def run(job: Job, watcher: Watcher) -> JobResult:
    options = with_cluster(job.options)
    setup = Setup(job.sources, options.timeout, options.timer, options.verbose)
    # The pool comes first, so that its workers import torch while the store opens.
    with open_pool(setup, options) as pool, Database(job.store, writing=not job.dry_run) as database:
        database.on_outage = watcher.note
        if database.address.path is not None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
            watcher.note(_where_results_go(database))
        recorder = Recorder(database, job.command, job.subject, options, {"paths": job.sources.paths})
        planner = Planner(database, options)
        driver = Driver(pool, job.cases, options, planner, recorder, watcher, job.dry_run, started=job.started)
        ending = driver.run()
        if ending.unavailable and not ending.contests:
            raise Unavailable("\n".join(ending.unavailable))
        findings = results.findings_of(ending)
        _refit_rules(database, options.tag, ending.contests)
        result = JobResult(
            recorder.job,
            recorder.measured,
            recorder.reused,
            results.winners_of(ending.contests),
            recorder.cache_misses,
            time.monotonic() - job.started,
            results.operations_of(ending),
            findings,
            results.plan_of(ending.contests) if job.dry_run else [],
            [heat.id for contest in ending.contests for heat in contest.heats],
            results.cases_of(ending, database.address.with_password),
        )
        recorder.finish("failed" if result.exit_code else "done", findings[0].message if findings else "")
    return result


def _refit_rules(database: Database, tag: str, contests: Sequence[Contest]) -> None:
    """Done when winners change, so that `best` need not, and so that it answers as an exported table does."""
    changed = {(c.site.kernel, c.heats[0].search.target) for c in contests if c.decided_now}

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
