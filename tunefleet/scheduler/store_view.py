"""The planner's view of the store."""

from __future__ import annotations

import dataclasses
import datetime
import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from tunefleet.db import bans, cases, gates, operations, prunes, trials, winners
from tunefleet.db.database import Database
from tunefleet.db.history import latest_finals
from tunefleet.model import Case, Config, Fields, Key, Search, TrialSummary, key_family, key_position
from tunefleet.runtime.nearest import PointIndex
from tunefleet.scheduler import history
from tunefleet.scheduler.state.case_search import describe

_CACHED_SEARCHES = 256


@dataclasses.dataclass
class _StoredKey:
    """What the store held of one kernel and key, on every version and target. Each list has the oldest first."""

    current_winners: list[winners.StoredWinner] = dataclasses.field(default_factory=list)
    searches: list[trials.SearchRow] = dataclasses.field(default_factory=list)
    recent_finals: list[winners.StoredWinner] | None = None  # None until they have been read


class StoreView:
    """What the store held before this job. Each part is read when it is first asked for, and then cached.

    It reads only the keys that it is asked about, so a small job starts as fast in a large store.
    """

    def __init__(self, database: Database, tag: str) -> None:
        self._database = database
        self._tag = tag
        self._keys: dict[tuple[str, Key], _StoredKey] = {}
        self._search_ids: dict[str, int] = {}  # of those keys, by digest
        self._newest_search: int | None = None  # before this job added any
        self.bans = functools.cache(self._read_bans)
        self.cached_results = functools.lru_cache(maxsize=_CACHED_SEARCHES)(self.results)
        self.ban_log = functools.cache(lambda: database.read(lambda connection: bans.log(connection, tag), []))
        self._prunes = functools.cache(lambda: database.read(prunes.log, []))
        self._operations: dict[tuple[str, Fields], list[operations.StoredOperation]] = {}
        self._families = functools.cache(self._read_families)
        self._key_index = functools.cache(self._make_key_index)
        self._neighbours_searches = functools.cache(self._read_neighbours_searches)
        self._standings = functools.cache(lambda: database.read(cases.standings, {}))

    def read_keys(self, kernel: str, keys: Collection[Key], *, with_finals: bool) -> None:
        """Call it before the job adds its own searches of these keys."""
        new = [key for key in keys if (kernel, key) not in self._keys]

        def read(connection: Any) -> dict[Key, _StoredKey]:
            found = {key: _StoredKey(recent_finals=[] if with_finals else None) for key in new}
            for stored in winners.find_winners(connection, self._tag, kernel, keys=new):
                found[stored.key].current_winners.append(stored)
            if with_finals:
                for key, finals in self._read_finals(connection, kernel, new).items():
                    found[key].recent_finals = finals
            for row in trials.searches_of(connection, kernel, new):
                found[row.key].searches.append(row)
            self._search_ids |= gates.search_ids(connection, kernel, new)
            return found

        if self._newest_search is None:
            self._newest_search = self._database.read(trials.newest_search, 0)
        if new:
            # One snapshot, since winners refer to searches.
            found = self._database.read(read, {}, snapshot=True)
            self._keys |= {(kernel, key): found.get(key) or _StoredKey() for key in new}

    def _stored(self, kernel: str, key: Key) -> _StoredKey:
        if (kernel, key) not in self._keys:
            self.read_keys(kernel, [key], with_finals=False)
        return self._keys[kernel, key]

    def current_winners(self, kernel: str, key: Key) -> list[winners.StoredWinner]:
        """One for each version and target that has any, the oldest first."""
        return self._stored(kernel, key).current_winners

    def recent_finals(self, search: Search) -> list[winners.StoredWinner]:
        """The latest of the same kernel and key on each device model, the oldest first."""
        stored = self._stored(search.kernel, search.key)
        if stored.recent_finals is None:
            read = functools.partial(self._read_finals, kernel=search.kernel, keys=[search.key])
            stored.recent_finals = self._database.read(read, {}).get(search.key, []) if stored.searches else []
        return stored.recent_finals

    def results(self, search: int) -> dict[Config, TrialSummary]:
        return self._database.read(lambda connection: trials.history(connection, search), {})

    def may_have_trials(self, search: Search) -> bool:
        """False for a search that the store lacked, which saves a new job a query for each."""
        self._stored(search.kernel, search.key)
        return trials.search_digest(search) in self._search_ids

    def twin(self, search: Search) -> int | None:
        """The id of the gates' search of the same thing, or, for a gate's search, that of the other jobs'."""
        self._stored(search.kernel, search.key)
        if not self._search_ids:
            return None
        return self._search_ids.get(trials.search_digest(dataclasses.replace(search, of_gate=not search.of_gate)))

    def passes(self, search: int) -> list[Config]:
        """The configs that have passed in a search, the fastest first."""
        times_us = {config: result.time_us for config, result in self.cached_results(search).items() if result.time_us}
        return sorted(times_us, key=times_us.__getitem__)

    def first_failure(self, search: int) -> str:
        found = self._database.read(lambda connection: trials.first_failure(connection, search), None)
        return "" if found is None else describe(*found)

    def last_job_options(self, search: int) -> dict[str, Any]:
        return self._database.read(lambda connection: cases.last_job_options(connection, search), {})

    def is_retired(self, case: Case) -> bool:
        standing = self._standings().get(case)
        return standing is not None and standing.retired

    def has_retirement_since(self, search: Search, moment: datetime.datetime) -> bool:
        """Whether any case of the search's key has been retired since then, or revived."""
        standings = (self._standings().get(row.case) for row in self.searches_at(search))
        return any(standing is not None and standing.since > moment for standing in standings)

    def was_pruned(self, final: winners.StoredWinner) -> bool:
        """Whether a prune has withdrawn the winners of its version since."""
        version = trials.version_digest(final.kernel, final.fingerprint, final.target)
        return any(each.at > final.created_at and version in each.heirs.get(self._tag, ()) for each in self._prunes())

    def searches_at(self, search: Search) -> list[trials.SearchRow]:
        """The searches of the same kernel and key, on every version, target and case."""
        return self._stored(search.kernel, search.key).searches

    def searches_near(self, search: Search, key_count: int) -> list[trials.SearchRow]:
        """Those of the nearest keys in its family, which may include its own."""
        keys, index = self._key_index(search.kernel, key_family(search.key))
        near = index.nearest(key_position(search.key), key_count)
        return [row for _, at in near for row in self._neighbours_searches(search.kernel, keys[at])]

    def read_operations(self, searches: Iterable[Search]) -> None:
        """Reads the ``recent_operations`` of all their cases at once."""
        new = defaultdict(set)
        for search in searches:
            if (search.case.workload, search.basis.params) not in self._operations:
                new[search.case.workload].add(search.basis.params)
        for workload, params in new.items():
            self._operations |= {(workload, each): [] for each in params}
            find = functools.partial(
                operations.history, tag=self._tag, workload=workload, params=params, latest=history.FINALS_READ
            )
            for stored in self._database.read(find, []):
                if stored.time.params in params:
                    self._operations[workload, stored.time.params].append(stored)

    def recent_operations(self, search: Search) -> list[operations.StoredOperation]:
        """The latest times of its case's whole operation on every target, the oldest first."""
        self.read_operations([search])
        return self._operations[search.case.workload, search.basis.params]

    def _read_bans(self, kernel: str) -> bans.Banned:
        return bans.Banned(self._database.read(lambda connection: bans.in_force(connection, self._tag, kernel), []))

    def _read_finals(self, connection: Any, kernel: str, keys: list[Key]) -> dict[Key, list[winners.StoredWinner]]:
        by_key = defaultdict(list)
        for stored in latest_finals(connection, self._tag, kernel, keys, count=history.FINALS_READ):
            by_key[stored.key].append(stored)
        return by_key

    def _read_families(self, kernel: str) -> dict[Hashable, list[Key]]:
        read = functools.partial(trials.searched_keys, kernel=kernel, up_to=self._newest_search or 0)
        families: dict[Hashable, list[Key]] = defaultdict(list)
        for key in self._database.read(read, []):
            families[key_family(key)].append(key)
        return families

    def _make_key_index(self, kernel: str, family: Hashable) -> tuple[list[Key], PointIndex]:
        """The keys of a family, and an index that finds the positions of near keys in that list."""
        keys = self._families(kernel).get(family, [])
        return keys, PointIndex(list(map(key_position, keys)))

    def _read_neighbours_searches(self, kernel: str, key: Key) -> list[trials.SearchRow]:
        if (kernel, key) in self._keys:
            return self._keys[kernel, key].searches
        return self._database.read(lambda connection: trials.searches_of(connection, kernel, [key]), [])
