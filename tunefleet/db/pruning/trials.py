"""Finds the trials and searches of old versions that later ones have made redundant, and what old gates have left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.pruning.plan import Plan, highest_id
from tunefleet.model import Status

_NEVER_FORGOTTEN = (Status.WRONG.value, Status.CRASHED.value)  # Such a config may pass if it is tried again.


def add_trials(connection: sa.Connection, plan: Plan) -> None:
    """Adds to the plan the trials and searches that can go. It must have its finals already.

    A live case that can't be run any more is judged by each config's latest result, in whichever version that was.
    So a trial goes only if a later search of its case has the same result for the same config.
    """
    search, trial = t.searches.c, t.trials.c
    case = (t.versions.c.kernel, t.targets.c.device, search.key_digest, search.workload, search.given, search.params)
    query = sa.select(search.id, search.version_id, *case).select_from(t.searches.join(t.versions).join(t.targets))
    in_use = plan.versions_in_use()
    searches_by_case = defaultdict(list)  # the newest first
    unused = set()
    for id, version, *of_case in connection.execute(query.where(~t.is_gates_version).order_by(search.id.desc())):
        searches_by_case[tuple(of_case)].append(id)
        if version not in in_use:
            unused.add(id)
    highest_trial = highest_id(connection, t.trials)
    columns = (trial.id, trial.search_id, trial.config_digest, trial.status, trial.time_us)
    results = sa.select(*columns, (trial.created_at >= plan.cutoff).label("is_new"))
    for searches in searches_by_case.values():
        if unused.isdisjoint(searches[1:]):
            continue
        by_search = defaultdict(list)
        for row in connection.execute(results.where(is_among(trial.search_id, searches))):
            by_search[row.search_id].append(row)
        later: set[tuple[str, str]] = set()  # each a config's digest and its status
        for id in searches:
            rows = by_search[id]
            if id in unused and id != searches[0] and not any(row.is_new or row.id == highest_trial for row in rows):
                spare = list(_repeated(rows, later))
                plan.reusable.trials += spare
                if len(spare) == len(rows) and id not in plan.timed_searches:
                    plan.reusable.searches.append(id)
            if any(row.status == "ok" for row in rows):  # Otherwise the case was broken, and its results say nothing.
                later.update((row.config_digest, row.status) for row in rows)


def _repeated(rows: Sequence[Any], later: set[tuple[str, str]]) -> Iterator[int]:
    """The ids of a search's trials that can go. If any stays then a pass does too, to show that the case was sound."""
    staying = {row.id for row in rows if row.status in _NEVER_FORGOTTEN or (row.config_digest, row.status) not in later}
    passes = [row for row in rows if row.status == "ok"]
    if staying and passes:
        staying.add(min(passes, key=lambda row: (row.time_us or 0.0, row.id)).id)
    return (row.id for row in rows if row.id not in staying)


def add_gates(connection: sa.Connection, plan: Plan) -> None:
    """Adds to the plan all that gates have stored of each version that none of them has run since the cutoff."""
    search, trial, winner = t.searches.c, t.trials.c, t.winners.c
    version = t.versions.c.id
    # A row with the highest id stays, and its version with it.
    new_final = (winner.created_at >= plan.cutoff) | (winner.id == highest_id(connection, t.winners))
    new_trial = (trial.created_at >= plan.cutoff) | (trial.id == highest_id(connection, t.trials))
    query = sa.select(version).where(
        t.is_gates_version,
        version.not_in(sa.select(t.heads.c.version_id)),
        ~sa.exists().where(winner.version_id == version, new_final),
        ~sa.exists().where(search.version_id == version, trial.search_id == search.id, new_trial),
        ~sa.exists().where(search.version_id == version, search.id == highest_id(connection, t.searches)),
    )
    old = connection.scalars(query).all()
    searches = connection.scalars(sa.select(search.id).where(is_among(search.version_id, old))).all()
    finals = connection.scalars(sa.select(winner.id).where(is_among(winner.version_id, old))).all()
    times = sa.select(sa.func.count()).where(is_among(t.winner_times.c.winner_id, finals))
    plan.reusable.winners += finals
    plan.reusable.trials += connection.scalars(sa.select(trial.id).where(is_among(trial.search_id, searches)))
    plan.reusable.searches += searches
    plan.counts.update(winners=len(finals), winner_times=connection.execute(times).scalar_one())
