"""Configs that people have ruled out. A ban holds for every version of its kernel, until it is lifted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db import winners
from tunefleet.db.database import clean, find_or_add, now, shown_time
from tunefleet.model import Config, Fields, Key, Record, Target, digest, is_size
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


class Banned:
    """Tests configs against a kernel's bans, of which rollbacks can leave one for every key."""

    def __init__(self, bans: Iterable[Ban]) -> None:
        self._by_names: dict[tuple[str, ...], dict[tuple[Any, ...], list[Ban]]] = defaultdict(lambda: defaultdict(list))
        for ban in bans:
            names = tuple(name for name, value in ban.key.items() if is_size(value))
            self._by_names[names][tuple(ban.key[name] for name in names)].append(ban)

    def __call__(self, target: Target, key: Key, config: Config) -> bool:
        sizes = {name: value for name, value in key.items() if is_size(value)} if self._by_names else {}
        near = (index.get(tuple(map(sizes.get, names)), ()) for names, index in self._by_names.items())
        return any(ban.forbids(key, config) and ban.holds_on(target) for bans in near for ban in bans)


def revoke_banned(connection: sa.Connection) -> None:
    """No banned config stays a winner, of any version."""
    for tag, kernel in connection.execute(sa.select(t.bans.c.tag, t.bans.c.kernel).distinct()).all():
        banned = Banned(in_force(connection, tag, kernel))
        for stored in winners.find_winners(connection, tag, kernel):
            if banned(stored.target, stored.key, stored.winner.config):
                winners.withdraw(connection, tag, stored.version, stored.key)
