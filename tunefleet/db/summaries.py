"""The queries behind a report, which read across many searches and jobs."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from tunefleet.db import gates
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.database import clean
from tunefleet.db.trials import ROWS_PER_FETCH, TARGET_COLUMNS, Trial, select_trials, target_of
from tunefleet.model import Target


def trials_by_search(connection: sa.Connection, version: int) -> Iterator[tuple[int, list[Any]]]:
    """The id of each search of a version, with the rows of its trials in the order that they ran."""
    trial = t.trials.c
    query = sa.select(
        trial.search_id,
        trial.id,
        trial.config,
        trial.status,
        trial.message,
        trial.time_us,
        trial.timer,
        trial.device_s,
        trial.compile_s,
    )
    query = query.join_from(t.searches, t.trials).where(t.searches.c.version_id == version)
    rows = connection.execute(query.order_by(trial.search_id, trial.id).execution_options(yield_per=ROWS_PER_FETCH))
    return ((search, list(group)) for search, group in itertools.groupby(rows, key=lambda row: row.search_id))


def newly_wrong(connection: sa.Connection, jobs: Sequence[int]) -> Iterator[Trial]:
    """These jobs' wrong trials whose configs had passed on the same case and device model, in any version."""
    other_trial = t.trials.alias()
    other_search = t.searches.alias()
    other_version = t.versions.alias()
    other_target = t.targets.alias()
    passes = sa.select(other_trial.c.id).select_from(
        other_trial.join(other_search).join(other_version).join(other_target)
    )
    passes = passes.where(
        other_version.c.kernel == t.versions.c.kernel,
        other_target.c.device == t.targets.c.device,
        other_search.c.key_digest == t.searches.c.key_digest,
        other_search.c.params == t.searches.c.params,
        other_trial.c.config_digest == t.trials.c.config_digest,
        other_trial.c.status == "ok",
        ~other_version.c.digest.startswith(t.GATE_PREFIX),
    )
    had_passed = t.trials.c.overturned | passes.exists()
    # A trial that was adopted from a gate counts for the first job to hold a final of its search.
    first_final = sa.select(sa.func.min(t.winners.c.job_id)).join_from(t.winners, t.winner_times)
    first_final = first_final.where(t.winner_times.c.search_id == t.trials.c.search_id)
    by_gate = t.trials.c.job_id.in_(sa.select(t.jobs.c.id).where(t.jobs.c.command == gates.COMMAND))
    is_theirs = is_among(t.trials.c.job_id, jobs) | (by_gate & is_among(first_final.scalar_subquery(), jobs))
    return select_trials(connection, is_theirs, t.trials.c.status == "wrong", had_passed)


def device_seconds(connection: sa.Connection, tag: str) -> list[tuple[int, int, float]]:
    """The time spent on devices, as ``(job, version, seconds)``. Trials and finals have separate entries."""
    trial, winner = t.trials.c, t.winners.c
    trials = sa.select(trial.job_id, t.searches.c.version_id, sa.func.sum(trial.device_s))
    trials = trials.select_from(t.trials.join(t.searches).join(t.jobs)).group_by(trial.job_id, t.searches.c.version_id)
    finals = sa.select(winner.job_id, winner.version_id, sa.func.sum(winner.device_s))
    finals = finals.join_from(t.winners, t.jobs).group_by(winner.job_id, winner.version_id)
    return [
        (job, version, total_s)
        for query in (trials, finals)
        for job, version, total_s in connection.execute(query.where(t.jobs.c.tag == clean(tag)))
    ]


def targets_of_jobs(connection: sa.Connection, tag: str) -> list[tuple[int, datetime.datetime, Target]]:
    """Each target on which a job has held a final, with the job's id and start. The oldest comes first."""
    job = t.jobs.c
    tuning = sa.select(job.id).where(job.tag == clean(tag), job.command.in_(["tune", "sweep"]))
    visits = sa.select(t.winners.c.job_id, t.winners.c.version_id).where(t.winners.c.job_id.in_(tuning))
    visit = visits.distinct().subquery()
    joined = t.jobs.join(visit, visit.c.job_id == job.id).join(t.versions, t.versions.c.id == visit.c.version_id)
    query = sa.select(job.id, job.started_at, *TARGET_COLUMNS).distinct().select_from(joined.join(t.targets))
    rows = connection.execute(query.order_by(job.started_at, job.id, t.targets.c.toolchain))
    return [(row.id, row.started_at, target_of(row)) for row in rows]


def version_targets(connection: sa.Connection) -> dict[int, Target]:
    """The target of every version, by the version's id."""
    query = sa.select(t.versions.c.id.label("version"), t.targets).join_from(t.versions, t.targets)
    return {row.version: target_of(row) for row in connection.execute(query)}
