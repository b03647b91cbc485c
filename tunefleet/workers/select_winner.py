"""Picks the winner of a final from its times."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tunefleet.model import Config, Timing, geomean
from tunefleet.workers.protocol import Final

_SIGMAS = 2.5  # A lead must be this many standard errors to count.
_ALWAYS_A_TIE = 0.005  # A smaller lead is a tie, however steady the samples.
_NEVER_A_TIE = 0.05  # Among challengers a larger lead counts, however noisy the samples.
_LEAST_HARM = 0.02  # An operation that is slower by less than this is not slower.


def _relative_noise(name: Any, rounds: Sequence[Mapping[Any, Timing]]) -> float:
    return math.hypot(*(timings[name].noise_us / timings[name].time_us for timings in rounds)) / len(rounds)


def clearly_slower(name: Any, other: Any, rounds: Sequence[Mapping[Any, Timing]]) -> bool:
    """Whether one of the things timed in these rounds is slower than another on average, and beyond noise."""
    noise = _SIGMAS * math.hypot(_relative_noise(name, rounds), _relative_noise(other, rounds))
    return geomean(timings[name].time_us / timings[other].time_us for timings in rounds) > 1 + max(_LEAST_HARM, noise)


def choose_for(task: Final, candidates: Sequence[Config], rounds: Sequence[Mapping[Config, Timing]]) -> Config:
    calls = [task.calls[each.case] for each in task.pinned_cases] if task.calls else []
    return choose(candidates, rounds, task.incumbent, task.margin, task.elsewhere, calls)


def choose(
    candidates: Sequence[Config],
    rounds: Sequence[Mapping[Config, Timing]],
    incumbent: Config | None,
    margin: float,
    elsewhere: Mapping[Config, Sequence[float]],
    calls: Sequence[float] = (),
) -> Config:
    """The config with the least mean slowdown over the key's cases.

    The incumbent stays unless it is beaten by ``margin`` and beyond noise. Other ties go to the config whose text sorts
    first, so that repeated jobs agree.

    Args:
        rounds: the candidates' times on each case of this job.
        elsewhere: their slowdowns on the key's cases from earlier jobs.
        calls: how often a program has made each case's call. If that is known, what counts is the time of them all.
    """

    def total_us(config: Config) -> float:
        return sum(count * timings[config].time_us for count, timings in zip(calls, rounds, strict=True))

    def slowdown(config: Config) -> float:
        if calls:
            here = [total_us(config) / min(map(total_us, candidates))] * len(rounds)
        else:
            here = [timings[config].time_us / min(timings[c].time_us for c in candidates) for timings in rounds]
        return geomean([*here, *elsewhere.get(config, ())])

    def beats(config: Config, other: Config, *, least_lead: float, sure_lead: float = math.inf) -> bool:
        noise = _SIGMAS * math.hypot(_relative_noise(config, rounds), _relative_noise(other, rounds))
        needed_lead = max(least_lead, min(noise, sure_lead))
        return slowdown(other) > slowdown(config) * (1 + needed_lead)

    contenders = list(candidates)
    if incumbent is not None and incumbent in candidates:
        contenders = [config for config in candidates if beats(config, incumbent, least_lead=margin)]
        if not contenders:
            return incumbent
    best = min(contenders, key=slowdown)
    tied = [c for c in contenders if not beats(best, c, least_lead=_ALWAYS_A_TIE, sure_lead=_NEVER_A_TIE)]
    return min(tied, key=lambda config: config.text)
