"""Finds the cases that other jobs have brought to a key, which the key's winner must pass too.

A case is *live* if some config has passed it, with any version of its code and the kernel's, and it is not retired.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefleet.db.trials import SearchRow
from tunefleet.errors import BadInput
from tunefleet.model import Case, Config, Search, Status
from tunefleet.recording import contents
from tunefleet.scheduler.state.earlier_cases import UnrunnableCase
from tunefleet.scheduler.store_view import StoreView
from tunefleet.workers.replay import shipping
from tunefleet.workers.sources import Sources


@dataclass(frozen=True)
class LiveCase:
    """A live case at one key, with its stored searches on one device model."""

    case: Case
    rows: Sequence[SearchRow]  # the newest first
    last_passed: SearchRow  # the newest on which a config has passed


def is_own(row: SearchRow, searches: Sequence[Search]) -> bool:
    """Whether a stored search is of one of a job's cases, perhaps with other code or with its defaults spelt out."""
    return any(
        row.case == each.case
        or row.basis == each.basis
        or (row.case.workload, row.basis.params) == (each.case.workload, each.basis.params)
        for each in searches
    )


def other_live_cases(store: StoreView, searches: Sequence[Search]) -> list[LiveCase]:
    """``searches`` are a job's own at one key. The case that was added last comes first."""
    device = searches[0].target.device
    rows_by_case: dict[Case, list[SearchRow]] = {}
    for row in reversed(store.searches_at(searches[0])):
        if row.target.device == device and not is_own(row, searches) and not store.is_retired(row.case):
            rows_by_case.setdefault(row.case, []).append(row)
    live = []
    for case, rows in rows_by_case.items():
        last_passed = next((row for row in rows if store.passes(row.id)), None)
        if last_passed is not None:
            live.append(LiveCase(case, rows, last_passed))
    return live


def former_passes(store: StoreView, search: Search) -> list[Config]:
    """What passed one of a job's own cases when anything last did, with any version of the code. The fastest first."""
    for row in reversed(store.searches_at(search)):
        if row.target.device == search.target.device and is_own(row, [search]) and (passes := store.passes(row.id)):
            return passes
    return []


def has_passed(store: StoreView, config: Config, live: LiveCase, search: Search) -> bool:
    """Whether a config passed the case when that was last run with the version of the kernel that ``search`` has."""
    row = next((row for row in live.rows if _same_version(row, search)), None)
    result = None if row is None else store.cached_results(row.id).get(config)
    return result is not None and result.status is Status.OK


def unrunnable(store: StoreView, live: LiveCase, search: Search, reason: str) -> UnrunnableCase:
    """The case with each config's latest result: on the kernel's present version, or if none passed there, on any."""
    sound = [row for row in reversed(live.rows) if store.passes(row.id)]
    current = [row for row in sound if _same_version(row, search)]
    passed = {
        config: result.status is Status.OK
        for row in current or sound
        for config, result in store.cached_results(row.id).items()
    }
    return UnrunnableCase(live.case, live.last_passed.basis.params, reason, passed, outdated=not current)


def _same_version(row: SearchRow, search: Search) -> bool:
    return (row.fingerprint, row.target) == (search.fingerprint, search.target)


def sources_for(case: Case, job_options: Mapping[str, Any], own: Sources, *, to_other_hosts: bool) -> Sources:
    """The present source of another job's workload, or its recording. ``job_options`` say where that job had it.

    It starts from this job's ``own`` copy, so that both workloads run the very same kernel.
    """
    sources = Sources(files=dict(own.files), preload=list(own.preload))
    with contextlib.suppress(BadInput):  # The worker then fails to load it, and says why.
        if not shipping.is_recorded(case.workload):
            paths = filter(os.path.isdir, job_options.get("paths", []))
            sources.add(case.workload.partition(":")[0], [*paths, *own.paths])
            return sources
        name, _ = shipping.split_address(case.workload)
        folder = contents.open_folder(Path(job_options.get("recordings", {}).get(name, name)))
        shipping.ship(sources, name, folder, to_other_hosts=to_other_hosts)
    return sources
