"""Whether an earlier job has finished the search that a study would do."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tunefleet.db import trials
from tunefleet.db.winners import StoredWinner
from tunefleet.model import HELD, CaseTime, Search, Timing, Winner, digest
from tunefleet.scheduler.job_spec import SearchSettings
from tunefleet.scheduler.state.case_search import CaseSearch, mean_time_us
from tunefleet.scheduler.state.study_plan import StudyPlan
from tunefleet.scheduler.store_view import StoreView


def signatures(plan: StudyPlan, searches: Sequence[Search], settings: SearchSettings, *, seed: int) -> tuple[str, str]:
    """The plan's ``search_signature`` and ``space_signature``, were these its searches."""
    space = [plan.space.digest]
    if plan.default is not None and plan.admits(plan.default) and plan.space.find(plan.default) is None:
        space.append(plan.default.text)
    of_space = digest(sorted(map(trials.search_digest, searches)), *space)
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
    own_signatures = (plan.search_signature, plan.space_signature)
    finals = [incumbent]
    if winner.signature not in (None, *own_signatures):
        # Jobs that bring different cases to a key take turns at its winner, so this one's final may lie further back.
        of_key = reversed(store.recent_finals(search))
        finals = [final for final in of_key if final.version == incumbent.version]
    searched_alike_since = True
    for final in finals:
        if final.winner.signature is None or store.has_retirement_since(search, final.created_at):
            return None
        if final.winner.signature in own_signatures:
            if final.winner.config == winner.config:
                return final.winner
            return _with_trial_times(winner, sound) if searched_alike_since else None
        theirs = searches_of(store, final, like=search)
        if final.winner.signature not in signatures(plan, theirs, settings, seed=seed):
            searched_alike_since = False
    return None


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
