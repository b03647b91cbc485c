"""What a prune must keep, and what it has found that it can delete."""

from __future__ import annotations

import datetime
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import sqlalchemy as sa

from tunefleet.db import jobs
from tunefleet.db import tables as t

# A job that has shown no life for this long is taken for dead. One that waits for its store to return is quiet too.
_DEAD_AFTER = datetime.timedelta(minutes=10)


@dataclass
class Rows:
    """The ids of rows to delete. A winner's times go with it, and so do an operation's parts."""

    winners: list[int] = field(default_factory=list)
    operations: list[int] = field(default_factory=list)
    trials: list[int] = field(default_factory=list)
    searches: list[int] = field(default_factory=list)
    findings: list[int] = field(default_factory=list)


@dataclass
class Plan:
    """One prune, from one snapshot. Its maker says which versions stay, and this package adds the rest."""

    cutoff: datetime.datetime  # Nothing newer is deleted.
    horizon: datetime.datetime  # the time of the last final before that
    finals_read: int  # how many of each key's latest finals a sweep reads
    job_count: int  # in the snapshot
    running_jobs: list[int]
    # By tag, the versions whose winners stay, with all their trials.
    kept_versions: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    # By tag, the versions whose winners are to be withdrawn, each with its heir's id: see `prunes.Prune`.
    withdrawn: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    # By tag, pairs of a version and a job whose last final there must stay, since exports go by its time.
    dated_visits: dict[str, set[tuple[int, int]]] = field(default_factory=lambda: defaultdict(set))
    history: Rows = field(default_factory=Rows)  # No job can come to need these.
    reusable: Rows = field(default_factory=Rows)  # A job would reuse these if it ran old code again.
    counts: Counter[str] = field(default_factory=Counter)  # of all those rows, by table
    timed_searches: set[int] = field(default_factory=set)  # those that the remaining finals were held on

    def versions_in_use(self) -> set[int]:
        return {version for of_tag in self.kept_versions.values() for version in of_tag}


def last_final_before(connection: sa.Connection, cutoff: datetime.datetime) -> datetime.datetime | None:
    return connection.scalar(sa.select(sa.func.max(t.winners.c.created_at)).where(t.winners.c.created_at < cutoff))


def job_count(connection: sa.Connection) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(t.jobs)).scalar_one()


def running_jobs(connection: sa.Connection, now: datetime.datetime) -> list[int]:
    job = t.jobs.c
    query = sa.select(job.id).where(job.status.in_(jobs.UNENDED), job.updated_at > now - _DEAD_AFTER)
    return list(connection.scalars(query.order_by(job.id)))


def highest_id(connection: sa.Connection, table: sa.Table) -> int | None:
    """That row must stay, or SQLite would give its id to the next one."""
    return connection.scalar(sa.select(sa.func.max(table.c.id)))
