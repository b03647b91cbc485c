"""Reads a store's winners, and the trials behind them, as the ``Section`` objects of ``runtime.lookup``."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from tunefleet.db import bans, winners
from tunefleet.db import tables as t
from tunefleet.db.database import clean
from tunefleet.db.past import Past, is_among
from tunefleet.model import OUTSIDE_SPACE, Answer, CaseTime, Config, Key, canonical, geomean, key_family
from tunefleet.runtime.keys import has_fields
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section

_MAX_KEYS_IN_QUERY = 500  # For more keys than this, all the version's winners are read instead.


class StoredSection(Section):
    """The tuned keys of one version of a kernel on one target: now, or in the ``past``.

    It reads entries from the store when they are first asked for, and caches them. So it can be used only while its
    connection is open.
    """

    def __init__(self, connection: sa.Connection, tag: str, head: winners.Head, past: Past | None = None) -> None:
        self._connection = connection
        self._tag = tag
        self.head = head
        self._loaded: dict[Key, Entry] = {}
        rules = {name: Rule.from_json(rule) for name, rule in json.loads(head.rules or "{}").items()}
        # The conditions that pick out its winners and its trials.
        self._holds: sa.ColumnElement[bool]
        self._has_run: sa.ColumnElement[bool]
        if past is None:
            keys = winners.current_keys(connection, tag, head.version)
            in_force = bans.in_force(connection, tag, head.kernel)
            self._holds = t.winners.c.current
            self._has_run = sa.true()
        else:
            keys = list(past.winner_ids)
            in_force = bans.made_by(connection, tag, head.kernel, past.at, not_lifted_by=past.at)
            self._holds = is_among(t.winners.c.id, past.winner_ids.values())
            self._has_run = t.trials.c.created_at <= past.at
        super().__init__(
            kernel=head.kernel,
            fingerprint=head.fingerprint,
            target=head.target,
            default=head.default,
            keys=keys,
            entries=self._entries,
            rules=rules,
        )
        self.bans = [(ban.key, ban.config) for ban in in_force if ban.holds_on(head.target)]

    def winners_of(self, keys: Sequence[Key]) -> list[winners.StoredWinner]:
        """The current winners of these keys, in their order. Keys that have none are left out."""
        wanted = None if len(keys) > _MAX_KEYS_IN_QUERY else keys
        found = winners.find_winners(
            self._connection, self._tag, version=self.head.version, keys=wanted, current=False, where=self._holds
        )
        by_key = {stored.key: stored for stored in found}
        return [by_key[key] for key in keys if key in by_key]

    def answers(self, keys: Sequence[Key]) -> dict[Key, Answer]:
        return {stored.key: stored.answer() for stored in self.winners_of(keys)}

    @property
    def recency(self) -> str:
        """Is greater for a section that was tuned later."""
        return self.head.updated_at.isoformat()

    @functools.cached_property
    def failures(self) -> Mapping[Key, Collection[str]]:
        """The texts of the configs that have failed, for each key that has no winner."""
        search, trial, winner = t.searches.c, t.trials.c, t.winners.c
        keys_with_winner = sa.select(winner.key_digest).where(
            winner.version_id == self.head.version, winner.tag == clean(self._tag), self._holds
        )
        searches_without_winner = sa.select(search.id).where(
            search.version_id == self.head.version, search.key_digest.not_in(keys_with_winner)
        )
        query = sa.select(search.key, trial.config).join_from(t.searches, t.trials)
        query = query.where(trial.search_id.in_(searches_without_winner), trial.status != "ok", self._has_run)
        failures = defaultdict(set)
        for key, config in self._connection.execute(query):
            failures[Key.parse(key)].add(config)
        return dict(failures)

    @functools.cached_property
    def default_is_wrong(self) -> bool:
        if self.default is None:
            return False
        query = sa.select(t.trials.c.id).join_from(t.searches, t.trials)
        query = query.where(
            t.searches.c.version_id == self.head.version,
            t.trials.c.config_digest == winners.text_digest(self.default.text),
            t.trials.c.status.in_(["wrong", "crashed"]),
            self._has_run,
        )
        return self._connection.scalar(query.limit(1)) is not None

    @functools.cached_property
    def shape_failures(self) -> Mapping[str, Key]:
        """From the trials, which unlike a table's entries have every config, and tell a timeout from other failures."""
        search, trial, winner = t.searches.c, t.trials.c, t.winners.c
        is_current = (winner.version_id == self.head.version, winner.tag == clean(self._tag), self._holds)
        of_winners = sa.select(t.winner_times.c.search_id).join_from(t.winners, t.winner_times).where(*is_current)
        has_no_winner = search.key_digest.not_in(sa.select(winner.key_digest).where(*is_current))
        trials = sa.select(search.key, trial.config).join_from(t.searches, t.trials).distinct()
        trials = trials.where(search.version_id == self.head.version, self._has_run)
        failing = trials.where(search.id.in_(of_winners) | has_no_winner, trial.status.not_in(["ok", "timeout"]))
        failed: dict[tuple[str, Any], list[Key]] = defaultdict(list)  # by config and family
        family_of = functools.cache(lambda text: key_family(Key.parse(text)))
        for key, config in sorted(map(tuple, self._connection.execute(failing))):
            if not self.forbids(Key.parse(key), Config.parse(config)):
                failed[config, family_of(key)].append(Key.parse(key))
        if not failed:
            return {}
        has_failed = trial.config_digest.in_(failing.with_only_columns(trial.config_digest).correlate(None))
        passing = trials.where(search.id.in_(of_winners), trial.status == "ok", has_failed)
        found: dict[str, Key] = {}
        for key, config in sorted(map(tuple, self._connection.execute(passing))):
            other_keys = (other for other in failed.get((config, family_of(key)), ()) if other.text != key)
            if config not in found and (other := next(other_keys, None)) is not None:
                found[config] = other
        return dict(sorted(found.items()))

    @functools.cached_property
    def outside_space(self) -> Collection[str]:
        winner = t.winners.c
        query = sa.select(winner.config).where(winner.version_id == self.head.version, winner.tag == clean(self._tag))
        return set(self._connection.scalars(query.where(self._holds, winner.flags.contains(OUTSIDE_SPACE))))

    @functools.cached_property
    def is_librarys(self) -> bool:
        """Whether the kernel is a library's and not a tunable, as far as the store shows.

        Only a tunable can be given a name, or be a workload's whole function. A library's autotuner has no default.
        """
        if self.default is not None or ":" not in self.kernel:
            return False
        search = t.searches.c
        direct = sa.select(search.id).where(search.version_id == self.head.version, search.function == "")
        return self._connection.scalar(direct.limit(1)) is None

    def _entries(self, keys: Sequence[Key]) -> list[Entry]:
        for stored in self.winners_of([key for key in keys if key not in self._loaded]):
            self._loaded[stored.key] = Entry.of(
                key=stored.key,
                config=stored.winner.config,
                time_us=stored.time_us,
                verified=stored.winner.verified,
                slowdowns=self._slowdowns(stored),
            )
        return [self._loaded[key] for key in keys]

    def _slowdowns(self, stored: winners.StoredWinner) -> dict[str, float]:
        """Each config's time over the fastest config's, as a geometric mean over the cases of a winner's key."""
        by_config: dict[str, list[float]] = defaultdict(list)
        key_has_bans = any(has_fields(stored.key, fields) for fields, _ in self.bans)
        for case in stored.winner.times:
            times = self._comparable_times(case, stored.winner.config.text)
            if key_has_bans:
                times.update({text: FAILED for text in times if self.forbids(stored.key, Config.parse(text))})
            best_us = min(filter(math.isfinite, times.values()), default=1.0)
            for text, time_us in times.items():
                by_config[text].append(time_us / best_us)
        return {text: ratios[0] if len(ratios) == 1 else geomean(ratios) for text, ratios in by_config.items()}

    def _comparable_times(self, case: CaseTime, winner_text: str) -> dict[str, float]:
        """By config text, a search's times that were taken with its winner's timer, and ``FAILED`` for its failures.

        A starting point from outside the space is left out where it has not won, since it would not be served.
        """
        trial = t.trials.c
        query = sa.select(trial.config, trial.time_us, trial.timer).where(trial.search_id == case.search)
        query = query.where((trial.message != OUTSIDE_SPACE) | (trial.config == winner_text))
        rows = self._connection.execute(query.where(self._has_run)).all()
        winner_timer = next((timer for text, _, timer in rows if text == winner_text), case.timing.timer)
        return {text: time_us or FAILED for text, time_us, timer in rows if time_us is None or timer == winner_timer}


def save_rules(connection: sa.Connection, tag: str, version: int, rules: Mapping[str, Rule]) -> None:
    """Stores the lookup rules that were fitted to a version, by the name of each key family."""
    text = canonical({name: dataclasses.asdict(rule) for name, rule in rules.items()})
    connection.execute(
        sa.update(t.heads).where(t.heads.c.tag == clean(tag), t.heads.c.version_id == version).values(rules=text)
    )


def sections(connection: sa.Connection, tag: str, kernel: str | None = None) -> list[StoredSection]:
    """A section for each device model that a kernel, or every kernel, was tuned on under this tag."""
    return [StoredSection(connection, tag, head) for head in winners.heads(connection, tag, kernel)]
