"""Turns discovered cases, and what the store knows of them, into studies."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.db import bans, trials, winners
from tunefleet.db.database import Database
from tunefleet.model import (
    HELD,
    Config,
    Key,
    Search,
    Status,
    Target,
    TrialSummary,
    Winner,
    digest,
    key_family,
    key_position,
)
from tunefleet.runtime.nearest import PointIndex
from tunefleet.scheduler import history
from tunefleet.scheduler.job_spec import JobKind, JobSpec, SearchSettings
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state.case_search import CaseSearch, mean_time_us
from tunefleet.scheduler.state.regressions import History
from tunefleet.scheduler.state.study import Study
from tunefleet.scheduler.state.study_plan import StudyMode, StudyPlan
from tunefleet.search_spaces.space import Listed, Space
from tunefleet.search_spaces.strategy import RandomStrategy, Strategy
from tunefleet.workers import protocol as p

ALWAYS_EXHAUSTED = 32  # The `auto` strategy tries all of a space as small as this, and never models it.
_RELATED_SEARCHES = 4  # how many stored searches a guided search learns from
_CACHED_SEARCHES = 256
# Added to the distance between two keys, on which scale a size that doubles counts as 1.
_OTHER_VERSION_DISTANCE = 0.5
_OTHER_DEVICE_DISTANCE = 1


@dataclass(frozen=True)
class _KernelUse:
    """One case's use of a kernel at one key."""

    pinned_case: p.PinnedCase
    info: p.KernelInfo
    search: Search


class _StoreView:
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

    def results(self, search: int) -> dict[Config, TrialSummary]:
        return self._database.read(lambda connection: trials.history(connection, search), {})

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


