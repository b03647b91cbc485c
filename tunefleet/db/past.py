"""Works out which winners held at an earlier time. The store does not say when one was withdrawn, but shows why."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import bans, prunes
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.database import clean
from tunefleet.db.trials import TARGET_COLUMNS, target_of
from tunefleet.model import Config, Key, Status


@dataclass(frozen=True)
class Past:
    """An earlier time, and the winners that one version had then."""

    at: datetime.datetime
    winner_ids: Mapping[Key, int]


def end_of(connection: sa.Connection, job: int) -> datetime.datetime:
    """When a job last wrote anything. A ban or a rollback closes its row before it makes its changes."""
    moments = [connection.scalar(sa.select(t.jobs.c.updated_at).where(t.jobs.c.id == job))]
    for table in (t.winners, t.bans):
        moments.append(connection.scalar(sa.select(sa.func.max(table.c.created_at)).where(table.c.job_id == job)))
    return max(moment for moment in moments if moment is not None)


def pruned_past(connection: sa.Connection, job: int) -> datetime.datetime | None:
    """The store's horizon, if a job ended before it, so that what it did can't be worked out any more."""
    horizon = prunes.horizon(connection)
    if horizon is None or connection.scalar(sa.select(t.jobs.c.id).where(t.jobs.c.id == job)) is None:
        return None
    return horizon if end_of(connection, job) < horizon else None


def failures_of(connection: sa.Connection, which: sa.ColumnElement[bool]) -> dict[int, datetime.datetime]:
    """By id, when each of these winners first had a failed trial of the kind that withdraws a winner."""
    search, trial, winner, times = t.searches.c, t.trials.c, t.winners.c, t.winner_times.c
    of_its_key = (search.version_id == winner.version_id) & (search.key_digest == winner.key_digest)
    of_its_config = (trial.search_id == search.id) & (trial.config == winner.config)
    on_its_case = sa.exists().where(times.winner_id == winner.id, times.search_id == search.id)
    other = t.trials.alias()
    case_is_sound = sa.exists().where(other.c.search_id == search.id, other.c.status == "ok")
    is_wrong = trial.status.in_([Status.WRONG.value, Status.CRASHED.value]) & case_is_sound
    query = sa.select(winner.id, sa.func.min(trial.created_at))
    query = query.select_from(t.winners.join(t.searches, of_its_key).join(t.trials, of_its_config))
    query = query.where(which, trial.status != "ok", trial.created_at >= winner.created_at, on_its_case | is_wrong)
    return {row[0]: row[1] for row in connection.execute(query.group_by(winner.id))}


def winners_at(connection: sa.Connection, tag: str, at: datetime.datetime) -> list[Any]:
    """The rows of the winners that were current then, in all versions."""
    winner = t.winners.c
    of_key = (winner.version_id, winner.key_digest)
    in_order = (winner.created_at, winner.id)
    next_at = sa.func.lead(winner.created_at, type_=sa.DateTime).over(partition_by=of_key, order_by=in_order)
    columns = (winner.id, winner.version_id, winner.key, winner.config, winner.current, winner.created_at)
    timeline = sa.select(*columns, next_at.label("next_at"))
    rows = timeline.where(winner.tag == clean(tag)).subquery()
    query = sa.select(rows, t.versions.c.kernel, *TARGET_COLUMNS)
    query = query.select_from(rows.join(t.versions, t.versions.c.id == rows.c.version_id).join(t.targets))
    latest = connection.execute(query.where(rows.c.created_at <= at, rows.c.next_at.is_(None) | (rows.c.next_at > at)))
    candidates = latest.all()
    failed_at = failures_of(connection, is_among(winner.id, (row.id for row in candidates if not row.current)))

    @functools.cache
    def banned(kernel: str, moment: datetime.datetime | None) -> bans.Banned:
        return bans.Banned(bans.made_by(connection, tag, kernel, moment))

    def held(row: Any) -> bool:
        if row.current:
            return True
        if failed_at.get(row.id, datetime.datetime.max) <= at:
            return False
        what = (target_of(row), Key.parse(row.key), Config.parse(row.config))
        if banned(row.kernel, at)(*what):  # The ban withdrew it, unless that had been lifted before it won.
            lasting = bans.made_by(connection, tag, row.kernel, at, not_lifted_by=row.created_at)
            if bans.Banned(lasting)(*what):
                return False
        # If nothing shows when it was withdrawn, it is safer left out.
        return row.next_at is not None or row.id in failed_at or banned(row.kernel, None)(*what)

    return list(filter(held, candidates))
