"""Configs that may not win."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.database import clean, find_or_add, now
from tunefleet.model import Config, Key, Record, Target, canonical, digest


def _has(whole: Mapping[str, Any], part: Mapping[str, Any]) -> bool:
    return all(name in whole and canonical(whole[name]) == canonical(value) for name, value in part.items())


@dataclass(frozen=True)
class Ban(Record):
    kernel: str
    config: Config  # every config that has these values
    key: Key  # on every key that has these fields
    arch: str | None
    reason: str

    def applies(self, key: Key, target: Target) -> bool:
        return _has(key, self.key) and (self.arch is None or target.matches(self.arch))

    def covers(self, config: Config) -> bool:
        return _has(config, self.config)

    def digest(self, tag: str) -> str:
        return digest(tag, self.kernel, self.config, self.key, self.arch)


def add(connection: sa.Connection, tag: str, ban: Ban) -> None:
    values = dict(ban.to_json(), tag=tag, config=ban.config.text, key=ban.key.text, created_at=now())
    find_or_add(connection, t.bans, ban.digest(tag), values)


def lift(connection: sa.Connection, tag: str, ban: Ban) -> None:
    connection.execute(sa.delete(t.bans).where(t.bans.c.digest == ban.digest(tag)))


def bans_of(connection: sa.Connection, tag: str, kernel: str) -> list[Ban]:
    query = sa.select(t.bans).where(t.bans.c.tag == clean(tag), t.bans.c.kernel == kernel).order_by(t.bans.c.id)
    return [
        Ban(r.kernel, Config.parse(r.config), Key.parse(r.key), r.arch, r.reason) for r in connection.execute(query)
    ]
