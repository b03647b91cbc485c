"""Works out from an operation's stored times what a sweep compares tonight's with."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from tunefleet import nights
from tunefleet.db.operations import StoredOperation
from tunefleet.model import Case, CaseTime, Search
from tunefleet.operations import OperationTime
from tunefleet.scheduler import history
from tunefleet.scheduler.state.regressions import ReferenceTime
from tunefleet.scheduler.store_view import StoreView


def reference_times(store: StoreView, searches: Sequence[Search], threshold: float) -> dict[Case, ReferenceTime]:
    """The time to beat for each of the searches' cases that has one. The searches are all on one target."""
    store.read_operations(searches)
    by_case = defaultdict(list)
    for search in searches:
        by_case[search.case].append(search)
    found = {case: _reference_time(store, of_case, threshold) for case, of_case in by_case.items()}
    return {case: reference for case, reference in found.items() if reference is not None}


def _reference_time(store: StoreView, searches: Sequence[Search], threshold: float) -> ReferenceTime | None:
    """``searches`` are one case's, one for each kernel and key that it calls."""
    now = searches[0]
    stored = history.finals_before(store.recent_operations(now), now.target)
    # To ban a winner or roll it back is to accept a slower operation.
    since_ban = itertools.takewhile(lambda each: not _has_banned_config(store, each), reversed(stored))
    comparable = [
        each for each in since_ban if (each.time.inputs, each.time.job_timer) == (now.basis.inputs, now.timer)
    ]
    if not comparable:
        return None
    times = [each.time for each in nights.to_compare(comparable)]
    of_nights = [CaseTime(search=0, timing=time.timing, controls_us=time.controls_us) for time in times]
    position, allowed_ratio = nights.usual_time(of_nights, threshold, has_changed=bool(_changes(times[0], searches)))
    then = times[position]
    return ReferenceTime(
        time=of_nights[position],
        card=then.card,
        allowed_ratio=allowed_ratio,
        changed=_changes(then, searches),
    )


def _has_banned_config(store: StoreView, stored: StoredOperation) -> bool:
    return any(store.bans(part.kernel)(stored.target, part.key, part.config) for part in stored.time.parts)


def _changes(then: OperationTime, searches: Sequence[Search]) -> dict[str, str]:
    """A sentence for each thing that differs."""
    changed = {}
    old = {part.kernel: part.fingerprint for part in then.parts}
    new = {search.kernel: search.fingerprint for search in searches}
    if kernels := [kernel for kernel in {**old, **new} if old.get(kernel) != new.get(kernel)]:
        changed["kernel"] = f"its kernels changed ({', '.join(kernels)})"
    changed |= history.toolchain_change(then.target, searches[0].target)
    # The function's fingerprint covers its kernels' code too, so it tells of the host code only if they are the same.
    if then.function != searches[0].basis.function and not kernels:
        changed["workload"] = "the code around its kernels changed"
    return changed
