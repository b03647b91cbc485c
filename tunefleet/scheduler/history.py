"""Works out from a key's stored finals what a sweep compares its new winner with."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Mapping, Sequence

from tunefleet.db.trials import SearchRow
from tunefleet.db.winners import StoredWinner
from tunefleet.model import Search, Target
from tunefleet.scheduler.state.regressions import History, ReferenceTime

FINALS_READ = 30  # for each key
_FINALS_COMPARED = 7  # The reference time is their median, so one lucky run raises no alarm and a slow drift does.
_ALLOWED_DEVIATIONS = 4.5  # times the median deviation of those finals, which comes to about three sigmas
_OVERRIDES = ("ban", "rollback")  # the commands that put a winner in place with no final
_OVERRIDE_SLACK = 1.15  # Such a winner's time is a trial's, which can read this much faster than a final's.


def finals_before(finals: Sequence[StoredWinner], target: Target) -> list[StoredWinner]:
    """Those of a key's finals that a target follows on from: its device model's, or only its own if they are as recent.

    So an upgrade is compared with what it replaced once, and two toolchains side by side each with itself.
    """
    same_device = [final for final in finals if final.target.device == target.device]
    own = [final for final in same_device if final.target == target]
    return own if own and own[-1].job == same_device[-1].job else same_device


def history_of(
    finals: Sequence[StoredWinner],
    searches: Sequence[Search],
    *,
    rows: Mapping[int, SearchRow],
    last_winner_in_space: bool,
    threshold: float,
) -> History:
    """``finals`` come from ``finals_before``, the oldest first. ``rows`` has the key's stored searches, by id."""
    space_change = {} if last_winner_in_space else {"space": "the last winner has left the space"}
    recent = _reference_finals(finals)
    reference_times = {}
    for search in searches:
        timed = [
            (time, final) for final in recent for time in final.winner.times if _comparable(rows[time.search], search)
        ]
        if not timed:
            continue
        times_us = [time.timing.time_us for time, _ in timed]
        median_us = statistics.median_high(times_us)
        time, final = timed[times_us.index(median_us)]
        deviation = statistics.median_low(abs(time_us / median_us - 1) for time_us in times_us)
        allowed_ratio = 1 + max(threshold, _ALLOWED_DEVIATIONS * deviation)
        if final.command in _OVERRIDES:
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
        changed=_changes(then, searches[0]) | space_change,
        reference_times=reference_times,
        threshold=threshold,
    )


def _reference_finals(finals: Sequence[StoredWinner]) -> list[StoredWinner]:
    """The finals that set the reference time, the newest first. They all have the same version and winner."""
    since_override = list(itertools.takewhile(lambda final: final.command not in _OVERRIDES, reversed(finals)))
    candidates = since_override or [finals[-1]]
    # Only sweeps report regressions, so a job that was run by hand in between must not hide one.
    candidates = [final for final in candidates if final.command == "sweep"] or candidates
    candidates = [final for final in candidates if final.winner.alarm != "slow_device"] or candidates
    newest = candidates[0]
    chosen = []
    for final in candidates[:_FINALS_COMPARED]:
        if (final.version, final.winner.config) != (newest.version, newest.winner.config):
            break
        chosen.append(final)
        if final.winner.alarm == "regression":  # It has been reported, so the faster times before it no longer count.
            break
    return chosen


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
    old, new = then.target.toolchain, now.target.toolchain
    tools = [
        f"{name} {old.get(name, 'none')} to {new.get(name, 'none')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    if tools:
        changed["toolchain"] = f"the toolchain changed ({', '.join(tools)})"
    if dataclasses.replace(then.basis, params=now.basis.params) != now.basis:
        changed["workload"] = "the workload's code, inputs or check changed"
    return changed
