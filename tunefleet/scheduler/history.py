"""Works out from a key's stored finals what a sweep compares its new winner with."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tunefleet import nights, wording
from tunefleet.db.operations import StoredOperation
from tunefleet.db.trials import SearchRow
from tunefleet.db.winners import StoredWinner
from tunefleet.model import Search, Target
from tunefleet.scheduler.state.regressions import History, ReferenceTime

FINALS_READ = 30  # for each key
_OVERRIDE_SLACK = 1.15  # A ban's or rollback's winner has a trial's time, which can read this much faster.

Night = TypeVar("Night", StoredWinner, StoredOperation)  # what one job measured of a key, or of a whole operation


def finals_before(finals: Sequence[Night], target: Target) -> list[Night]:
    """Those of a key's finals that a target follows on from: its device model's, or only its own if they are as recent.

    So an upgrade is compared with what it replaced once, and two toolchains side by side each with itself.
    """
    same_device = [final for final in finals if final.target.device == target.device]
    own = [final for final in same_device if final.target == target]
    return own if own and own[-1].job == same_device[-1].job else same_device


def last_finals(finals: Sequence[StoredWinner], search: Search) -> list[StoredWinner]:
    """Those of a key's finals that a search follows on from, the oldest first."""
    same_device = [final for final in finals if final.target.device == search.target.device]
    own = (each for each in same_device if (each.fingerprint, each.target) == (search.fingerprint, search.target))
    own_version = next((final.version for final in own), None)
    return finals_before(nights.without_experiments(same_device, own_version), search.target)


def history_of(
    finals: Sequence[StoredWinner],
    searches: Sequence[Search],
    *,
    rows: Mapping[int, SearchRow],
    last_winner_in_space: bool,
    threshold: float,
) -> History:
    """``finals`` come from ``last_finals``. ``rows`` has the key's stored searches, by id."""
    space_change = {} if last_winner_in_space else {"space": "the last winner has left the space"}
    recent = nights.to_compare(finals[::-1])
    reference_times = {}
    for search in searches:
        timed = [
            (time, final) for final in recent for time in final.winner.times if _comparable(rows[time.search], search)
        ]
        if not timed:
            continue
        times = [time for time, _ in timed]
        has_changed = bool(space_change or _changes(rows[times[0].search], search))
        position, allowed_ratio = nights.usual_time(times, threshold, has_changed=has_changed)
        time, final = timed[position]
        if final.command in nights.OVERRIDES:
            allowed_ratio *= _OVERRIDE_SLACK
        reference_times[search.case] = ReferenceTime(
            time=time,
            card=final.winner.card,
            allowed_ratio=allowed_ratio,
            changed=_changes(rows[time.search], search) | space_change,
        )

    last = finals[-1].winner
    last_rows = [rows[time.search] for time in last.times]
    then = next((row for row in last_rows if row.case.workload == searches[0].case.workload), last_rows[0])
    return History(
        config=last.config,
        time_us=finals[-1].time_us,
        changed=_changes(then, searches[0]) | space_change,
        reference_times=reference_times,
        threshold=threshold,
    )


def _comparable(then: SearchRow, now: Search) -> bool:
    """Other inputs or another timer give another time, and that is no regression."""
    return (
        then.case.workload == now.case.workload
        and then.basis.params == now.basis.params
        and then.basis.inputs == now.basis.inputs
        and then.timer == now.timer
    )


def _changes(then: SearchRow, now: Search) -> dict[str, str]:
    """A sentence for each thing that differs."""
    changed = {}
    if then.fingerprint != now.fingerprint:
        changed["kernel"] = "the kernel changed"
    changed |= toolchain_change(then.target, now.target)
    before = dataclasses.replace(then.basis, params=now.basis.params)
    if "kernel" in changed:  # An operation's fingerprint covers its kernels, so it has changed with them.
        before = dataclasses.replace(before, function=now.basis.function)
    if before != now.basis:
        changed["workload"] = "the workload's code, inputs or check changed"
    return changed


def toolchain_change(then: Target, now: Target) -> dict[str, str]:
    """Empty if the toolchains are the same."""
    tools = wording.toolchain_change(then.toolchain, now.toolchain)
    return {"toolchain": f"the toolchain changed ({tools})"} if tools else {}
