"""Finds the configs of a version that have passed on one shape and failed on another of the same family."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.model import Config, Key, key_family

_SEARCHES_PER_QUERY = 100


@dataclass
class _Family:
    """The keys of a family's searches, by the searches' ids. They are in the order of the keys' texts."""

    of_winners: dict[int, Key] = field(default_factory=dict)  # the searches that its winners were chosen on
    with_say: dict[int, Key] = field(default_factory=dict)  # those, and the searches of keys that have no winner


def find(
    connection: sa.Connection,
    version: int,
    *,
    holds: sa.ColumnElement[bool],
    has_run: sa.ColumnElement[bool],
    forbids: Callable[[Key, Config], bool],
) -> Iterator[tuple[str, Key]]:
    """Each such config's text, in order, with a key on which it failed. It reads a config's trials when it gets there.

    ``holds`` picks out the version's winners, and ``has_run`` its trials. A timeout is not a failure, and nor is a
    trial of a config that is banned on its key.
    """
    trial = t.trials.c
    failing = t.has_failed & (trial.status != "timeout") & has_run
    passing = (trial.status == "ok") & has_run
    suspects = defaultdict(list)  # by config, the families in which it has both failed and passed
    for family in _families(connection, version, holds):
        first_ids = sa.select(sa.func.min(trial.id)).where(is_among(trial.search_id, family.with_say), failing)
        # One that has failed in every search, as for lack of shared memory, need not be looked for among the passes.
        first_ids = first_ids.group_by(trial.config_digest).having(sa.func.count() < len(family.with_say))
        failure = t.trials.alias()
        has_passed = sa.exists().where(
            is_among(trial.search_id, family.of_winners), trial.config_digest == failure.c.config_digest, passing
        )
        query = sa.select(failure.c.config, failure.c.config_digest)
        query = query.where(failure.c.id.in_(first_ids), has_passed)
        for text, config_digest in connection.execute(query):
            suspects[text, config_digest].append(family)

    for (text, config_digest), families in sorted(suspects.items()):
        of_config = trial.config_digest == config_digest
        pairs = []
        for family in families:
            passed = _keys_with_trial(connection, family.of_winners, of_config & passing)
            failed = _keys_with_trial(connection, family.with_say, of_config & failing)
            failed = (key for key in failed if not forbids(key, Config.parse(text)))
            # A key may have done both, on different cases, so the first of either kind may not do.
            first_pairs = itertools.product(itertools.islice(passed, 2), itertools.islice(failed, 2))
            pairs += [(good, bad) for good, bad in first_pairs if good != bad]
        if pairs:
            _, bad = min(pairs, key=lambda pair: (pair[0].text, pair[1].text))
            yield text, bad


def _keys_with_trial(connection: sa.Connection, keys: dict[int, Key], which: sa.ColumnElement[bool]) -> Iterator[Key]:
    """The keys whose searches have such a trial, each once and in their order. It reads no further than it is asked."""
    searches = list(keys)
    last = None
    for start in range(0, len(searches), _SEARCHES_PER_QUERY):
        some = searches[start : start + _SEARCHES_PER_QUERY]
        found = set(connection.scalars(sa.select(t.trials.c.search_id).where(t.trials.c.search_id.in_(some), which)))
        for search in some:
            if search in found and keys[search] != last:
                last = keys[search]
                yield last


def _families(connection: sa.Connection, version: int, holds: sa.ColumnElement[bool]) -> list[_Family]:
    """Those with a winner and more than one key."""
    search = t.searches.c
    timed = sa.select(t.winner_times.c.search_id, t.winners.c.key_digest).join_from(t.winners, t.winner_times)
    won = {row.search_id: row.key_digest for row in connection.execute(timed.where(holds))}
    keys_with_winner = set(won.values())
    families: dict[Hashable, _Family] = defaultdict(_Family)
    searches = sa.select(search.id, search.key, search.key_digest).where(search.version_id == version)
    for id, text, key_digest in sorted(connection.execute(searches), key=lambda row: row.key):
        key = Key.parse(text)
        family = families[key_family(key)]
        if id in won:
            family.of_winners[id] = key
        if id in won or key_digest not in keys_with_winner:
            family.with_say[id] = key
    return [each for each in families.values() if each.of_winners and len(set(each.with_say.values())) > 1]
