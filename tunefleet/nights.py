"""Which of a key's or an operation's earlier times set the time to beat, to open a regression or close it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import Protocol, TypeVar

from tunefleet.model import CaseTime

OVERRIDES = ("ban", "rollback")  # the commands that put a winner in place with no final

_NIGHTS_COMPARED = 7  # The time to beat is their median, so one lucky run raises no alarm and a slow drift does.
_ALLOWED_DEVIATIONS = 4.5  # times the median deviation of those nights, which comes to about three sigmas
# A shared CPU's speed moves by several percent from night to night, which a few nights are too few to show. So a time
# by the host's clock may rise by this many times its samples' spread, up to a limit that all but steady work reaches.
_ALLOWED_WALL_SPREADS = 20
_MOST_WALL_NOISE = 0.10
_MOST_WALL_NOISE_IF_UNCHANGED = 0.15  # With no edit or upgrade to blame, noise is the likelier cause.
# A GPU kernel's time can differ by almost 2 µs from one process to the next, with steady samples in each. That is over
# the threshold for a short kernel, and a single night has no other to outvote it if it was lucky.
_ONE_NIGHTS_NOISE_US = 2.5
_MOST_ONE_NIGHTS_NOISE = 0.10
_CALM_CONTROL = 1.05  # times the control's time on the best of those nights


class Night(Protocol):
    """What one job measured of a key, or of a whole operation."""

    @property
    def command(self) -> str: ...

    @property
    def alarm(self) -> str: ...

    @property
    def what_ran(self) -> object:
        """Equal for nights of the same code, toolchain and winners."""


class Final(Night, Protocol):
    @property
    def version(self) -> object: ...


AnyNight = TypeVar("AnyNight", bound=Night)
AnyFinal = TypeVar("AnyFinal", bound=Final)


def without_experiments(finals: Sequence[AnyFinal], present_version: object = None) -> list[AnyFinal]:
    """A key's finals, the oldest first, without those that say nothing of the code that the sweeps follow.

    These are finals held by hand on other code, and the stand-ins that a ban gives to other versions. An override on an
    experiment counts once that is the ``present_version``.
    """
    kept: list[AnyFinal] = []
    last_swept = last_tuned = None
    for final in finals:
        if final.command == "sweep":
            last_swept = final.version
        if final.command in OVERRIDES:
            counts = not kept or final.version == kept[-1].version or final.version == last_tuned == present_version
        else:
            last_tuned = final.version
            counts = last_swept in (None, final.version)
        if counts:
            kept.append(final)
    return kept


def to_compare(nights: Sequence[AnyNight]) -> list[AnyNight]:
    """The latest few that ran the same thing on a sound device. In both lists the newest comes first."""
    candidates = list(itertools.takewhile(lambda night: night.command not in OVERRIDES, nights)) or [nights[0]]
    # Only sweeps report regressions, so a job that was run by hand in between must not hide one.
    candidates = [night for night in candidates if night.command == "sweep"] or candidates
    candidates = [night for night in candidates if night.alarm != "slow_device"] or candidates
    chosen = []
    for night in candidates[:_NIGHTS_COMPARED]:
        if night.what_ran != candidates[0].what_ran:
            break
        chosen.append(night)
        if night.alarm == "regression":  # It has been reported, so the faster times before it no longer count.
            break
    return chosen


def usual_time(nights: Sequence[CaseTime], threshold: float, *, has_changed: bool = True) -> tuple[int, float]:
    """The position of the median among some nights' times, and how many times as long a new one may take."""
    calm = _on_a_calm_cpu(nights)
    timings = [night.timing for night in calm]
    times_us = [timing.time_us for timing in timings]
    median_us = statistics.median_high(times_us)
    deviation = statistics.median_low(abs(time_us / median_us - 1) for time_us in times_us)
    wall_spread = max((each.spread_us / each.time_us for each in timings if each.timer == "wall"), default=0.0)
    wall_noise = min(
        _ALLOWED_WALL_SPREADS * wall_spread, _MOST_WALL_NOISE if has_changed else _MOST_WALL_NOISE_IF_UNCHANGED
    )
    allowed = max(threshold, _ALLOWED_DEVIATIONS * deviation, wall_noise)
    if len(timings) == 1 and timings[0].timer != "wall" and not has_changed:
        allowed = max(allowed, min(_ONE_NIGHTS_NOISE_US / median_us, _MOST_ONE_NIGHTS_NOISE))
    median_night = calm[times_us.index(median_us)]
    return nights.index(median_night), 1 + allowed


def _on_a_calm_cpu(nights: Sequence[CaseTime]) -> Sequence[CaseTime]:
    """Without the nights on which the CPU was slow, which would hide a slowdown. Other devices' nights all count."""
    if not all(night.timing.timer == "wall" and night.controls_us for night in nights):
        return nights
    fastest_us = min(night.controls_us[0] for night in nights)
    return [night for night in nights if night.controls_us[0] <= _CALM_CONTROL * fastest_us]
