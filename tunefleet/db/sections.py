"""Reads a store's winners, and the trials behind them, in the form that the lookup takes."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from tunefleet.db import bans, winners
from tunefleet.db import tables as t
from tunefleet.db.database import clean
from tunefleet.model import Config, Key, canonical, geomean
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section


class StoredSection(Section):
    """Valid while its connection is open."""

    def __init__(self, connection: sa.Connection, tag: str, head: winners.Head) -> None:
        self._connection, self._tag, self.head = connection, tag, head
        self._bans = bans.bans_of(connection, tag, head.kernel)
        rules = {name: Rule.from_json(rule) for name, rule in json.loads(head.rules or "{}").items()}
        keys = winners.current_keys(connection, tag, head.version)
        super().__init__(head.kernel, head.fingerprint, head.target, head.default, keys, self._entries, rules)
        self._loaded: dict[Key, Entry] = {}

    def stored(self, keys: Sequence[Key]) -> list[winners.StoredWinner]:
        wanted = None if len(keys) > 500 else keys
        found = winners.find_winners(self._connection, self._tag, version=self.head.version, keys=wanted)
        by_key = {stored.key: stored for stored in found}
        return [by_key[key] for key in keys if key in by_key]

    def is_banned(self, config: Config, key: Key) -> bool:
        return any(ban.covers(config) and ban.applies(key, self.target) for ban in self._bans)

    @functools.cached_property
    def default_has_failed(self) -> bool:
        c = t.trials.c
        mine = (t.searches.c.version_id == self.head.version, c.status != "ok")
        query = sa.select(c.id).join_from(t.searches, t.trials).where(*mine)
        if self.default is None:
            return False
        return (
            self._connection.scalar(query.where(c.config_digest == winners.text_digest(self.default.text)).limit(1))
            is not None
        )

    def _entries(self, keys: Sequence[Key]) -> list[Entry]:
        for stored in self.stored([key for key in keys if key not in self._loaded]):
            first = stored.winner.times[0].timing
            entry = Entry.of(
                stored.key, stored.winner.config, first.time_us, stored.winner.verified, self._slowdowns(stored)
            )
            self._loaded[stored.key] = entry
        return [self._loaded[key] for key in keys]

    def _slowdowns(self, stored: winners.StoredWinner) -> dict[str, float]:
        """Only times taken by the winner's own method are compared."""
        c = t.trials.c
        by_config: dict[str, list[float]] = defaultdict(list)
        for case in stored.winner.times:
            query = sa.select(c.config, c.time_us, c.timer).where(c.search_id == case.search)
            rows = self._connection.execute(query).all()
            timer = next((timer for config, _, timer in rows if config == stored.winner.config.text), None)
            best_us = min((time_us for _, time_us, method in rows if time_us and method == timer), default=1.0)
            for config, time_us, method in rows:
                if time_us is None or method == timer:
                    by_config[config].append(time_us / best_us if time_us else FAILED)
        slowdowns = {text: v[0] if len(v) == 1 else geomean(v) for text, v in by_config.items()}
        for text in slowdowns if self._bans else ():
            slowdowns[text] = FAILED if self.is_banned(Config.parse(text), stored.key) else slowdowns[text]
        return slowdowns


def save_rules(connection: sa.Connection, tag: str, version: int, rules: Mapping[str, Rule]) -> None:
    text = canonical({name: dataclasses.asdict(rule) for name, rule in rules.items()})
    connection.execute(
        sa.update(t.heads).where(t.heads.c.tag == clean(tag), t.heads.c.version_id == version).values(rules=text)
    )


def sections(connection: sa.Connection, tag: str, kernel: str | None = None) -> list[StoredSection]:
    return [StoredSection(connection, tag, head) for head in winners.heads(connection, tag, kernel)]
