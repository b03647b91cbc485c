"""Which cases have been retired. A retirement is a row of ``jobs``, and so is the revival that undoes it."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import jobs
from tunefleet.db import tables as t
from tunefleet.db.conditions import may_have
from tunefleet.model import Case, Fields

RETIRE = "retire"
REVIVE = "revive"


@dataclass(frozen=True)
class Standing:
    """What last became of a case that has been retired at some time."""

    retired: bool
    since: datetime.datetime


def record(connection: sa.Connection, uid: str, command: str, cases: Iterable[Case]) -> int:
    """Retires or revives cases under every tag, and returns the job's id. A retry with its ``uid`` adds nothing."""
    listed = [[case.workload, case.params] for case in cases]
    subject = " ".join(dict.fromkeys(str(workload) for workload, _ in listed))
    job = jobs.begin(connection, uid=uid, command=command, subject=subject, tag="default", options={"cases": listed})
    jobs.update(connection, job, status="done")
    return job


def standings(connection: sa.Connection) -> dict[Case, Standing]:
    job = t.jobs.c
    query = sa.select(job.command, job.options, job.started_at).where(job.command.in_([RETIRE, REVIVE]))
    found = {}
    # By time and not by id, since a merged store numbers the other store's jobs last.
    for command, options, started_at in connection.execute(query.order_by(job.started_at, job.id)):
        for workload, params in json.loads(options)["cases"]:
            found[Case(workload, Fields(params))] = Standing(retired=command == RETIRE, since=started_at)
    return found


def retired(connection: sa.Connection) -> set[Case]:
    return {case for case, standing in standings(connection).items() if standing.retired}


def workloads(connection: sa.Connection) -> list[str]:
    """The addresses of those that have a search which is not a gate's."""
    query = sa.select(t.searches.c.workload).join_from(t.searches, t.versions).where(~t.is_gates_version)
    return list(connection.scalars(query.distinct()))


def stored(
    connection: sa.Connection, workload: str | None = None, wanted: Fields | None = None
) -> list[tuple[Case, Fields]]:
    """Every case with a search that is not a gate's, and its parameters as the workload's defaults completed them.

    They may be limited to one workload, and to those that ``may_have`` the wanted parameters.
    """
    search = t.searches.c
    query = sa.select(search.workload, search.given, search.params).distinct().join_from(t.searches, t.versions)
    query = query.where(~t.is_gates_version, may_have(wanted or {}, search.given, search.params))
    if workload is not None:
        query = query.where(search.workload == workload)
    rows = connection.execute(query.order_by(search.workload, search.given, search.params))
    return [(Case(workload, Fields.parse(given)), Fields.parse(params)) for workload, given, params in rows]


def last_job_options(connection: sa.Connection, search: int) -> dict[str, Any]:
    """Those of the last job to run a search. They say where it found its workload."""
    job = t.jobs.c
    # A gate's folder holds some pull request. Where a gate ran every trial, the job that held the final speaks.
    query = sa.select(job.options).where(job.command.in_(["tune", "sweep"])).order_by(job.started_at.desc()).limit(1)
    ran_trial = query.join_from(t.jobs, t.trials).where(t.trials.c.search_id == search)
    held_final = query.select_from(t.jobs.join(t.winners).join(t.winner_times))
    held_final = held_final.where(t.winner_times.c.search_id == search)
    return dict(json.loads(connection.scalar(ran_trial) or connection.scalar(held_final) or "{}"))
