"""Reads what earlier jobs have left for a sweep: the options of its own runs, and the cases that have had winners."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.database import clean
from tunefleet.model import Case, Fields, Key


@dataclass(frozen=True)
class TunedCase:
    """A case on which a kernel has had a winner, with any version of the code."""

    device: str
    arch: str
    kernel: str
    key: Key
    case: Case
    params: Fields  # the case's, with the workload's defaults filled in


def options_of_runs(connection: sa.Connection, file_name: str, tag: str) -> dict[int, dict[str, Any]]:
    """The options of each run of a sweep file, by the job's id. The oldest comes first."""
    job = t.jobs.c
    query = sa.select(job.id, job.options)
    query = query.where(job.command == "sweep", job.subject == clean(file_name), job.tag == clean(tag))
    # By time and not by id, since a merged store numbers the other store's jobs last.
    return {row.id: json.loads(row.options) for row in connection.execute(query.order_by(job.started_at, job.id))}


def with_current_winners(connection: sa.Connection, tag: str) -> list[TunedCase]:
    return _tuned_cases(connection, sa.and_(t.winners.c.tag == clean(tag), t.winners.c.current))


def tuned_by(connection: sa.Connection, jobs: Collection[int]) -> list[TunedCase]:
    return _tuned_cases(connection, is_among(t.winners.c.job_id, jobs))


def _tuned_cases(connection: sa.Connection, winners: sa.ColumnElement[bool]) -> list[TunedCase]:
    search, target = t.searches.c, t.targets.c
    columns = (target.device, target.arch, t.versions.c.kernel, search.key, search.workload, search.given)
    timed = sa.select(t.winner_times.c.search_id).join_from(t.winner_times, t.winners).where(winners)
    query = sa.select(*columns, search.params).select_from(t.searches.join(t.versions).join(t.targets))
    rows = connection.execute(query.where(search.id.in_(timed)).distinct().order_by(*columns))
    return [
        TunedCase(
            device=row.device,
            arch=row.arch,
            kernel=row.kernel,
            key=Key.parse(row.key),
            case=Case(row.workload, Fields.parse(row.given)),
            params=Fields.parse(row.params),
        )
        for row in rows
    ]
