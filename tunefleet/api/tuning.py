"""``tunefleet.tune``."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tunefleet.api import running
from tunefleet.api.recordings import RecordedCases, is_recording
from tunefleet.api.workloads import add_workload, make_case
from tunefleet.errors import BadInput
from tunefleet.model import MAX_CASES
from tunefleet.scheduler.job_spec import JobSpec, SearchSettings
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.progress import Watcher
from tunefleet.wording import shown_name
from tunefleet.workers import script_guard
from tunefleet.workers.sources import Sources

if TYPE_CHECKING:
    from tunefleet.api.results import JobResult
    from tunefleet.scheduler.head_start import HeadStart


def tune(
    workload: Any,
    cases: Iterable[Mapping[str, Any]] | None = None,
    *,
    store: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    watcher: Watcher | None = None,
    **options: Any,
) -> JobResult:
    """Tunes every kernel that a workload calls, on each case, and stores the trials and the winners.

    Args:
        workload: a ``@workload``, its name as on the command line, or the path of a recording.
        cases: a dict of the workload's parameters for each case. By default, one case with none.
        options: the flags of ``tunefleet tune``, with underscores: ``strategy``, ``budget``, ``trials`` and so on.

    A case that is broken or has no valid config raises nothing: it has an entry in the result's ``findings``.

    Raises:
        BadInput: an option is wrong, or the workload is so wrong that no case can be tuned.
        Unavailable: no requested device, or the cluster or the store, can be had.
    """
    script_guard.stop_if_importing()
    if is_recording(workload):
        if _as_list(cases) != [{}]:
            raise BadInput(f"{workload} is a recording, which has its own cases: give it no parameters")
        return tune_recording(workload, options, store=store, dry_run=dry_run, watcher=watcher or Watcher())
    checked = Options.of(**options)
    sources = Sources()
    address = add_workload(sources, workload)
    listed = _as_list(cases)
    if not 0 < len(listed) <= MAX_CASES:
        raise BadInput(f"a job takes 1 to {MAX_CASES:,} cases, not {len(listed):,}")
    unique = list(dict.fromkeys(make_case(address, params) for params in listed))
    job = running.JobRequest(
        command="tune",
        subject=shown_name(address),
        sources=sources,
        spec=JobSpec(unique),
        options=checked,
        store=store,
        dry_run=dry_run,
    )
    result = running.run(job, watcher or Watcher())

    def function() -> Any:
        """Imports the workload only if the user asks for a tuned function."""
        if not isinstance(workload, str):
            return workload.function
        sys.path += [path for path in sources.paths if path not in sys.path]
        return pkgutil.resolve_name(address).function

    return dataclasses.replace(result, cases=[dataclasses.replace(case, _function=function) for case in result.cases])


def tune_recording(
    path: str | os.PathLike[str],
    options: Mapping[str, Any],
    *,
    store: str | os.PathLike[str] | None,
    watcher: Watcher,
    dry_run: bool = False,
    head_start: HeadStart | None = None,
) -> JobResult:
    checked = running.with_cluster(Options.of(**options))
    sources = Sources() if head_start is None else head_start.sources
    recorded = RecordedCases()
    recorded.add(sources, path, most=checked.max_shapes, ray=checked.ray is not None)
    if not recorded.calls:
        from tunefleet.api.results import JobResult

        return JobResult(job=None, measured=0, reused=0, winners=[], findings=recorded.skipped)
    settings = {case: SearchSettings(checked.strategy, checked.trials, calls) for case, calls in recorded.calls.items()}
    # The program's own order finds what it has compiled, since a compiler's cache key can depend on that order.
    cases = list(recorded.calls) if checked.budget is None else recorded.by_time_at_stake()
    job = running.JobRequest(
        command="tune",
        subject=next(iter(sources.recordings)),
        sources=sources,
        spec=JobSpec(cases, settings, recorded.calls),
        options=checked,
        store=store,
        dry_run=dry_run,
        recorded=recorded,
        head_start=head_start,
    )
    return running.run(job, watcher)


def _as_list(cases: Iterable[Mapping[str, Any]] | None) -> list[Any]:
    if cases is None:
        return [{}]
    return [cases] if isinstance(cases, Mapping) else list(cases)
