"""Stores and lists jobs. Every command that changes results, such as a tune, a sweep or a ban, is one."""

from __future__ import annotations

import datetime
import json
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.database import clean, find_or_add, now, shown_time
from tunefleet.model import Record, canonical

HEARTBEAT_S = 2.0  # A running job updates its row this often.
UNENDED = ("running", "cancelling")
RAN_TO_COMPLETION = ("done", "failed")  # the statuses of a job that ran to its end and stored its findings
_LOST_AFTER = datetime.timedelta(seconds=60)  # without a heartbeat


@dataclass(frozen=True)
class Job(Record):
    """A job, as ``tunefleet jobs`` lists it."""

    id: int
    command: str
    subject: str  # the workload, sweep file or kernel that the command was given
    tag: str
    # running, done, failed, aborted (by an error), interrupted, cancelling, cancelled, or lost (its heartbeat stopped)
    status: str
    message: str  # its progress while it runs, and then its most urgent finding or its error
    measured: int  # trials that it ran
    reused: int  # trials that it took from the store
    cache_misses: int  # compiles that had to run in a device's own process
    device_s: float
    duration_s: float
    started_at: str
    host: str
    options: dict[str, Any]
    regressions: int = 0  # that it found


def begin(
    connection: sa.Connection,
    uid: str,
    command: str,
    subject: str,
    tag: str,
    options: Mapping[str, Any],
    started_at: datetime.datetime | None = None,
) -> int:
    """Adds a running job and returns its id. ``uid`` is unique to the job, so that a retry finds the same row."""
    values = dict(command=command, subject=subject, tag=tag, options=canonical(options), host=socket.gethostname())
    counts = dict(measured=0, reused=0, cache_misses=0, device_s=0.0)
    state = dict(status="running", message="", started_at=started_at or now(), updated_at=now())
    return find_or_add(connection, t.jobs, digest=uid, values={**values, **counts, **state})


def exists(connection: sa.Connection, uid: str) -> bool:
    return connection.scalar(sa.select(t.jobs.c.id).where(t.jobs.c.digest == uid)) is not None


def update(connection: sa.Connection, job: int, **values: Any) -> None:
    """Sets some columns of a job's row, which also counts as its heartbeat."""
    values = {name: clean(value) if isinstance(value, str) else value for name, value in values.items()}
    connection.execute(sa.update(t.jobs).where(t.jobs.c.id == job).values(**values, updated_at=now()))


def beat(connection: sa.Connection, job: int, progress: str) -> bool:
    """Shows that a job is alive, and how far it has come. Returns whether it has been asked to stop."""
    update(connection, job, message=progress)
    return bool(connection.scalar(sa.select(t.jobs.c.status).where(t.jobs.c.id == job)) == "cancelling")


def ask_to_stop(connection: sa.Connection, job: int) -> None:
    running = sa.update(t.jobs).where(t.jobs.c.id == job, t.jobs.c.status == "running")
    connection.execute(running.values(status="cancelling"))


def mark_lost(connection: sa.Connection, ids: Sequence[int]) -> None:
    """Marks those of the jobs that are running as lost. ``updated_at`` keeps the time of their last heartbeat."""
    connection.execute(
        sa.update(t.jobs).where(t.jobs.c.id.in_(ids), t.jobs.c.status.in_(UNENDED)).values(status="lost")
    )


def list_jobs(connection: sa.Connection) -> list[Job]:
    """Every job, oldest first."""
    return [_job_of(row) for row in connection.execute(_with_regressions().order_by(t.jobs.c.id))]


def find(connection: sa.Connection, job: int) -> Job | None:
    row = connection.execute(_with_regressions().where(t.jobs.c.id == job)).first()
    return None if row is None else _job_of(row)


def _with_regressions() -> sa.Select[Any]:
    found = sa.select(sa.func.count()).where(t.findings.c.job_id == t.jobs.c.id, t.findings.c.kind == "regression")
    return sa.select(t.jobs, found.scalar_subquery().label("regressions"))


def _job_of(row: Any) -> Job:
    lost = row.status in UNENDED and now() - row.updated_at > _LOST_AFTER
    return Job(
        id=row.id,
        command=row.command,
        subject=row.subject,
        tag=row.tag,
        status="lost" if lost else row.status,
        message=row.message,
        measured=row.measured,
        reused=row.reused,
        cache_misses=row.cache_misses,
        device_s=row.device_s,
        duration_s=(row.updated_at - row.started_at).total_seconds(),
        started_at=shown_time(row.started_at),
        host=row.host,
        options=json.loads(row.options),
        regressions=row.regressions,
    )
