"""Finds the old findings that nothing shows any more."""

from __future__ import annotations

import json

import sqlalchemy as sa

from tunefleet.db import gates
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.pruning.plan import Plan


def add_findings(connection: sa.Connection, plan: Plan) -> None:
    """Adds them to the plan, which must have the gates' finals already.

    Regressions stay, since each job's are counted. So do all findings of the runs that a report may show, and of the
    gates whose verdicts may be repeated.
    """
    job, winner = t.jobs.c, t.winners.c
    of_gates = sa.select(winner.id, winner.job_id).join_from(t.winners, t.versions).where(t.is_gates_version)
    going = set(plan.reusable.winners)
    with_verdicts = {job_id for id, job_id in connection.execute(of_gates) if id not in going}
    latest_runs = {}
    old_jobs: set[int] = set()
    old_gates: set[int] = set()
    query = sa.select(job.id, job.tag, job.command, job.subject, job.options, job.updated_at)
    for row in connection.execute(query.order_by(job.id)):
        if row.command != gates.COMMAND:
            latest_runs[row.tag, row.command, row.subject, str(json.loads(row.options).get("arch"))] = row.id
        if row.updated_at < plan.cutoff:
            (old_gates if row.command == gates.COMMAND else old_jobs).add(row.id)

    def of_jobs(jobs: set[int]) -> list[int]:
        finding = t.findings.c
        ids = sa.select(finding.id).where(is_among(finding.job_id, jobs), finding.kind != "regression")
        return list(connection.scalars(ids))

    plan.history.findings += of_jobs(old_jobs - set(latest_runs.values()))
    if not plan.running_jobs:
        plan.reusable.findings += of_jobs(old_gates - with_verdicts)
