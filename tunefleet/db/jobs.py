"""Jobs."""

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

HEARTBEAT_S = 5.0
ENDED = ("done", "failed")  # It ran its course, and has said what it found.
_SILENCE = datetime.timedelta(seconds=60)


@dataclass(frozen=True)
class Job(Record):
    id: int
    command: str
    subject: str
    tag: str
    status: str  # running, done, failed, aborted by an error, interrupted, or lost if its driver has fallen silent
    message: str
    measured: int
    reused: int
    cache_misses: int
    device_s: float
    duration_s: float
    started_at: str
    host: str
    options: dict[str, Any]


def begin(
    connection: sa.Connection,
    uid: str,
    command: str,
    subject: str,
    tag: str,
    options: Mapping[str, Any],
    started_at: datetime.datetime | None = None,
) -> int:
    values = dict(command=command, subject=subject, tag=tag, options=canonical(options), host=socket.gethostname())
    counts = dict(measured=0, reused=0, cache_misses=0, device_s=0.0)
    state = dict(status="running", message="", started_at=started_at or now(), updated_at=now())
    return find_or_add(connection, t.jobs, uid, {**values, **counts, **state})


def exists(connection: sa.Connection, uid: str) -> bool:
    return connection.scalar(sa.select(t.jobs.c.id).where(t.jobs.c.digest == uid)) is not None


def update(connection: sa.Connection, job: int, **values: Any) -> None:
    values = {name: clean(value) if isinstance(value, str) else value for name, value in values.items()}
    connection.execute(sa.update(t.jobs).where(t.jobs.c.id == job).values(**values, updated_at=now()))


def mark_lost(connection: sa.Connection, ids: Sequence[int]) -> None:
    """Leaves their times as they were, which say when they were last heard from."""
    connection.execute(
        sa.update(t.jobs).where(t.jobs.c.id.in_(ids), t.jobs.c.status == "running").values(status="lost")
    )


def list_jobs(connection: sa.Connection) -> list[Job]:
    return [
        Job(
            row.id,
            row.command,
            row.subject,
            row.tag,
            "lost" if row.status == "running" and now() - row.updated_at > _SILENCE else row.status,
            row.message,
            row.measured,
            row.reused,
            row.cache_misses,
            row.device_s,
            (row.updated_at - row.started_at).total_seconds(),
            shown_time(row.started_at),
            row.host,
            json.loads(row.options),
        )
        for row in connection.execute(sa.select(t.jobs).order_by(t.jobs.c.id))
    ]
