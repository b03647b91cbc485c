"""A job to run, as ``tune`` or ``sweep`` has put it together."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunefleet.api.recordings import RecordedCases
from tunefleet.findings import Finding
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.workers.sources import Sources

if TYPE_CHECKING:
    from tunefleet.api.results import JobResult
    from tunefleet.scheduler.driver import JobOutcome
    from tunefleet.scheduler.head_start import HeadStart
    from tunefleet.scheduler.planner import Planner


@dataclass
class JobRequest:
    command: str
    subject: str  # what lists of jobs show it as: the name of its workload or sweep file
    sources: Sources
    spec: JobSpec
    options: Options
    store: str | os.PathLike[str] | None = None
    dry_run: bool = False
    started: float = field(default_factory=time.monotonic)  # The budget counts from here.
    extra_options: Mapping[str, Any] = field(default_factory=dict)  # stored with its options
    more_findings: Callable[[JobOutcome], Sequence[Finding]] = lambda outcome: ()
    recorded: RecordedCases = field(default_factory=RecordedCases)  # those of its cases that are from recordings
    head_start: HeadStart | None = None
    planner: Callable[..., Planner] | None = None  # in place of the usual one
    complete: Callable[[JobResult, JobOutcome], JobResult] = lambda result, outcome: result  # adds to its result
    start_from: Sequence[str] = ()  # the paths that only some of its cases start from
