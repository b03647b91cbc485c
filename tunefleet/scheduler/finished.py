"""Whether an earlier job has finished the search that a study would do."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from tunefleet.db import trials
from tunefleet.db.winners import StoredWinner
from tunefleet.model import HELD, CaseTime, Search, Timing, Winner, digest
from tunefleet.scheduler.job_spec import SearchSettings
from tunefleet.scheduler.state.case_search import CaseSearch, mean_time_us
from tunefleet.scheduler.state.study_plan import StudyPlan, admits
from tunefleet.scheduler.store_view import StoreView
from tunefleet.search_spaces.released import released_digest
from tunefleet.search_spaces.space import Space


def signatures(plan: StudyPlan, searches: Sequence[Search], settings: SearchSettings, *, seed: int) -> tuple[str, str]:
    """The plan's ``search_signature`` and ``space_signature``, were these its searches."""
    return _signatures(plan, searches, settings, seed=seed, space=plan.space, space_digest=plan.space.digest)


def accepted_signatures(
    plan: StudyPlan, searches: Sequence[Search], settings: SearchSettings, *, seed: int
) -> Iterator[str]:
    """Today's, and then those of release 0.1.0, which signed a large space as it was before ``where``."""
    yield from signatures(plan, searches, settings, seed=seed)
    if plan.declared is not None:
        space_digest = released_digest(plan.declared)
        yield from _signatures(plan, searches, settings, seed=seed, space=plan.declared, space_digest=space_digest)


def _signatures(
    plan: StudyPlan, searches: Sequence[Search], settings: SearchSettings, *, seed: int, space: Space, space_digest: str
) -> tuple[str, str]:
    parts = [space_digest]
    if plan.default is not None and admits(space, plan.default, plan.default) and space.find(plan.default) is None:
        parts.append(plan.default.text)
    of_space = digest(sorted(map(trials.search_digest, searches)), *parts)
    # A search that stops short of the whole space must still try a new default.
    default = [] if plan.default is None else [plan.default]
    return digest(of_space, settings.strategy, settings.trials, seed, *default), of_space


def finished_winner(
    store: StoreView,
    plan: StudyPlan,
    case_searches: Sequence[CaseSearch],
    *,
    incumbent: StoredWinner,
    settings: SearchSettings,
    seed: int,
) -> Winner | None:
    """The incumbent with its times on these cases, if there is no need to search them again."""
    winner = incumbent.winner
    sound = [each for each in case_searches if not each.seems_broken]
    if not sound or mean_time_us(sound, winner.config) is None:
        return None
    if winner.signature == HELD:
        return winner  # A rollback holds for as long as its config is known to be right on every case.
    search = sound[0].search

    def is_own(signature: str) -> bool:
        if signature in (plan.search_signature, plan.space_signature):
            return True
        if plan.declared is None or _has_left_some_out(plan, sound, settings):
            return False
        return signature in accepted_signatures(plan, [each.search for each in case_searches], settings, seed=seed)

    finals = [incumbent]
    if winner.signature is not None and not is_own(winner.signature):
        # Jobs that bring different cases to a key take turns at its winner, so this one's final may lie further back.
        of_key = reversed(store.recent_finals(search))
        finals = [final for final in of_key if final.version == incumbent.version]
    searched_alike_since = True
    for final in finals:
        if final.winner.signature is None or store.has_retirement_since(search, final.created_at):
            return None
        if is_own(final.winner.signature):
            if final.winner.config == winner.config:
                return final.winner
            return _with_trial_times(winner, sound) if searched_alike_since else None
        theirs = searches_of(store, final, like=search)
        if final.winner.signature not in accepted_signatures(plan, theirs, settings, seed=seed):
            searched_alike_since = False
    return None


def _has_left_some_out(plan: StudyPlan, case_searches: Sequence[CaseSearch], settings: SearchSettings) -> bool:
    """Release 0.1.0 signed a search that was to try every config, even if it gave up at a long run of refused ones."""
    if not settings.tries_every_config:
        return False
    results = case_searches[0].results
    return any(config not in results and not plan.is_banned(config) for config in plan.space)


def searches_of(store: StoreView, final: StoredWinner, like: Search) -> list[Search]:
    ids = {time.search for time in final.winner.times}
    rows = (row for row in store.searches_at(like) if row.id in ids)
    return [dataclasses.replace(like, case=row.case, basis=row.basis, timer=row.timer) for row in rows]


def _with_trial_times(winner: Winner, case_searches: Sequence[CaseSearch]) -> Winner:
    """Its final was on another job's cases, and this job is to report times on its own."""
    times = []
    for each in case_searches:
        result = each.results[winner.config]
        assert result.time_us is not None
        times.append(CaseTime(each.id, Timing(result.time_us, spread_us=0.0, samples=1, timer=result.timer or "")))
    return dataclasses.replace(winner, times=tuple(times))
