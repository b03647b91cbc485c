"""How many samples to take: a race for each trial, and an interleaved round for finalists."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tunefleet.model import Timing
from tunefleet.workers.timing.timers import METHODS, Stopwatch, summarize

Name = TypeVar("Name")

_HOPELESS, _BEHIND = 3.0, 1.2  # times the best so far
_RACE_NOISE, _RACE_S = 0.01, 0.05
_ROUND_NOISE, _ROUND_S, _LONGEST_ROUND_S = 0.002, 0.05, 1.5
_MIN_LAPS, _MAX_LAPS = 4, 100


def race(watch: Stopwatch, best_us: float | None, tick: Callable[[], None]) -> Timing:
    """A few samples for every config, and more only near the best. No config is dropped on one sample."""
    samples: list[float] = []
    started, timer = time.perf_counter(), watch.timer
    for count in (2, 2, 4, 8, 8):
        tick()
        more = watch.sample(count)
        samples = samples + more if watch.timer == timer else more
        timer = watch.timer
        timing = summarize(samples, timer)
        if best_us is not None and min(samples) > best_us * (_HOPELESS if len(samples) < 4 else _BEHIND):
            break
        settled = len(samples) >= 8 and timing.noise_us < _RACE_NOISE * timing.time_us
        if settled or (len(samples) >= 4 and time.perf_counter() - started > _RACE_S):
            break
    return timing


def interleave(
    make: Mapping[Name, Callable[[str], Stopwatch]],
    timer: str,
    turn: Callable[[Name], Any],
    bystanders: tuple[Name, ...] = (),
) -> dict[Name, Timing]:
    """Times functions in turns, by one method, until the leaders' times are known to the noise target.

    ``bystanders`` are timed along with the others but have no say in the method or in when to stop.
    """
    watches = {}
    for name in make:
        turn(name)
        watches[name] = make[name](timer)
    rivals = [name for name in make if name not in bystanders]
    samples: dict[Name, list[float]] = {name: [] for name in make}
    order, turn_size = list(make), 1 if timer == "wall" else 3
    started = time.perf_counter()
    for lap in range(1, _MAX_LAPS + 1):
        for name in order:
            turn(name)
            before = watches[name].timer
            more = watches[name].sample(turn_size)
            samples[name] = samples[name] + more if watches[name].timer == before else more
        needed = max((watches[name].timer for name in rivals), key=METHODS.index)
        if needed != timer:
            return interleave(make, needed, turn, bystanders)
        order = order[1:] + order[:1]  # No function always follows the same one.
        if lap >= _MIN_LAPS:
            timings = [summarize(samples[name], timer) for name in rivals]
            best = min(timing.time_us for timing in timings)
            leaders = [timing for timing in timings if timing.time_us - 3 * timing.noise_us < 1.02 * best]
            noise = max(timing.noise_us for timing in leaders) / best
            close = len(leaders) > 1 and noise > 2.5 * _ROUND_NOISE
            patience_s = (
                _LONGEST_ROUND_S if timer == "wall" and close else _ROUND_S * (4 if close or timer == "wall" else 1)
            )
            if (lap * turn_size >= 12 and noise < _ROUND_NOISE) or time.perf_counter() - started > patience_s:
                break
    return {name: summarize(samples[name], watches[name].timer) for name in make}
