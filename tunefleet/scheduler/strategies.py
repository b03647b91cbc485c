"""Gives each search its strategy, with what the store knows of related searches."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from tunefleet.db import trials
from tunefleet.model import Config, Search, key_family, key_position
from tunefleet.scheduler.job_spec import SearchSettings
from tunefleet.scheduler.state.case_search import CaseSearch, mean_time_us
from tunefleet.scheduler.store_view import StoreView
from tunefleet.search_spaces.space import Space
from tunefleet.search_spaces.strategy import RandomStrategy, Strategy

ALWAYS_EXHAUSTED = 32  # The `auto` strategy tries all of a space as small as this, and never models it.
_RELATED_SEARCHES = 4  # how many stored searches a guided search learns from
# Added to the distance between two keys, on which scale a size that doubles counts as 1.
_OTHER_VERSION_DISTANCE = 0.5
_OTHER_DEVICE_DISTANCE = 1


class Strategies:
    """Holds the models that one job's searches share."""

    def __init__(self, store: StoreView, seed: int) -> None:
        self._store = store
        self._seed = seed
        self._families: dict[Hashable, Any] = {}  # each a `guided.Family`, whose module is slow to import

    def for_search(
        self, case_searches: list[CaseSearch], space: Space, settings: SearchSettings, *, hints: list[Config]
    ) -> Strategy:
        known = known_times(case_searches, space)
        # A config that some of the key's cases have yet to run is still to be asked for.
        partly_run = [config for each in case_searches for config in each.results if config not in known]
        hints = hints + partly_run
        limit, seed = settings.trials, self._seed
        if settings.strategy == "random":
            return RandomStrategy(space, known, hints, limit=limit, seed=seed)
        small = space.size <= ALWAYS_EXHAUSTED and (limit or space.size) >= space.size
        if settings.strategy == "exhaustive" or (settings.strategy == "auto" and small):
            return Strategy(space, known, hints, limit=limit, seed=seed)

        from tunefleet.search_spaces.guided import Family, GuidedStrategy

        search = case_searches[0].search
        family = self._families.setdefault((search.kernel, search.target, key_family(search.key)), Family())
        for row in self._related_searches(search, own_ids={each.id for each in case_searches}):
            times = {config: result.time_us for config, result in self._store.cached_results(row.id).items()}
            differences = [row.fingerprint != search.fingerprint, row.target.device != search.target.device]
            family.add_stored(row.id, key_position(row.key), times, differences.count(True))
        position = key_position(search.key)
        may_exhaust = settings.strategy == "auto"
        return GuidedStrategy(
            space, known, hints, limit, seed, family=family, position=position, may_exhaust=may_exhaust
        )

    def _related_searches(self, search: Search, own_ids: set[int]) -> list[trials.SearchRow]:
        """The stored searches that say most about this one: near shapes, other devices and earlier versions."""
        position = key_position(search.key)

        def nearest_then_newest(row: trials.SearchRow) -> tuple[float, int]:
            penalty = 0.0
            if row.fingerprint != search.fingerprint:
                penalty += _OTHER_VERSION_DISTANCE
            if row.target.device != search.target.device:
                penalty += _OTHER_DEVICE_DISTANCE
            return math.dist(position, key_position(row.key)) + penalty, -row.id

        rows = (row for row in self._store.searches_near(search, 2 * _RELATED_SEARCHES) if row.id not in own_ids)
        return sorted(rows, key=nearest_then_newest)[:_RELATED_SEARCHES]


def known_times(case_searches: list[CaseSearch], space: Space) -> dict[Config, float | None]:
    """Of the configs in the space that have run on every case. None stands for a failure."""
    return {
        config: mean_time_us(case_searches, config)
        for config in case_searches[0].results
        if all(config in each.results for each in case_searches) and space.find(config) is not None
    }
