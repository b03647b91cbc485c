"""Finds a kernel's keys and their latest finals, without reading the finals of other keys or of earlier nights."""

from __future__ import annotations

import datetime
from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db import winners
from tunefleet.db.conditions import is_among, is_of_kernel, is_of_keys, may_have
from tunefleet.db.database import clean
from tunefleet.model import OUTSIDE_SPACE, Config, Key
from tunefleet.runtime.keys import has_fields


def keys_with_finals(connection: sa.Connection, tag: str, kernel: str, wanted: Key) -> list[Key]:
    """The keys that have the wanted fields and have had a winner, on any version and target."""
    search, winner = t.searches.c, t.winners.c
    has_final = sa.exists().where(
        winner.version_id == search.version_id, winner.tag == clean(tag), winner.key_digest == search.key_digest
    )
    query = sa.select(search.key).where(is_of_kernel(t.searches, kernel), may_have(wanted, search.key), has_final)
    keys = map(Key.parse, connection.scalars(query.distinct()))
    return [key for key in keys if has_fields(key, wanted)]


def keys_changed_by(connection: sa.Connection, job: int, kernel: str) -> set[Key]:
    """The keys on which a job put a winner in place, and did not merely keep one."""
    winner = t.winners.c
    query = sa.select(winner.key).where(winner.job_id == job, is_of_kernel(t.winners, kernel), winner.reason != "kept")
    return set(map(Key.parse, connection.scalars(query)))


def winning_starts(connection: sa.Connection, tag: str, version: int) -> set[tuple[Key, Config]]:
    """A version's current winners that are starting points from outside the space."""
    winner = t.winners.c
    query = sa.select(winner.key, winner.config).where(winner.version_id == version, winner.tag == clean(tag))
    rows = connection.execute(query.where(winner.current, winner.flags.contains(OUTSIDE_SPACE)))
    return {(Key.parse(key), Config.parse(config)) for key, config in rows}


def latest_finals(
    connection: sa.Connection, tag: str, kernel: str, keys: Collection[Key], count: int
) -> list[winners.StoredWinner]:
    """The newest ``count`` finals of each key on each device model. The oldest comes first."""
    search, winner = t.searches.c, t.winners.c
    searched = sa.select(t.targets.c.device, search.key_digest, search.version_id).distinct()
    searched = searched.select_from(t.searches.join(t.versions).join(t.targets))
    places = connection.execute(searched.where(is_of_kernel(t.searches, kernel), is_of_keys(t.searches, keys))).all()
    versions = defaultdict(set)
    key_digests = defaultdict(set)
    for device, key_digest, version in places:
        versions[device].add(version)
        key_digests[device].add(key_digest)
    ids: list[int] = []
    for device, of_device in versions.items():
        newest = sa.select(winner.id).order_by(winner.created_at.desc(), winner.id.desc()).limit(count)
        newest = newest.where(
            winner.key_digest == sa.bindparam("key"), winner.tag == clean(tag), is_among(winner.version_id, of_device)
        )
        for key_digest in key_digests[device]:
            ids += connection.scalars(newest, {"key": key_digest})
    return winners.with_ids(connection, ids)


def last_swept_versions(connection: sa.Connection, tag: str, kernel: str) -> set[int]:
    """For each device model, the version of a kernel on which a sweep last held a final."""
    winner = t.winners.c
    is_sweep = sa.exists().where(t.jobs.c.id == winner.job_id, t.jobs.c.command == "sweep")
    last = sa.select(winner.created_at).where(winner.version_id == t.versions.c.id, winner.tag == clean(tag), is_sweep)
    last = last.order_by(winner.created_at.desc()).limit(1)
    query = sa.select(t.targets.c.device, t.versions.c.id, last.scalar_subquery()).join_from(t.versions, t.targets)
    swept: dict[str, list[tuple[datetime.datetime, int]]] = defaultdict(list)
    for device, version, moment in connection.execute(query.where(t.versions.c.kernel == kernel)):
        if moment is not None:
            swept[device].append((moment, version))
    return {max(of_device)[1] for of_device in swept.values()}
