"""What earlier prunes have taken from a store, so that nothing answers from what is left as if it were whole.

A prune is a row of ``jobs``, which it adds before it deletes anything.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from tunefleet.db import jobs
from tunefleet.db import tables as t

COMMAND = "prune"  # of its job
_EVERY_TAG = ""  # its job's tag, which no other job may have


@dataclass(frozen=True)
class Prune:
    """One prune that has deleted something."""

    at: datetime.datetime
    horizon: datetime.datetime  # What held before this time can't be worked out any more.
    # By tag, the digest of each version whose winners it withdrew, with that of its *heir*: the version that was the
    # newest at the horizon, and had all its keys.
    heirs: Mapping[str, Mapping[str, str]]


def record(
    connection: sa.Connection,
    uid: str,
    *,
    subject: str,
    horizon: datetime.datetime,
    heirs: Mapping[str, Mapping[str, str]],
) -> None:
    """A retry with the same ``uid`` adds nothing."""
    options = dict(horizon=horizon.isoformat(), heirs=heirs)
    job = jobs.begin(connection, uid=uid, command=COMMAND, subject=subject, tag=_EVERY_TAG, options=options)
    jobs.update(connection, job, status="done")


def log(connection: sa.Connection) -> list[Prune]:
    """The oldest first."""
    job = t.jobs.c
    query = sa.select(job.started_at, job.options).where(job.command == COMMAND).order_by(job.started_at)
    found = []
    for started_at, text in connection.execute(query):
        options = json.loads(text)
        found.append(Prune(started_at, datetime.datetime.fromisoformat(options["horizon"]), options["heirs"]))
    return found


def horizon(connection: sa.Connection) -> datetime.datetime | None:
    """The time before which the store's history is incomplete. None if it is whole."""
    return max((each.horizon for each in log(connection)), default=None)
