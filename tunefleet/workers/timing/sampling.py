"""How many samples to take: ``race`` times one trial, and ``interleave`` times the finalists against each other.

"Noise" is the uncertainty of a median, ``Timing.noise_us``. The targets for it are shares of the time.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tunefleet.model import Timing
from tunefleet.workers.timing.timers import METHODS, Stopwatch, summarize

Name = TypeVar("Name")

# One trial
_TRIAL_BATCHES = (2, 2, 4, 8, 8)  # the samples to take before each decision whether to go on
_FEW_SAMPLES = 4
# A trial stops when even its fastest sample is this many times the best config's time.
_SLOWDOWN_TO_STOP_ON_FEW = 3.0
_SLOWDOWN_TO_STOP = 1.2
_TRIAL_NOISE_TARGET = 0.01
_TRIAL_SAMPLES_TO_TRUST_NOISE = 8
_TRIAL_LIMIT_S = 0.05

# An interleaved round. In each pass, every function has one turn.
_MIN_PASSES = 4
_MAX_PASSES = 100
_SAMPLES_PER_TURN = 3  # or one, by the host's clock
_ROUND_NOISE_TARGET = 0.002
_ROUND_SAMPLES_TO_TRUST_NOISE = 12
# A function may still be the fastest if, less this many times its noise, it is within this factor of the best.
_NOISE_ALLOWANCE = 3
_CONTENDER_SLOWDOWN = 1.02
_UNDECIDED_NOISE = 2.5 * _ROUND_NOISE_TARGET  # With more noise than this, several such functions can't be told apart.
_ROUND_LIMIT_S = 0.05
_LONGER_ROUND_LIMIT_S = 4 * _ROUND_LIMIT_S  # if it is undecided, or timed by the host's clock, which is noisier
_LONGEST_ROUND_LIMIT_S = 1.5  # if both


def _add_samples(watch: Stopwatch, samples: list[float], count: int) -> None:
    """If the stopwatch has to change its method, the new samples replace the earlier ones."""
    timer = watch.timer
    more = watch.sample(count)
    if watch.timer != timer:
        samples.clear()
    samples.extend(more)


def race(watch: Stopwatch, best_us: float | None, tick: Callable[[], None]) -> Timing:
    """Times one config: a few samples, and more only if it is near ``best_us``. None is judged on one sample.

    ``tick`` is called before each batch of samples, to show that the trial has not hung.
    """
    samples: list[float] = []
    started = time.perf_counter()
    for count in _TRIAL_BATCHES:
        tick()
        _add_samples(watch, samples, count)
        timing = summarize(samples, watch.timer)
        has_few = len(samples) < _FEW_SAMPLES
        slowdown_to_stop = _SLOWDOWN_TO_STOP_ON_FEW if has_few else _SLOWDOWN_TO_STOP
        if best_us is not None and min(samples) > best_us * slowdown_to_stop:
            break
        if len(samples) >= _TRIAL_SAMPLES_TO_TRUST_NOISE and timing.noise_us < _TRIAL_NOISE_TARGET * timing.time_us:
            break
        if not has_few and time.perf_counter() - started > _TRIAL_LIMIT_S:
            break
    return timing


def interleave(
    make: Mapping[Name, Callable[[str], Stopwatch]],
    timer: str,
    turn: Callable[[Name], Any],
    bystanders: tuple[Name, ...] = (),
) -> dict[Name, Timing]:
    """Times functions in turns, so that a drift in the device's speed affects them all alike.

    It goes on until the times of those that may be the fastest are known to the noise target, or time runs out.

    Args:
        make: for each function, what makes its stopwatch for a given method.
        timer: the method to try. If any function needs a later one, the round starts again with that.
        turn: is called with a function's name before that function runs.
        bystanders: are timed along with the others, but affect neither the method nor when to stop.
    """
    watches = {}
    for name in make:
        turn(name)
        watches[name] = make[name](timer)
    compared = [name for name in make if name not in bystanders]
    samples: dict[Name, list[float]] = {name: [] for name in make}
    order = list(make)
    samples_per_turn = 1 if timer == "wall" else _SAMPLES_PER_TURN
    started = time.perf_counter()
    for passes in range(1, _MAX_PASSES + 1):
        for name in order:
            turn(name)
            _add_samples(watches[name], samples[name], samples_per_turn)
        needed = max((watches[name].timer for name in compared), key=METHODS.index)
        if needed != timer:
            return interleave(make, timer=needed, turn=turn, bystanders=bystanders)
        order = order[1:] + order[:1]  # Each pass starts with another function.
        if passes >= _MIN_PASSES:
            noise, undecided = _noise_among_fastest([summarize(samples[name], timer) for name in compared])
            if passes * samples_per_turn >= _ROUND_SAMPLES_TO_TRUST_NOISE and noise < _ROUND_NOISE_TARGET:
                break
            if time.perf_counter() - started > _round_limit_s(timer, undecided):
                break
    return {name: summarize(samples[name], watches[name].timer) for name in make}


def _noise_among_fastest(timings: Sequence[Timing]) -> tuple[float, bool]:
    """The largest relative noise of the functions that may be the fastest, and whether it hides which one is."""
    best_us = min(timing.time_us for timing in timings)
    contenders = [
        timing
        for timing in timings
        if timing.time_us - _NOISE_ALLOWANCE * timing.noise_us < _CONTENDER_SLOWDOWN * best_us
    ]
    noise = max(timing.noise_us for timing in contenders) / best_us
    return noise, len(contenders) > 1 and noise > _UNDECIDED_NOISE


def _round_limit_s(timer: str, undecided: bool) -> float:
    if undecided and timer == "wall":
        return _LONGEST_ROUND_LIMIT_S
    if undecided or timer == "wall":
        return _LONGER_ROUND_LIMIT_S
    return _ROUND_LIMIT_S
