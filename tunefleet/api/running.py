"""Starts a job. It loads little, so that the workers import torch while this process imports the rest."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

from tunefleet.api.job_request import JobRequest as JobRequest
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.pools.factory import open_pool
from tunefleet.scheduler.progress import Watcher
from tunefleet.scheduler.state.events import Event
from tunefleet.starting_points.matching import StartingPoints
from tunefleet.workers.protocol import Setup
from tunefleet.workers.sources import Sources

if TYPE_CHECKING:
    from tunefleet.api.results import JobResult


def with_cluster(options: Options) -> Options:
    """Inside a Ray job, or wherever else ``RAY_ADDRESS`` is set, that cluster is the default."""
    return dataclasses.replace(options, ray=options.ray or os.environ.get("RAY_ADDRESS") or None)


def setup_for(sources: Sources, options: Options) -> Setup:
    return Setup(
        sources=sources,
        timeout_s=options.timeout,
        timer=options.timer,
        verbose=options.verbose,
        compile_timeout_s=options.compile_timeout or 0.0,
    )


def _pool_for(job: JobRequest, options: Options) -> tuple[Pool, list[Event]]:
    """The pool, and what has happened in it so far."""
    if job.head_start is not None:
        so_far = job.head_start.hand_over()
        if job.head_start.pool is not None:
            return job.head_start.pool, so_far
    return open_pool(setup_for(job.sources, options), options), []


def run(job: JobRequest, watcher: Watcher) -> JobResult:
    job = dataclasses.replace(job, options=with_cluster(job.options))
    offered = StartingPoints([*job.options.start_from, *job.start_from])
    pool, so_far = _pool_for(job, job.options)
    with pool:
        from tunefleet.api.conducting import conduct

        return conduct(job, pool, so_far, offered=offered, watcher=watcher)
