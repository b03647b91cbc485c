"""What a report puts first."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

from tunefleet.db import findings, jobs, summaries
from tunefleet.findings import Finding, by_urgency
from tunefleet.model import Key

# How far behind the store's last job the latest run of a command may be, and still count.
_FRESH = {"sweep": datetime.timedelta(days=8), "tune": datetime.timedelta(days=1)}


def latest_runs(listed: Sequence[jobs.Job]) -> list[jobs.Job]:
    """The latest run of each sweep file and each workload, unless that is long ago."""
    runs = [job for job in listed if job.command in _FRESH]
    latest = {(job.command, job.subject, str(job.options.get("arch"))): job for job in runs}
    starts = {job.id: datetime.datetime.fromisoformat(job.started_at) for job in latest.values()}
    newest = max(starts.values(), default=None)
    return [job for job in latest.values() if newest and newest - starts[job.id] <= _FRESH[job.command]]


def gather(connection: Any, runs: Sequence[jobs.Job]) -> list[Finding]:
    ids = [job.id for job in runs]
    found = findings.of_jobs(connection, ids)
    for trial in summaries.newly_wrong(connection, ids):
        message = f"{trial.config} had passed, and now gives: {trial.message.splitlines()[0]} (trial {trial.id})"
        found.append(Finding("newly_wrong", trial.kernel, trial.key, trial.target.device, message))
    for job in (job for job in runs if job.status not in jobs.ENDED):
        state = "is still running" if job.status == "running" else f"did not finish: it was {job.status}"
        message = f"job {job.id}, {job.command} {job.subject} of {job.started_at}, {state}. {job.message}".strip()
        found.append(Finding("cut_off", "", Key(), "", message))
    return by_urgency(found)
