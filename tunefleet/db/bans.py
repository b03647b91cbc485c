"""Configs that people have ruled out. A ban holds for every version of its kernel, until it is lifted."""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db import winners
from tunefleet.db.database import clean, find_or_add, now, shown_time
from tunefleet.model import Config, Fields, Key, Record, Target, digest
from tunefleet.runtime.keys import has_fields


@dataclass(frozen=True)
class Ban(Record):
    id: int
    kernel: str
    arch: str | None  # None: every device
    key: Key  # the fields that a key must have to be covered
    config: Config  # and those of a config
    reason: str
    created_at: str = ""

    def holds_on(self, target: Target) -> bool:
        return self.arch is None or target.matches(self.arch)

    def forbids(self, key: Key, config: Config) -> bool:
        return has_fields(key, self.key) and has_fields(config, self.config)


def add(connection: sa.Connection, uid: str, job: int, tag: str, ban: Ban) -> int:
    values = dict(kernel=ban.kernel, arch=ban.arch, key=ban.key.text, config=ban.config.text, reason=ban.reason)
    return find_or_add(connection, t.bans, digest(uid, values), dict(values, job_id=job, tag=tag, created_at=now()))


def lift(connection: sa.Connection, id: int) -> None:
    connection.execute(sa.update(t.bans).where(t.bans.c.id == id).values(lifted_at=now()))


def in_force(connection: sa.Connection, tag: str, kernel: str | None = None) -> list[Ban]:
    b = t.bans.c
    query = sa.select(t.bans).where(b.tag == clean(tag), b.lifted_at.is_(None), *([b.kernel == kernel] * bool(kernel)))
    return [
        Ban(r.id, r.kernel, r.arch, Fields.parse(r.key), Fields.parse(r.config), r.reason, shown_time(r.created_at))
        for r in connection.execute(query.order_by(b.id))
    ]


def is_banned(bans: list[Ban], target: Target, key: Key, config: Config) -> bool:
    return any(ban.forbids(key, config) and ban.holds_on(target) for ban in bans)


def dethrone_banned(connection: sa.Connection) -> None:
    """No banned config stays a winner, of any version."""
    for tag, kernel in connection.execute(sa.select(t.bans.c.tag, t.bans.c.kernel).distinct()).all():
        bans = in_force(connection, tag, kernel)
        for stored in winners.find_winners(connection, tag, kernel):
            if is_banned(bans, stored.target, stored.key, stored.winner.config):
                winners.withdraw(connection, tag, stored.version, stored.key)
