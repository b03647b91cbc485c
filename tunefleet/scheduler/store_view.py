"""The planner's view of the store."""

from __future__ import annotations

import datetime
import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from tunefleet.db import bans, cases, trials, winners
from tunefleet.db.database import Database
from tunefleet.model import Case, Config, Key, Search, TrialSummary, key_family, key_position
from tunefleet.runtime.nearest import PointIndex
from tunefleet.scheduler import history
from tunefleet.scheduler.state.case_search import describe

_CACHED_SEARCHES = 256


class StoreView:
    """What the store held before this job. Each part is read when it is first asked for, and then cached."""

    def __init__(self, database: Database, tag: str) -> None:
        self._database = database
        self._tag = tag
        self.bans = functools.cache(self._read_bans)
        self.searches = functools.cache(self._read_searches)
        self.key_index = functools.cache(self._make_key_index)
        self.current_winners = functools.cache(self._read_winners)
        self.recent_finals = functools.cache(lambda kernel: self._read_winners(kernel, False, history.FINALS_READ))
        self.cached_results = functools.lru_cache(maxsize=_CACHED_SEARCHES)(self.results)
        self._standings = functools.cache(lambda: database.read(cases.standings, {}))

    def results(self, search: int) -> dict[Config, TrialSummary]:
        return self._database.read(lambda connection: trials.history(connection, search), {})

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

    def searches_at(self, search: Search) -> list[trials.SearchRow]:
        """The searches of the same kernel and key, on every version, target and case."""
        return self.searches(search.kernel).get(key_family(search.key), {}).get(search.key, [])

    def _read_bans(self, kernel: str) -> bans.Banned:
        return bans.Banned(self._database.read(lambda connection: bans.in_force(connection, self._tag, kernel), []))

    def _read_searches(self, kernel: str) -> dict[Hashable, dict[Key, list[trials.SearchRow]]]:
        """By the family of the key, and then by the key."""
        families: dict[Hashable, dict[Key, list[trials.SearchRow]]] = defaultdict(lambda: defaultdict(list))
        for row in self._database.read(lambda connection: trials.searches_of(connection, kernel), []):
            families[key_family(row.key)][row.key].append(row)
        return families

    def _make_key_index(self, kernel: str, family: Hashable) -> tuple[list[list[trials.SearchRow]], PointIndex]:
        """The searches of each key in a family, and an index that finds the positions of near keys in that list."""
        by_key = self.searches(kernel).get(family, {})
        return list(by_key.values()), PointIndex(list(map(key_position, by_key)))

    def _read_winners(
        self, kernel: str, current: bool = True, latest: int | None = None
    ) -> dict[Key, list[winners.StoredWinner]]:
        """Each key's winners on every version and target, the oldest first."""
        find = functools.partial(winners.find_winners, tag=self._tag, kernel=kernel, current=current, latest=latest)
        by_key = defaultdict(list)
        for stored in self._database.read(find, []):
            by_key[stored.key].append(stored)
        return by_key
