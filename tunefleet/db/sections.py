"""Reads a store's winners, and the trials behind them, in the form that the lookup takes."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from tunefleet.db import bans, winners
from tunefleet.db import tables as t
from tunefleet.db.database import clean
from tunefleet.model import Config, Key, canonical, geomean
from tunefleet.runtime.keys import has_fields
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section


class StoredSection(Section):
    """Valid while its connection is open."""

    def __init__(self, connection: sa.Connection, tag: str, head: winners.Head) -> None:
        self._connection, self._tag, self.head = connection, tag, head
        rules = {name: Rule.from_json(rule) for name, rule in json.loads(head.rules or "{}").items()}
        keys = winners.current_keys(connection, tag, head.version)
        super().__init__(head.kernel, head.fingerprint, head.target, head.default, keys, self._entries, rules)
        self._loaded: dict[Key, Entry] = {}
        in_force = bans.in_force(connection, tag, head.kernel)
        self.bans = [(ban.key, ban.config) for ban in in_force if ban.holds_on(head.target)]

    def stored(self, keys: Sequence[Key]) -> list[winners.StoredWinner]:
        wanted = None if len(keys) > 500 else keys
        found = winners.find_winners(self._connection, self._tag, version=self.head.version, keys=wanted)
        by_key = {stored.key: stored for stored in found}
        return [by_key[key] for key in keys if key in by_key]

    @functools.cached_property
    def failures(self) -> Mapping[Key, Collection[str]]:
        s, c, w = t.searches.c, t.trials.c, t.winners.c
        won = sa.select(w.key_digest).where(w.version_id == self.head.version, w.tag == clean(self._tag), w.current)
        unwon = sa.select(s.id).where(s.version_id == self.head.version, s.key_digest.not_in(won))
        query = sa.select(s.key, c.config).join_from(t.searches, t.trials)
        failures = defaultdict(set)
        for key, config in self._connection.execute(query.where(c.search_id.in_(unwon), c.status != "ok")):
            failures[Key.parse(key)].add(config)
        return dict(failures)

    @functools.cached_property
    def default_is_wrong(self) -> bool:
        if self.default is None:
            return False
        c = t.trials.c
        mine = (t.searches.c.version_id == self.head.version, c.config_digest == winners.text_digest(self.default.text))
        query = sa.select(c.id).join_from(t.searches, t.trials).where(*mine, c.status.in_(["wrong", "crashed"]))
        return self._connection.scalar(query.limit(1)) is not None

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
        by_case: dict[str, list[float]] = defaultdict(list)
        winner = stored.winner.config.text
        covering = any(has_fields(stored.key, fields) for fields, _ in self.bans)
        for case in stored.winner.times:
            rows = self._connection.execute(
                sa.select(c.config, c.time_us, c.timer).where(c.search_id == case.search)
            ).all()
            timer = next((timer for config, _, timer in rows if config == winner), None)
            times = {
                config: time_us or FAILED for config, time_us, method in rows if time_us is None or method == timer
            }
            times.update({text: FAILED for text in times if covering and self.forbids(stored.key, Config.parse(text))})
            best_us = min(filter(math.isfinite, times.values()), default=1.0)
            for config, time_us in times.items():
                by_case[config].append(time_us / best_us)
        return {config: each[0] if len(each) == 1 else geomean(each) for config, each in by_case.items()}


def save_rules(connection: sa.Connection, tag: str, version: int, rules: Mapping[str, Rule]) -> None:
    text = canonical({name: dataclasses.asdict(rule) for name, rule in rules.items()})
    connection.execute(
        sa.update(t.heads).where(t.heads.c.tag == clean(tag), t.heads.c.version_id == version).values(rules=text)
    )


def sections(connection: sa.Connection, tag: str, kernel: str | None = None) -> list[StoredSection]:
    return [StoredSection(connection, tag, head) for head in winners.heads(connection, tag, kernel)]
