"""The wide reads behind a report."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.database import clean
from tunefleet.db.trials import Trial, select_trials, target_of
from tunefleet.model import Target


def trials_by_search(connection: sa.Connection, version: int) -> Iterator[tuple[int, list[Any]]]:
    """One search at a time, its trials in the order that they ran."""
    c = t.trials.c
    query = sa.select(c.search_id, c.id, c.config, c.status, c.message, c.time_us, c.timer, c.device_s, c.compile_s)
    query = query.join_from(t.searches, t.trials).where(t.searches.c.version_id == version)
    rows = connection.execute(query.order_by(c.search_id, c.id).execution_options(yield_per=2000))
    return ((search, list(group)) for search, group in itertools.groupby(rows, key=lambda row: row.search_id))


def newly_wrong(connection: sa.Connection, jobs: Sequence[int]) -> Iterator[Trial]:
    """These jobs' wrong trials whose configs had passed on the same case and device model, in any version."""
    c, s, v = t.trials.c, t.searches.c, t.versions.c
    trial, search, version, target = (table.alias() for table in (t.trials, t.searches, t.versions, t.targets))
    passed = sa.select(trial.c.id).select_from(trial.join(search).join(version).join(target))
    passed = passed.where(
        version.c.kernel == v.kernel,
        target.c.device == t.targets.c.device,
        search.c.key_digest == s.key_digest,
        search.c.params == s.params,
        trial.c.config_digest == c.config_digest,
        trial.c.status == "ok",
    )
    return select_trials(connection, c.job_id.in_(jobs), c.status == "wrong", c.overturned | passed.exists())


def device_seconds(connection: sa.Connection, tag: str) -> list[tuple[int, int, float]]:
    """The time that trials and finals took on devices: by job, and by version."""
    c, w, mine = t.trials.c, t.winners.c, t.jobs.c.tag == clean(tag)
    trials = sa.select(c.job_id, t.searches.c.version_id, sa.func.sum(c.device_s))
    trials = trials.select_from(t.trials.join(t.searches).join(t.jobs)).group_by(c.job_id, t.searches.c.version_id)
    finals = sa.select(w.job_id, w.version_id, sa.func.sum(w.device_s))
    finals = finals.join_from(t.winners, t.jobs).group_by(w.job_id, w.version_id)
    return [
        (job, version, total) for q in (trials, finals) for job, version, total in connection.execute(q.where(mine))
    ]


def version_targets(connection: sa.Connection) -> dict[int, Target]:
    query = sa.select(t.versions.c.id.label("version"), t.targets).join_from(t.versions, t.targets)
    return {row.version: target_of(row) for row in connection.execute(query)}
