"""``tunefleet.sweep``."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from tunefleet.api import running
from tunefleet.api.results import JobResult
from tunefleet.api.workloads import add_workload
from tunefleet.db import findings, jobs, locks, winners
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, TunefleetError, Unavailable
from tunefleet.findings import Finding
from tunefleet.model import Key, digest
from tunefleet.reports import webhook
from tunefleet.scheduler.driver import JobOutcome, Watcher
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.sweeps import file as sweep_file
from tunefleet.scheduler.sweeps.job_spec import SweepSpec
from tunefleet.workers.sources import Sources


def sweep(
    file: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    watcher: Watcher | None = None,
    **options: Any,
) -> JobResult:
    """Runs a sweep file: checks what is finished, searches what is new or changed, and finds regressions.

    ``store`` and ``options`` override the file's. A regression or a broken workload raises nothing: see the result's
    ``findings`` and ``exit_code``.

    Raises:
        BadInput: the file is wrong, or none of its workloads can run.
        Unavailable: this sweep is running already, or no device, the cluster or the store can be had.
    """
    started, watcher = time.monotonic(), watcher or Watcher()
    read = sweep_file.read(file)
    hook = webhook.address(read.webhook)
    settings = _within_budget({**read.options, **{name: v for name, v in options.items() if v is not None}})

    def notify(headline: str, found: list[Finding], **fields: Any) -> None:
        if hook and not dry_run:
            problem = webhook.post(hook, f"tunefleet sweep {read.path.name}: {headline}", found, fields)
            if problem:
                watcher.note(problem)

    try:
        result = _run(read, settings, store or read.store, dry_run, watcher, started)
    except TunefleetError as error:
        notify(f"it could not run: {error}", [], job=None, exit_code=error.exit_code)
        raise
    if result.exit_code:
        notify(f"job {result.job} needs attention", result.findings, job=result.job, exit_code=result.exit_code)
    return result


def _within_budget(given: dict[str, Any]) -> Options:
    """Leaves time to start, to close the pool and to write. No one hung trial may take much of the rest."""
    options = Options.of(**given)
    if options.budget is None:
        return options
    kept_s = min(0.2 * options.budget, 3 + 0.002 * options.budget)
    short_s = min(options.timeout, max(3.0, options.budget / 8))
    limits = {} if "timeout" in given else dict(timeout=short_s, compile_timeout=options.timeout)
    return Options.of(**{**given, **limits, "budget": options.budget - kept_s})


def _run(
    read: sweep_file.SweepFile, options: Options, store: Any, dry_run: bool, watcher: Watcher, started: float
) -> JobResult:
    for note in read.notes:
        watcher.note(note)
    sources, entries, found = Sources(), [], []
    for entry in read.entries:
        try:
            entries.append((add_workload(sources, entry.workload, str(read.path.parent)), entry))
        except BadInput as error:
            found.append(Finding("broken", entry.workload, Key(), "", str(error)))
    if not entries:
        raise BadInput("\n".join(finding.message for finding in found))
    # Not the file's path, which differs from one pod or Ray job to the next.
    name = digest(
        read.path.resolve().name, options.tag, sorted(options.arch), sorted({e.workload for e in read.entries})
    )
    with Database(store, writing=not dry_run) as database, _alone(database, name, read, dry_run):
        answered = database.read(lambda connection: winners.last_answered(connection, options.tag), {})
        spec = SweepSpec(entries, read.threshold, answered)
        found += () if dry_run else _unreported(database, name)

        def more_findings(ending: JobOutcome) -> list[Finding]:
            return [*found, *spec.skipped, *_unmatched(spec, ending)]

        subject, about = read.path.name, {"sweep": name, "threshold": read.threshold}
        job = running.JobRequest(
            "sweep", subject, sources, spec, options, store, dry_run, started, about, more_findings
        )
        return running.run(job, watcher)


@contextlib.contextmanager
def _alone(database: Database, name: str, read: sweep_file.SweepFile, dry_run: bool) -> Iterator[None]:
    with contextlib.nullcontext(True) if dry_run else locks.locked(database, name) as had:
        if not had:
            others = (f" (job {j.id} on {j.host}, since {j.started_at})" for j in _unended(database, name)[-1:])
            raise Unavailable(f"another sweep of {read.path.name} is running on this store{next(others, '')}")
        yield


def _unended(database: Database, name: str) -> list[jobs.Job]:
    """This sweep's jobs since the last one that reached its end."""
    unended: list[jobs.Job] = []
    for job in (job for job in database.read(jobs.list_jobs, []) if job.options.get("sweep") == name):
        unended = [] if job.status in jobs.ENDED else [*unended, job]
    return unended


def _unreported(database: Database, name: str) -> list[Finding]:
    """A regression is reported once. If the sweep that found it was killed first, the next one does that."""
    ids = [job.id for job in _unended(database, name)]
    if not ids:
        return []
    database.write(lambda connection: jobs.mark_lost(connection, ids))
    found = database.read(lambda connection: findings.of_jobs(connection, ids), [])
    return [finding for finding in found if finding.kind == "regression"]


def _unmatched(spec: SweepSpec, ending: JobOutcome) -> Iterator[Finding]:
    """A miss stays one unless its case gives the very key, which a workload can't for a layout that it never builds."""
    sites: dict[Any, set[tuple[str, Key]]] = {}
    for study in ending.studies:
        for heat in study.heats:
            sites.setdefault(heat.search.target, set()).add((study.kernel_key.kernel, study.kernel_key.key))
    for (target, case), missed in spec.missed.items():
        for kernel, key in missed:
            if (kernel, key) not in sites.get(target, ()):
                yield Finding("skipped", kernel, key, target.device, f"this miss was not tuned by {case}")
