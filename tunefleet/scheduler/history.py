"""Works out from a key's stored finals what a sweep compares its new winner with."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tunefleet import wording
from tunefleet.db.operations import StoredOperation
from tunefleet.db.trials import SearchRow
from tunefleet.db.winners import StoredWinner
from tunefleet.model import CaseTime, Search, Target
from tunefleet.scheduler.state.regressions import History, ReferenceTime

FINALS_READ = 30  # for each key
_FINALS_COMPARED = 7  # The reference time is their median, so one lucky run raises no alarm and a slow drift does.
_ALLOWED_DEVIATIONS = 4.5  # times the median deviation of those finals, which comes to about three sigmas
# A shared CPU's speed moves by several percent from night to night, which a few nights are too few to show. So a time
# by the host's clock may rise by this many times its samples' spread, up to a limit that all but steady work reaches.
_ALLOWED_WALL_SPREADS = 20
_MOST_WALL_NOISE = 0.10
_CALM_CONTROL = 1.15  # times the control's time on the best of those nights
_OVERRIDES = ("ban", "rollback")  # the commands that put a winner in place with no final
_OVERRIDE_SLACK = 1.15  # Such a winner's time is a trial's, which can read this much faster than a final's.

Night = TypeVar("Night", StoredWinner, StoredOperation)  # what one job measured of a key, or of a whole operation


def finals_before(finals: Sequence[Night], target: Target) -> list[Night]:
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
        position, allowed_ratio = usual_time([time for time, _ in timed], threshold)
        time, final = timed[position]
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


def usual_time(nights: Sequence[CaseTime], threshold: float) -> tuple[int, float]:
    """The position of the median among some nights' times, and how many times as long a new one may take."""
    calm = _on_a_calm_cpu(nights)
    timings = [night.timing for night in calm]
    times_us = [timing.time_us for timing in timings]
    median_us = statistics.median_high(times_us)
    deviation = statistics.median_low(abs(time_us / median_us - 1) for time_us in times_us)
    wall_spread = max((each.spread_us / each.time_us for each in timings if each.timer == "wall"), default=0.0)
    wall_noise = min(_ALLOWED_WALL_SPREADS * wall_spread, _MOST_WALL_NOISE)
    median_night = calm[times_us.index(median_us)]
    return nights.index(median_night), 1 + max(threshold, _ALLOWED_DEVIATIONS * deviation, wall_noise)


def _on_a_calm_cpu(nights: Sequence[CaseTime]) -> Sequence[CaseTime]:
    """Without the nights on which the CPU was slow, which would hide a slowdown. Other devices' nights all count."""
    if not all(night.timing.timer == "wall" and night.controls_us for night in nights):
        return nights
    fastest_us = min(night.controls_us[0] for night in nights)
    return [night for night in nights if night.controls_us[0] <= _CALM_CONTROL * fastest_us]


def _reference_finals(finals: Sequence[StoredWinner]) -> list[StoredWinner]:
    """The finals that set the reference time, the newest first. They all have the same version and winner."""
    since_override = list(itertools.takewhile(lambda final: final.command not in _OVERRIDES, reversed(finals)))
    return nights_to_compare(since_override or [finals[-1]])


def nights_to_compare(candidates: list[Night]) -> list[Night]:
    """The latest few that ran the same thing on a sound device. In both lists the newest comes first."""
    # Only sweeps report regressions, so a job that was run by hand in between must not hide one.
    candidates = [final for final in candidates if final.command == "sweep"] or candidates
    candidates = [final for final in candidates if final.alarm != "slow_device"] or candidates
    newest = candidates[0]
    chosen = []
    for final in candidates[:_FINALS_COMPARED]:
        if final.what_ran != newest.what_ran:
            break
        chosen.append(final)
        if final.alarm == "regression":  # It has been reported, so the faster times before it no longer count.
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
    changed |= toolchain_change(then.target, now.target)
    if dataclasses.replace(then.basis, params=now.basis.params) != now.basis:
        changed["workload"] = "the workload's code, inputs or check changed"
    return changed


def toolchain_change(then: Target, now: Target) -> dict[str, str]:
    """Empty if the toolchains are the same."""
    tools = wording.toolchain_change(then.toolchain, now.toolchain)
    return {"toolchain": f"the toolchain changed ({tools})"} if tools else {}
