"""``tunefleet.trials``: a store's trials, with their winners marked, in any order."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tunefleet.api import queries
from tunefleet.db import details, winners
from tunefleet.db.database import Database
from tunefleet.db.trials import Trial
from tunefleet.errors import BadInput, suggest
from tunefleet.model import Config
from tunefleet.rows import Rows

# The field of a trial that each order goes by.
_ORDERS = dict(
    id="id", time="time_us", registers="registers", spills="spills", shared="shared_bytes", compile="compile_s"
)


def _marked(connection: Any, found: Sequence[Trial], tag: str) -> list[Trial]:
    keys = collections.defaultdict(set)
    for trial in found:
        keys[trial.kernel].add(trial.key)
    heads = (head for head in winners.heads(connection, tag) if head.kernel in keys)
    current = [
        each
        for head in heads
        for each in winners.find_winners(connection, tag, version=head.version, keys=keys[head.kernel])
    ]
    contests = details.last_contests(connection, current)
    won: set[tuple[int, Config]] = set()  # by search, as are the times
    final_us: dict[tuple[int, Config], float] = {}
    for stored in current:
        contest = contests.get(stored.id, details.Contest(stored, {}))
        won.update((case.search, stored.winner.config) for case in stored.winner.times)
        cases = contest.final.winner.times
        for config, timings in {stored.winner.config: [case.timing for case in cases], **contest.runners_up}.items():
            final_us.update({(case.search, config): each.time_us for case, each in zip(cases, timings, strict=False)})
    marks = {place: dict(winner=place in won, final_us=final_us.get(place)) for place in {*won, *final_us}}
    return [
        dataclasses.replace(trial, **mark) if (mark := marks.get((trial.search, trial.config))) else trial  # type: ignore[arg-type]
        for trial in found
    ]


def _sorted_and_cut(found: Sequence[Trial], name: str, limit: int | None) -> list[Trial]:
    """Within each search. Times by different methods don't mix, and trials that lack the figure come last."""

    def order(trial: Trial) -> tuple[Any, ...]:
        return trial.search, trial[name] is None, str(trial.timer) if name == "time_us" else "", trial[name], trial.id

    searches = itertools.groupby(sorted(found, key=order), key=lambda trial: trial.search)
    return [trial for _, own in searches for at, trial in enumerate(own) if at < (limit or len(found)) or trial.winner]


def trials(
    kernel: Any = None,
    key: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
    status: str | None = None,
    job: int | None = None,
    sort: str | None = None,
    limit: int | None = None,
    tag: str = "default",
    store: queries.Store = None,
) -> Rows[Trial]:
    """Every trial of a kernel, or of all kernels, oldest first. ``winner`` marks the winners under ``tag``.

    Args:
        sort: time, registers, spills, shared, compile or id. It orders the trials of each key and case, least first.
        limit: how many of those to keep, beside the winner. Without ``sort``, they are the fastest.
    """
    if sort is not None and sort not in _ORDERS:
        raise BadInput(f"trials can't be sorted by {sort}. {suggest(str(sort), _ORDERS)}")
    if limit is not None and (type(limit) is not int or limit < 1):
        raise BadInput(f"limit must be a whole number, 1 or more, not {limit!r}")
    found = queries.trials(kernel, key, arch=arch, status=status, job=job, store=store)
    with Database(store) as database:
        found = database.read(lambda connection: _marked(connection, found, tag), found)
    return Rows(_sorted_and_cut(found, _ORDERS[sort or "time"], limit) if sort or limit else found)
