"""What finals and confirmations add to an interleaved round, so that one night can be compared with another."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from tunefleet.model import Timing
from tunefleet.workers.devices.base import Device
from tunefleet.workers.protocol import Round
from tunefleet.workers.timing.timers import Stopwatch

# In a round, the controls are numbered, and this is the baseline's name.
BASELINE = "baseline"

_PAUSES_S = (0.05, 0.2)  # before each repeat of a round that was slow, so that a brief disturbance can end
_MORE_PAUSES_S = (0.3, 0.6)  # before further repeats, by the host's clock and with samples that are not steady
_STEADY_SPREAD = 0.01  # as a share of the time


def control_watches(device: Device) -> dict[Any, Callable[[str], Stopwatch]]:
    return {number: functools.partial(_control_watch, device, run) for number, run in enumerate(device.controls())}


def _control_watch(device: Device, control: Callable[[], Any], timer: str) -> Stopwatch:
    """Ignores ``timer``: controls are compared across nights, so they are always timed in the same way."""
    return Stopwatch(device, control, None, "events")


def take_round(device: Device, take_times: Callable[[], Mapping[Any, Timing]]) -> Round:
    """A round during which the device was disturbed is taken once more."""
    for _ in range(2):
        disturbances = device.disturbances()
        timings = dict(take_times())
        disturbances += device.disturbances()
        if not disturbances:
            break
    controls_us = [timings.pop(name).time_us for name in list(timings) if isinstance(name, int)]
    baseline = timings.pop(BASELINE, None)
    return Round(timings, baseline, controls_us=tuple(controls_us), disturbances=tuple(dict.fromkeys(disturbances)))


def repeat_if_slow(first: Round, name: Any, *, alarm_us: float, again: Callable[[], Round]) -> Round:
    """What is slow enough to be a regression must be so in several rounds. Returns its best one."""
    rounds = [first]
    for pause_s in (*_PAUSES_S, *_MORE_PAUSES_S):
        timings = [each.timings[name] for each in rounds]
        if timings[-1].time_us <= alarm_us or (len(rounds) > len(_PAUSES_S) and all(map(_is_steady, timings))):
            break
        time.sleep(pause_s)
        rounds.append(again())
    best = min(rounds, key=lambda each: each.timings[name].time_us)
    # The device is no excuse if it ran at full speed in any of the rounds.
    controls_us = tuple(map(min, zip(*(each.controls_us for each in rounds), strict=True)))
    return dataclasses.replace(best, controls_us=controls_us)


def _is_steady(timing: Timing) -> bool:
    return timing.timer != "wall" or timing.spread_us <= _STEADY_SPREAD * timing.time_us