class Planner:
    """Plans each target of one job. It keeps what it has read of the store, and the models that searches share."""

    def __init__(self, database: Database, options: Options, spec: JobSpec) -> None:
        self._database = database
        self._options = options
        self._spec = spec
        self._store = _StoreView(database, options.tag)
        self._families: dict[Hashable, Any] = {}  # each a `guided.Family`, whose module is slow to import

    def plan(self, target: Target, discovered: Sequence[p.Discovered], dry_run: bool = False) -> list[Study]:
        """A study for each kernel and key. Unless this is a dry run, their searches are added to the store."""
        timer = "wall" if target.arch == "cpu" else self._options.timer
        uses_by_key = _uses_by_kernel_key(target, discovered, timer)
        searches = [use.search for uses in uses_by_key.values() for use in uses]
        for kernel in {search.kernel for search in searches}:
            # Searches are read before this job's own are added, and after the winners, which refer to them.
            if self._spec.kind is JobKind.SWEEP:
                self._store.recent_finals(kernel)
            else:
                self._store.current_winners(kernel)
            self._store.searches(kernel)
        ids = iter(self._search_ids(searches, dry_run))
        return [self._study(uses, [next(ids) for _ in uses]) for uses in uses_by_key.values()]

    def _search_ids(self, searches: list[Search], dry_run: bool) -> Sequence[int]:
        if not dry_run:
            return self._database.write(lambda connection: trials.add_searches(connection, searches))
        # No row has the id 0, so a search that the store lacks finds no trials.
        return self._database.read(
            lambda connection: [trials.find_search(connection, search) or 0 for search in searches], [0] * len(searches)
        )

    def _study(self, uses: list[_KernelUse], ids: list[int]) -> Study:
        searches = [use.search for use in uses]
        search, info = uses[0].search, uses[0].info
        space = _common_space(uses)
        settings = self._settings(searches)
        is_banned = functools.partial(self._store.bans(search.kernel), search.target, search.key)
        earlier = self._store.current_winners(search.kernel).get(search.key, [])
        case_searches, has_retries = self._case_searches(uses, ids, space=space, is_banned=is_banned)
        space_signature = digest(sorted(map(trials.search_digest, searches)), space.digest)
        plan = StudyPlan(
            kernel_key=info.kernel_key,
            space=space,
            incumbent=_incumbent(earlier, search, is_banned),
            default=info.default,
            search_signature=digest(space_signature, settings.strategy, settings.trials, self._options.seed),
            space_signature=space_signature,
            margin=self._options.margin,
            weight=settings.weight,
            is_banned=is_banned,
            reused=sum(len(each.results) for each in case_searches),
        )
        if _search_is_finished(plan, case_searches, has_retries):
            plan = dataclasses.replace(plan, mode=StudyMode.RECHECK)
            if self._spec.kind is not JobKind.SWEEP:
                return Study.already_finished(plan, case_searches)

        excluded, elsewhere = self._results_on_other_cases(searches)
        plan = dataclasses.replace(plan, history=self._history(searches, space), elsewhere=elsewhere)
        strategy = None
        if plan.mode is StudyMode.SEARCH:
            strategy = self._strategy(case_searches, space, settings, hints=_hints(plan, earlier, info))
        study = Study(plan, case_searches, strategy, excluded=excluded)
        if self._spec.kind is JobKind.SWEEP:
            study.plan_revalidations()
        return study

    def _settings(self, searches: Sequence[Search]) -> SearchSettings:
        """Those of the key's first case, with the weight of all its cases."""
        of_job = SearchSettings(self._options.strategy, self._options.trials)
        of_cases = [self._spec.settings(search.target, search.case) or of_job for search in searches]
        return dataclasses.replace(of_cases[0], weight=sum(settings.weight for settings in of_cases))

    def _case_searches(
        self, uses: list[_KernelUse], ids: list[int], *, space: Space, is_banned: Callable[[Config], bool]
    ) -> tuple[list[CaseSearch], bool]:
        """Each case's search with its stored trials, and whether any trial was left out so that it runs again."""
        case_searches = []
        has_retries = False
        for search_id, use in zip(ids, uses, strict=True):
            results = {}
            for config, result in self._store.results(search_id).items():
                if space.find(config) is None or is_banned(config):
                    continue
                if self._deserves_more_time(result):
                    has_retries = True
                else:
                    results[config] = result
            case_searches.append(CaseSearch(search_id, use.search, use.pinned_case, results=results))
        return case_searches, has_retries

    def _deserves_more_time(self, result: TrialSummary) -> bool:
        return result.status is Status.TIMEOUT and (result.timeout_s or 0) < self._options.timeout

    def _history(self, searches: Sequence[Search], space: Space) -> History | None:
        if self._spec.kind is not JobKind.SWEEP:
            return None
        search = searches[0]
        finals = history.finals_before(self._store.recent_finals(search.kernel).get(search.key, ()), search.target)
        if not finals:
            return None
        last_winner = finals[-1].winner.config
        if self._store.bans(search.kernel)(search.target, search.key, last_winner):
            return None
        return history.history_of(
            finals,
            searches,
            rows={row.id: row for row in self._store.searches_at(search)},
            last_winner_in_space=space.find(last_winner) is not None,
            threshold=self._spec.threshold,
        )

    def _strategy(
        self, case_searches: list[CaseSearch], space: Space, settings: SearchSettings, *, hints: list[Config]
    ) -> Strategy:
        known = {
            config: mean_time_us(case_searches, config)
            for config in case_searches[0].results
            if all(config in each.results for each in case_searches)
        }
        # A config that some of the key's cases have yet to run is still to be asked for.
        partly_run = [config for each in case_searches for config in each.results if config not in known]
        hints = hints + partly_run
        limit, seed = settings.trials, self._options.seed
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

        rows_of_keys, index = self._store.key_index(search.kernel, key_family(search.key))
        near_keys = index.nearest(position, 2 * _RELATED_SEARCHES)
        rows = (row for _, at in near_keys for row in rows_of_keys[at] if row.id not in own_ids)
        return sorted(rows, key=nearest_then_newest)[:_RELATED_SEARCHES]

    def _results_on_other_cases(
        self, searches: Sequence[Search]
    ) -> tuple[set[Config], dict[Config, tuple[float, ...]]]:
        """The configs that failed on earlier jobs' other cases of this key, and the others' slowdowns on them.

        A key has one winner, so it must still suit those cases.
        """
        failed = set()
        slowdowns = defaultdict(list)
        for search_id in self._other_cases(searches):
            results = self._store.cached_results(search_id)
            best_us = min((result.time_us for result in results.values() if result.time_us), default=None)
            for config, result in results.items():
                # A case on which nothing ran may itself be at fault, but a wrong result always counts against a config.
                if result.time_us is None and (best_us or result.status is Status.WRONG):
                    failed.add(config)
                elif best_us and result.time_us:
                    slowdowns[config].append(result.time_us / best_us)
        return failed, {config: tuple(each) for config, each in slowdowns.items()}

    def _other_cases(self, searches: Sequence[Search]) -> list[int]:
        """The id of the latest stored search of each case that has this key and is not in this job."""
        search = searches[0]
        own_cases = {(each.case.workload, each.basis.params) for each in searches}
        latest = {}
        for row in self._store.searches_at(search):
            case = (row.case.workload, row.basis.params)
            comparable = (row.fingerprint, row.target, row.timer) == (search.fingerprint, search.target, search.timer)
            basis_differs = dataclasses.replace(row.basis, params=search.basis.params) != search.basis
            outdated = basis_differs and row.case.workload == search.case.workload
            if comparable and not outdated and case not in own_cases:
                latest[case] = row.id
        return list(latest.values())


