"""Turns described cases, and what the store knows of them, into studies."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tunefleet.db import bans, trials, winners
from tunefleet.db.database import Database
from tunefleet.model import HELD, Config, Key, Search, Status, Target, TrialSummary, digest, key_family, key_position
from tunefleet.runtime.nearest import PointIndex
from tunefleet.scheduler.job_spec import JobSpec, SearchSettings
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import regressions
from tunefleet.scheduler.state.study import CaseSearch, Study, score
from tunefleet.search_spaces.space import Listed, Space
from tunefleet.search_spaces.strategy import RandomStrategy, Strategy
from tunefleet.workers import protocol as p

ALWAYS_EXHAUSTED = 32  # `auto` never models a space as small as this
_PRIOR_SEARCHES = 4

Member = tuple[p.Discovered, p.KernelInfo, Search]


def group_by_site(target: Target, described: Sequence[p.Discovered], timer: str) -> dict[p.KernelKey, list[Member]]:
    sites: dict[p.KernelKey, dict[str, Member]] = defaultdict(dict)
    for case in described:
        amounts = (case.flops, case.bytes) if case.pinned_case.direct else (None, None)
        for info in case.kernels:
            kernel_key = info.kernel_key
            search = Search(
                kernel_key.kernel,
                info.fingerprint,
                kernel_key.key,
                target,
                case.pinned_case.case,
                case.basis,
                timer,
                *amounts,
            )
            # A case that was given twice, perhaps once with its defaults spelt out, is one search.
            sites[kernel_key].setdefault(trials.search_digest(search), (case, info, search))
    return {kernel_key: list(members.values()) for kernel_key, members in sites.items()}


class Planner:
    def __init__(self, database: Database, options: Options, spec: JobSpec) -> None:
        self._database, self._options, self._roster = database, options, spec
        self._families: dict[Any, Any] = {}
        self._histories = functools.lru_cache(maxsize=256)(self._history)
        self._stored = functools.cache(self._searches_by_family)
        self._winners = functools.cache(self._winners_by_key)
        self._banned = functools.cache(self._bans_of)
        self._indexes = functools.cache(self._index_of)

    def _bans_of(self, kernel: str) -> bans.Banned:
        return bans.Banned(self._database.read(lambda c: bans.in_force(c, self._options.tag, kernel), []))

    def _index_of(self, kernel: str, family: Any) -> tuple[list[list[trials.SearchRow]], PointIndex]:
        by_key = self._stored(kernel).get(family, {})
        return list(by_key.values()), PointIndex(list(map(key_position, by_key)))

    def _history(self, search: int) -> dict[Config, TrialSummary]:
        return self._database.read(lambda connection: trials.history(connection, search), {})

    def _searches_by_family(self, kernel: str) -> dict[Any, dict[Key, list[trials.SearchRow]]]:
        families: dict[Any, dict[Key, list[trials.SearchRow]]] = defaultdict(lambda: defaultdict(list))
        for row in self._database.read(lambda connection: trials.searches_of(connection, kernel), []):
            families[key_family(row.key)][row.key].append(row)
        return families

    def _winners_by_key(self, kernel: str, history: bool) -> dict[Key, list[winners.StoredWinner]]:
        by_key = defaultdict(list)
        which: dict[str, Any] = dict(current=False, latest=regressions.HISTORY) if history else {}
        for stored in self._database.read(lambda c: winners.find_winners(c, self._options.tag, kernel, **which), []):
            by_key[stored.key].append(stored)
        return by_key

    def plan(self, target: Target, described: Sequence[p.Discovered], dry_run: bool = False) -> list[Study]:
        sites = group_by_site(target, described, "wall" if target.arch == "cpu" else self._options.timer)
        searches = [search for members in sites.values() for _, _, search in members]
        for kernel in {search.kernel for search in searches}:
            # Read before this job's own searches are added, and after the winners, which refer to searches.
            self._winners(kernel, self._roster.nightly)
            self._stored(kernel)
        if dry_run:
            ids = self._database.read(lambda c: [trials.find_search(c, s) or 0 for s in searches], [0] * len(searches))
        else:
            ids = self._database.write(lambda connection: trials.add_searches(connection, searches))
        numbered = iter(ids)
        return [
            self._contest(kernel_key, members, [next(numbered) for _ in members])
            for kernel_key, members in sites.items()
        ]

    def _space(self, members: list[Member]) -> Space:
        """The configs that every case of the key allows."""
        first, *others = (info.space for _, info, _ in members)
        others = [space for space in others if space is not first and space.digest != first.digest]
        if not isinstance(first, Listed) or not others:
            return first
        return Listed(config for config in first if all(space.find(config) is not None for space in others))

    def _terms(self, searches: Sequence[Search]) -> SearchSettings:
        own = SearchSettings(self._options.strategy, self._options.trials)
        each = [self._roster.terms(search.target, search.case) or own for search in searches]
        return dataclasses.replace(each[0], weight=sum(terms.weight for terms in each))

    def _contest(self, kernel_key: p.KernelKey, members: list[Member], ids: list[int]) -> Study:
        options, searches = self._options, [search for _, _, search in members]
        _, info, search = members[0]
        space, terms = self._space(members), self._terms(searches)
        # The key's winners from before this job, on every version and target. Oldest first.
        earlier = self._winners(search.kernel, False).get(search.key, [])
        same = (w for w in earlier if w.fingerprint == search.fingerprint and w.target == search.target)
        banned = functools.partial(self._banned(search.kernel), search.target, search.key)
        incumbent = next((stored.winner for stored in same if not banned(stored.winner.config)), None)
        whole = digest(sorted(map(trials.search_digest, searches)), space.digest)
        signatures = (digest(whole, terms.strategy, terms.trials, options.seed), whole)

        heats = []
        retries = False
        for id_, (case, member_info, member) in zip(ids, members, strict=True):
            stored = {c: k for c, k in self._history(id_).items() if space.find(c) is not None and not banned(c)}
            known = {config: k for config, k in stored.items() if not self._deserves_more_time(k)}
            retries |= len(known) < len(stored)
            heats.append(CaseSearch(id_, member, case.pinned_for(member_info), known))
        study = Study(kernel_key, heats, space, incumbent, info.default, signatures, options.margin, terms.weight)
        study.reused, study.banned = sum(len(heat.known) for heat in heats), banned
        # A rollback holds for as long as its config is known to be right on every case.
        held = incumbent is not None and incumbent.signature == HELD and score(heats, incumbent.config)[1] is not None
        finished = held or (incumbent is not None and incumbent.signature in signatures and not retries)
        if finished and not self._roster.nightly:
            study.winner = incumbent
            study.close()
            return study
        study.past = self._past(searches, space)
        if not finished:
            hints = [w.config for w in (incumbent, study.past, *(s.winner for s in reversed(earlier))) if w]
            study.search_with(self._strategy(heats, space, terms, [*hints, *filter(None, [info.default]), *info.hints]))
        self._weigh_siblings(study)
        if self._roster.nightly:
            study.plan_reruns()
        return study

    def _past(self, searches: Sequence[Search], space: Space) -> regressions.Past | None:
        search, threshold = searches[0], self._roster.threshold
        if threshold is None:
            return None
        finals = self._winners(search.kernel, True).get(search.key, ())
        history = regressions.lineage(finals, search.target)
        if not history or self._banned(search.kernel)(search.target, search.key, history[-1].winner.config):
            return None
        rows = {row.id: row for row in self._stored(search.kernel)[key_family(search.key)][search.key]}
        return regressions.past_of(
            history, rows, searches, space.find(history[-1].winner.config) is not None, threshold
        )

    def _deserves_more_time(self, known: TrialSummary) -> bool:
        return known.status is Status.TIMEOUT and (known.timeout_s or 0) < self._options.timeout

    def _strategy(self, heats: list[CaseSearch], space: Space, terms: SearchSettings, hints: list[Config]) -> Strategy:
        search = heats[0].search
        # A config that some of the key's cases have yet to run is still to be asked for.
        known = {c: score(heats, c)[1] for c in heats[0].known if all(c in heat.known for heat in heats)}
        hints = [*hints, *(c for heat in heats for c in heat.known if c not in known)]
        arguments = (space, known, hints, terms.trials, self._options.seed)
        if terms.strategy == "random":
            return RandomStrategy(*arguments)
        small = space.size <= ALWAYS_EXHAUSTED and (terms.trials or space.size) >= space.size
        if terms.strategy == "exhaustive" or (terms.strategy == "auto" and small):
            return Strategy(*arguments)
        from tunefleet.search_spaces.guided import Family, GuidedStrategy

        family = self._families.setdefault((search.kernel, search.target, key_family(search.key)), Family())
        for row in self._relatives(search, {heat.id for heat in heats}):
            times = {config: known.time_us for config, known in self._histories(row.id).items()}
            remoteness = (row.fingerprint != search.fingerprint) + (row.target.device != search.target.device)
            family.add_stored(row.id, key_position(row.key), times, remoteness)
        may_exhaust = terms.strategy == "auto"
        return GuidedStrategy(*arguments, family=family, position=key_position(search.key), may_exhaust=may_exhaust)

    def _relatives(self, search: Search, own: set[int]) -> list[trials.SearchRow]:
        """The stored searches that say most about this one: near shapes, other devices and earlier versions."""
        position = key_position(search.key)

        def distance(row: trials.SearchRow) -> tuple[float, int]:
            apart = (row.fingerprint != search.fingerprint) / 2 + (row.target.device != search.target.device)
            return math.dist(position, key_position(row.key)) + apart, -row.id

        groups, index = self._indexes(search.kernel, key_family(search.key))
        near = index.nearest(position, 2 * _PRIOR_SEARCHES)
        rows = (row for _, at in near for row in groups[at] if row.id not in own)
        return sorted(rows, key=distance)[:_PRIOR_SEARCHES]

    def _weigh_siblings(self, study: Study) -> None:
        """Cases of earlier jobs that land on this key still count: a config must not fail them, or be slow on them."""
        search = study.heats[0].search
        ours = {(heat.search.case.workload, heat.search.basis.params) for heat in study.heats}
        latest = {}
        for row in self._stored(search.kernel).get(key_family(search.key), {}).get(search.key, ()):
            same = (row.fingerprint, row.target, row.timer) == (search.fingerprint, search.target, search.timer)
            fresh = dataclasses.replace(row.basis, params=search.basis.params) == search.basis
            if (
                same
                and (row.case.workload, row.basis.params) not in ours
                and (fresh or row.case.workload != search.case.workload)
            ):
                latest[row.case.workload, row.basis.params] = row.id
        elsewhere = defaultdict(list)
        for history in map(self._histories, latest.values()):
            best_us = min(filter(None, (known.time_us for known in history.values())), default=None)
            for config, known in history.items():
                # A case on which nothing even ran may itself be at fault, but a wrong result is always held against it.
                if known.time_us is None and (best_us or known.status is Status.WRONG):
                    study.excluded.add(config)
                elif best_us and known.time_us:
                    elsewhere[config].append(known.time_us / best_us)
        study.elsewhere = {config: tuple(slowdowns) for config, slowdowns in elsewhere.items()}
