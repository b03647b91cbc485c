"""Reads a store's winners, and the trials behind them, as the ``Section`` objects of ``runtime.lookup``."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import sqlalchemy as sa

from tunefleet.db import bans, shape_failures, winners
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among, text_digest
from tunefleet.db.database import clean
from tunefleet.db.past import Past
from tunefleet.model import OUTSIDE_SPACE, Answer, CaseTime, Key, canonical, geomean
from tunefleet.runtime.keys import has_fields
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section


class _CurrentKeys(Collection[Key]):
    """Holds the keys of a version that have winners. They are read when first asked for."""

    def __init__(self, read: Callable[[], Sequence[Key]]) -> None:
        self._read = read

    @functools.cached_property
    def _keys(self) -> dict[Key, None]:
        return dict.fromkeys(self._read())

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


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
        self._keys_with: dict[Key, list[Key]] = {}
        self._past = past
        # The conditions that pick out its winners and its trials.
        self._holds: sa.ColumnElement[bool]
        self._has_run: sa.ColumnElement[bool]
        if past is None:
            in_force = bans.in_force(connection, tag, head.kernel)
            winner = t.winners.c
            self._holds = sa.and_(winner.version_id == head.version, winner.tag == clean(tag), winner.current)
            self._has_run = sa.true()
        else:
            in_force = bans.made_by(connection, tag, head.kernel, past.at, not_lifted_by=past.at)
            self._holds = is_among(t.winners.c.id, past.winner_ids.values())
            self._has_run = t.trials.c.created_at <= past.at
        super().__init__(
            kernel=head.kernel,
            fingerprint=head.fingerprint,
            target=head.target,
            default=head.default,
            keys=(),
            entries=self._entries,
            rules=rules,
        )
        self.keys = _CurrentKeys(lambda: self.keys_with(Key()))
        self.bans = bans.on_target(in_force, head.target)

    def keys_with(self, wanted: Key) -> list[Key]:
        """Those of its keys that have these fields."""
        if self._past is not None:
            return [key for key in self._past.winner_ids if has_fields(key, wanted)]
        if wanted not in self._keys_with:
            self._keys_with[wanted] = winners.current_keys(self._connection, self._tag, self.head.version, wanted)
        return self._keys_with[wanted]

    def winners_of(self, keys: Sequence[Key]) -> list[winners.StoredWinner]:
        """The winners of these keys, in their order. Keys that have none are left out."""
        if not keys:
            return []
        if self._past is None:
            found = winners.find_winners(self._connection, self._tag, version=self.head.version, keys=keys)
        else:
            ids = self._past.winner_ids
            found = winners.with_ids(self._connection, (ids[key] for key in keys if key in ids))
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
        keys_with_winner = sa.select(winner.key_digest).where(self._holds)
        searches_without_winner = sa.select(search.id).where(
            search.version_id == self.head.version, search.key_digest.not_in(keys_with_winner)
        )
        query = sa.select(search.key, trial.config).join_from(t.searches, t.trials)
        query = query.where(trial.search_id.in_(searches_without_winner), t.has_failed, self._has_run)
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
            t.trials.c.config_digest == text_digest(self.default.text),
            t.has_failed,
            t.trials.c.status.in_(["wrong", "crashed"]),
            self._has_run,
        )
        return self._connection.scalar(query.limit(1)) is not None

    @functools.cached_property
    def shape_failures(self) -> Mapping[str, Key]:
        """From the trials, which unlike a table's entries have every config, and tell a timeout from other failures."""
        return dict(self._find_shape_failures())

    @functools.cached_property
    def first_shape_failure(self) -> tuple[str, Key] | None:
        """The first item of ``shape_failures``, which takes far less reading than all of them."""
        return next(self._find_shape_failures(), None)

    def _find_shape_failures(self) -> Iterator[tuple[str, Key]]:
        return shape_failures.find(
            self._connection, self.head.version, holds=self._holds, has_run=self._has_run, forbids=self.forbids
        )

    @functools.cached_property
    def outside_space(self) -> Collection[str]:
        query = sa.select(t.winners.c.config).where(self._holds, t.winners.c.flags.contains(OUTSIDE_SPACE))
        return set(self._connection.scalars(query))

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
        for case in stored.winner.times:
            times = self._comparable_times(case, stored.winner.config.text)
            times |= dict.fromkeys(self.ban_index.forbidden(stored.key, times), FAILED)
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
