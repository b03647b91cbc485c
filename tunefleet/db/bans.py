"""Configs that people have ruled out. A ban holds for every version of its kernel, until it is lifted."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import history, winners
from tunefleet.db import tables as t
from tunefleet.db.database import clean, find_or_add, now, shown_time
from tunefleet.model import Config, Key, Record, Target, digest
from tunefleet.naming.kernels import plain_name
from tunefleet.runtime.bans import BanIndex
from tunefleet.runtime.keys import has_fields


@dataclass(frozen=True)
class Ban(Record):
    """Rules out the configs that have certain values, on the keys that have certain values."""

    id: int
    kernel: str
    arch: str | None  # None: every device
    key: Key  # the fields that a key must have to be covered
    config: Config  # the values that a config must have to be covered
    reason: str
    created_at: str = ""

    def holds_on(self, target: Target) -> bool:
        return self.arch is None or target.matches(self.arch)

    def forbids(self, key: Key, config: Config) -> bool:
        return has_fields(key, self.key) and has_fields(config, self.config)


def add(connection: sa.Connection, uid: str, job: int, tag: str, ban: Ban) -> int:
    """Stores a ban and returns its id. ``uid`` is the job's, so that a retried transaction adds no second row."""
    values = dict(kernel=ban.kernel, arch=ban.arch, key=ban.key.text, config=ban.config.text, reason=ban.reason)
    row = dict(values, job_id=job, tag=tag, created_at=now())
    return find_or_add(connection, t.bans, digest=digest(uid, values), values=row)


def lift(connection: sa.Connection, id: int) -> None:
    connection.execute(sa.update(t.bans).where(t.bans.c.id == id).values(lifted_at=now()))


def in_force(connection: sa.Connection, tag: str, kernel: str | None = None) -> list[Ban]:
    """The bans that have not been lifted, oldest first. One on a plain name holds for that name with any suffix."""
    return _find(connection, tag, kernel, t.bans.c.lifted_at.is_(None))


def made_by(
    connection: sa.Connection,
    tag: str,
    kernel: str,
    moment: datetime.datetime | None,
    *,
    not_lifted_by: datetime.datetime = datetime.datetime.min,
) -> list[Ban]:
    """The bans that had been made by some time, or with None that were ever made."""
    ban = t.bans.c
    was_made = ban.created_at <= (moment or datetime.datetime.max)
    return _find(connection, tag, kernel, was_made & (ban.lifted_at.is_(None) | (ban.lifted_at > not_lifted_by)))


def _find(connection: sa.Connection, tag: str, kernel: str | None, which: sa.ColumnElement[bool]) -> list[Ban]:
    query = sa.select(t.bans).where(t.bans.c.tag == clean(tag), which)
    if kernel:
        query = query.where(t.bans.c.kernel.in_([kernel, plain_name(kernel)]))
    return [_ban_of(row) for row in connection.execute(query.order_by(t.bans.c.id))]


def _ban_of(row: Any) -> Ban:
    return Ban(
        id=row.id,
        kernel=row.kernel,
        arch=row.arch,
        key=Key.parse(row.key),
        config=Config.parse(row.config),
        reason=row.reason,
        created_at=shown_time(row.created_at),
    )


@dataclass(frozen=True)
class LoggedBan:
    """A ban with its story."""

    ban: Ban
    command: str  # that added it: ban or rollback
    restored: Config | None  # the winner that its job put in place on its key
    created_at: datetime.datetime
    lifted_at: datetime.datetime | None


def log(connection: sa.Connection, tag: str) -> list[LoggedBan]:
    """Every ban of a tag, lifted or not, oldest first."""
    ban, winner = t.bans.c, t.winners.c
    restored = sa.select(winner.job_id, t.targets.c.device, winner.key, winner.config)
    restored = restored.select_from(t.winners.join(t.versions).join(t.targets))
    restored = restored.where(winner.job_id.in_(sa.select(ban.job_id).where(ban.tag == clean(tag))))
    rows = connection.execute(sa.select(t.bans, t.jobs.c.command).join(t.jobs).where(ban.tag == clean(tag))).all()
    configs = {tuple(place): Config.parse(config) for *place, config in connection.execute(restored)} if rows else {}
    return [
        LoggedBan(
            _ban_of(row), row.command, configs.get((row.job_id, row.arch, row.key)), row.created_at, row.lifted_at
        )
        for row in sorted(rows, key=lambda row: (row.created_at, row.id))
    ]


class Banned:
    """A test of whether a config is banned. It holds one kernel's bans, and never changes."""

    def __init__(self, bans: Iterable[Ban]) -> None:
        self._bans = list(bans)
        self._indexes: dict[Target, BanIndex] = {}

    def __call__(self, target: Target, key: Key, config: Config) -> bool:
        if not self._bans:
            return False
        if target not in self._indexes:
            self._indexes[target] = BanIndex(on_target(self._bans, target))
        return self._indexes[target].forbids(key, config)


def on_target(bans: Sequence[Ban], target: Target) -> list[tuple[Key, Config]]:
    """The key's and the config's fields of each ban that holds there."""
    matches = functools.cache(target.matches)
    return [(ban.key, ban.config) for ban in bans if ban.arch is None or matches(ban.arch)]


def kernels_covered(connection: sa.Connection, name: str) -> list[str]:
    """The kernels for which a ban on this name holds."""
    return [kernel for kernel in winners.kernel_names(connection) if name in (kernel, plain_name(kernel))]


def revoke_banned(connection: sa.Connection) -> None:
    """Withdraws every winner whose config is banned, under all tags and in all versions of its kernel."""
    for tag, name in sorted(map(tuple, connection.execute(sa.select(t.bans.c.tag, t.bans.c.kernel).distinct()))):
        revoke_banned_on(connection, tag, name, Key())


def revoke_banned_on(connection: sa.Connection, tag: str, name: str, wanted: Key) -> None:
    """As ``revoke_banned``, for the bans on one kernel's name and the keys that have the wanted fields."""
    for kernel in kernels_covered(connection, name):
        banned = Banned(in_force(connection, tag, kernel))
        keys = history.keys_with_finals(connection, tag, kernel, wanted)
        for stored in winners.find_winners(connection, tag, kernel, keys=keys):
            if banned(stored.target, stored.key, stored.winner.config):
                winners.withdraw(connection, tag, version=stored.version, key=stored.key)
