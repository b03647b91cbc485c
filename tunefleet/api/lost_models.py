"""Finds the device models that a sweep had on recent nights and has lost."""

from __future__ import annotations

import datetime
import socket
from collections.abc import Collection, Iterable, Sequence

from tunefleet.db.jobs import Job
from tunefleet.findings import Finding
from tunefleet.model import Key, Target

MODELS_OPTION = "models"  # of a job: the accelerators' models that it had
ON_CLUSTER_OPTION = "on_cluster"
_REMEMBERED = datetime.timedelta(days=7)  # before the last run. A model that is gone for good is then forgotten.


def models_of(targets: Iterable[Target]) -> list[str]:
    return sorted({target.device for target in targets if target.arch != "cpu"})


def findings_of(earlier: Sequence[Job], models: Collection[str], *, on_cluster: bool) -> list[Finding]:
    """``earlier`` are the sweep's runs, oldest first. One that ran on another host, with no cluster, does not count."""
    alike = [
        job
        for job in earlier
        if job.options.get(ON_CLUSTER_OPTION) == on_cluster and (on_cluster or job.host == socket.gethostname())
    ]
    last_had = {
        model: job
        for job in alike
        if _start_of(alike[-1]) - _start_of(job) < _REMEMBERED
        for model in job.options.get(MODELS_OPTION, ())
    }
    return [
        Finding(
            "unavailable",
            kernel="",
            key=Key(),
            device=model,
            message=f"no {model} was found, though job {job.id} had one on {_start_of(job):%Y-%m-%d}",
        )
        for model, job in last_had.items()
        if model not in models
    ]


def _start_of(job: Job) -> datetime.datetime:
    return datetime.datetime.fromisoformat(job.started_at)
