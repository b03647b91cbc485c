"""Collects the findings for the "Needs attention" section at the top of a report."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

from tunefleet.db import findings, jobs, summaries
from tunefleet.db.regressions import Regression
from tunefleet.findings import Finding, by_urgency
from tunefleet.model import Key

# By command, how much older than the newest run another run may be and still be reported on.
_MAX_AGE = {"sweep": datetime.timedelta(days=8), "tune": datetime.timedelta(days=1)}


def latest_runs(listed: Sequence[jobs.Job]) -> list[jobs.Job]:
    """The latest run of each sweep file and each workload for each ``--arch``, unless it is too old to matter.

    ``listed`` must have the oldest job first.
    """
    runs = [job for job in listed if job.command in _MAX_AGE]
    latest = {(job.command, job.subject, str(job.options.get("arch"))): job for job in runs}
    starts = {job.id: datetime.datetime.fromisoformat(job.started_at) for job in latest.values()}
    newest = max(starts.values(), default=None)
    return [job for job in latest.values() if newest and newest - starts[job.id] <= _MAX_AGE[job.command]]


def gather(connection: Any, runs: Sequence[jobs.Job], still_open: Sequence[Regression]) -> list[Finding]:
    """The open regressions, these jobs' other findings, each config that turned wrong, and each unfinished job."""
    ids = [job.id for job in runs]
    found = [each.finding for each in reversed(still_open)]
    found += [finding for finding in findings.of_jobs(connection, ids) if finding.kind != "regression"]
    for trial in summaries.newly_wrong(connection, ids):
        message = f"{trial.config} had passed, and now gives: {trial.message.splitlines()[0]} (trial {trial.id})"
        found.append(
            Finding("newly_wrong", kernel=trial.kernel, key=trial.key, device=trial.target.device, message=message)
        )
    for job in runs:
        if job.status in jobs.RAN_TO_COMPLETION:
            continue
        state = "is still running" if job.status in jobs.UNENDED else f"did not finish: it was {job.status}"
        message = f"job {job.id}, {job.command} {job.subject} of {job.started_at}, {state}. {job.message}".strip()
        found.append(Finding("cut_off", kernel="", key=Key(), device="", message=message))
    return by_urgency(found)
