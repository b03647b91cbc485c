"""Plans and runs ``tunefleet db prune``. Which versions stay is decided here, by the rules of exports."""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tunefleet.db import gates, history, winners
from tunefleet.db.database import Database, now, shown_time
from tunefleet.db.pruning import deleting, finals, findings, trials
from tunefleet.db.pruning.plan import Plan, job_count, last_final_before, running_jobs
from tunefleet.db.versions import Shelf, Version
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Record
from tunefleet.reports import retention
from tunefleet.scheduler.history import FINALS_READ
from tunefleet.scheduler.options import seconds

_ATTEMPTS = 3  # A plan is made again if a job begins before it can be used.


@dataclass(frozen=True)
class Pruned(Record):
    """What ``prune`` deleted, or in a dry run what it would."""

    store: str
    before: str  # Nothing newer was deleted.
    dry_run: bool
    deleted: dict[str, int]  # rows, by table
    freed_bytes: int | None  # None on PostgreSQL, and in a dry run
    notes: list[str]  # what was left undone, and why


def cutoff_for(older_than: Any) -> datetime.datetime:
    """Text needs its unit, since ``90`` would be seconds to the parser and days to most people."""
    if isinstance(older_than, datetime.timedelta):
        older_than = older_than.total_seconds()
    problem = f"--older-than must be a duration above zero in d, h, m or s, such as 90d or 36h, not {older_than!r}"
    if isinstance(older_than, str) and not re.search(r"[a-z]\s*$", older_than, re.IGNORECASE):
        raise BadInput(problem)
    try:
        age_s = seconds("--older-than", older_than)
    except BadInput:
        raise BadInput(problem) from None
    present, epoch = now(), datetime.datetime(1970, 1, 1)
    return present - datetime.timedelta(seconds=min(age_s, (present - epoch).total_seconds()))


def _exportable(lineage: list[Version]) -> set[int]:
    """The ids of the versions that a table would hold with any ``--max-versions``."""
    return {version.id for version in retention.retained(lineage, limit=len(lineage)).oldest_first()}


def _dated_visits(lineage: list[Version]) -> Iterator[tuple[int, int]]:
    """The versions and jobs whose exact times decide what a table holds, and where it says that it came from.

    Any other job's own row shows well enough that it tuned the version, unless it is of release 0.1.0.
    """
    visits = sorted((moment, version.id, job) for version in lineage for job, moment in version.visits.items())
    for version_id, in_a_row in itertools.groupby(visits, key=lambda visit: visit[1]):
        jobs = [job for _, _, job in in_a_row]
        yield from ((version_id, jobs[0]), (version_id, jobs[-1]))
    for version in lineage:
        stamps = (stamp for stamp in version.jobs if stamp.versions is None or stamp is version.changed_by)
        yield from ((version.id, stamp.job) for stamp in stamps)


def _choose_versions(connection: Any, plan: Plan, tag: str) -> None:
    """A version stays if a table holds it now or did at the horizon, or if a job has tuned it since."""
    shelf = Shelf(connection, tag)
    lineages, lineages_then = shelf.lineages(), Shelf(connection, tag, plan.horizon).lineages()
    kept = plan.kept_versions[tag]
    for lineage in (*lineages, *lineages_then):
        kept |= _exportable(lineage)
        plan.dated_visits[tag].update(_dated_visits(lineage))
    kept.update(head.version for head in winners.heads(connection, tag))
    # A running job may be using any version.
    kept.update(version.id for version in shelf.versions() if version.last_at > plan.horizon or plan.running_jobs)
    heirs = {(newest.kernel, newest.target.device): newest.id for newest, *_ in lineages_then}
    for lineage in lineages:
        kernel, device = lineage[0].kernel, lineage[0].target.device
        kept |= history.last_swept_versions(connection, tag, kernel)  # Bans and rollbacks reach these too.
        # A starting point that has won goes on competing for as long as some version has it as a winner.
        starts = {version.id: history.winning_starts(connection, tag, version.id) for version in lineage}
        competing = {start for version in lineage if version.id in kept for start in starts[version.id]}
        for version in lineage:
            if version.id in kept or starts[version.id] - competing or (kernel, device) not in heirs:
                kept.add(version.id)
                competing |= starts[version.id]
            else:
                plan.withdrawn[tag][version.id] = heirs[kernel, device]


def _plan(connection: Any, cutoff: datetime.datetime) -> Plan:
    plan = Plan(
        cutoff=cutoff,
        horizon=last_final_before(connection, cutoff) or cutoff,
        finals_read=FINALS_READ,
        job_count=job_count(connection),
        running_jobs=running_jobs(connection, now()),
    )
    for tag in gates.tags_with_winners(connection):
        _choose_versions(connection, plan, tag)
    finals.add_finals(connection, plan)
    finals.add_operations(connection, plan)
    if not plan.running_jobs:
        trials.add_trials(connection, plan)
        trials.add_gates(connection, plan)
    findings.add_findings(connection, plan)
    plan.counts.update(
        trials=len(plan.reusable.trials),
        searches=len(plan.reusable.searches),
        findings=len(plan.history.findings) + len(plan.reusable.findings),
    )
    return plan


def _left_for(job: str) -> str:
    return f"{job}, so the rows of old versions and gates were left for it to reuse. Prune again when it has ended."


def run(database: Database, cutoff: datetime.datetime, *, dry_run: bool) -> Pruned:
    bytes_before = deleting.file_bytes(database)
    for _ in range(_ATTEMPTS):
        plan: Plan = database.read(lambda connection: _plan(connection, cutoff), None, snapshot=True)
        deletion = deleting.Deletion(database, plan)
        is_needed = not dry_run and plan.counts.total() > 0
        if not is_needed or deletion.begin(subject=f"before {shown_time(cutoff)}"):
            break
    else:
        raise Unavailable(f"jobs keep starting on {database.address}, so nothing was pruned: try again later")
    notes = [_left_for(f"Job {job} is running") for job in plan.running_jobs[:1]]
    if is_needed:
        deletion.delete_history()
        if not deletion.delete_reusable():
            notes.append(_left_for("A job has begun"))
    freed_bytes = None
    if bytes_before is not None and not dry_run:
        if problem := deleting.compact(database):
            notes.append(f"The file was not made smaller: {problem}. New rows reuse its free space.")
        freed_bytes = max(0, bytes_before - (deleting.file_bytes(database) or 0))
    counts = plan.counts if dry_run else deletion.counts
    return Pruned(
        store=str(database.address),
        before=shown_time(cutoff),
        dry_run=dry_run,
        deleted={table: counts[table] for table in deleting.TABLE_NAMES},
        freed_bytes=freed_bytes,
        notes=notes,
    )