def _uses_by_kernel_key(
    target: Target, discovered: Sequence[p.Discovered], timer: str
) -> dict[p.KernelKey, list[_KernelUse]]:
    uses: dict[p.KernelKey, dict[str, _KernelUse]] = defaultdict(dict)
    for case in discovered:
        # A workload's counts of flops and bytes are a kernel's only if its function is that one kernel.
        direct = case.pinned_case.direct
        for info in case.kernels:
            search = Search(
                kernel=info.kernel_key.kernel,
                fingerprint=info.fingerprint,
                key=info.kernel_key.key,
                target=target,
                case=case.pinned_case.case,
                basis=case.basis,
                timer=timer,
                flops=case.flops if direct else None,
                bytes=case.bytes if direct else None,
            )
            # A case that was given twice, perhaps once with its defaults spelt out, is one search.
            use = _KernelUse(case.pinned_for(info), info, search)
            uses[info.kernel_key].setdefault(trials.search_digest(search), use)
    return {kernel_key: list(by_digest.values()) for kernel_key, by_digest in uses.items()}


def _common_space(uses: list[_KernelUse]) -> Space:
    """The configs that every case of the key allows."""
    first, *others = (use.info.space for use in uses)
    others = [space for space in others if space is not first and space.digest != first.digest]
    if not isinstance(first, Listed) or not others:
        return first
    return Listed(config for config in first if all(space.find(config) is not None for space in others))


def _incumbent(
    earlier: Sequence[winners.StoredWinner], search: Search, is_banned: Callable[[Config], bool]
) -> Winner | None:
    for stored in earlier:
        same = stored.fingerprint == search.fingerprint and stored.target == search.target
        if same and not is_banned(stored.winner.config):
            return stored.winner
    return None


def _search_is_finished(plan: StudyPlan, case_searches: list[CaseSearch], has_retries: bool) -> bool:
    incumbent = plan.incumbent
    if incumbent is None:
        return False
    if incumbent.signature == HELD:
        # A rollback holds for as long as its config is known to be right on every case.
        return mean_time_us(case_searches, incumbent.config) is not None
    return incumbent.signature in (plan.search_signature, plan.space_signature) and not has_retries


def _hints(plan: StudyPlan, earlier: Sequence[winners.StoredWinner], info: p.KernelInfo) -> list[Config]:
    """The configs to try first: the key's earlier winners from the most relevant on, then the kernel's own."""
    hints = []
    if plan.incumbent is not None:
        hints.append(plan.incumbent.config)
    if plan.history is not None:
        hints.append(plan.history.config)
    hints += [stored.winner.config for stored in reversed(earlier)]
    if info.default:
        hints.append(info.default)
    return [*hints, *info.hints]
