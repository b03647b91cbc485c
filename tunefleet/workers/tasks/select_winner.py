"""Picks the winner of a final from its times."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tunefleet.model import Config, Timing, geomean

_TIE = 0.005  # Closer than this is a tie, however steady the samples.
_WIDEST_TIE = 0.05
_SIGMAS = 2.5


def choose(
    candidates: Sequence[Config],
    rounds: Sequence[Mapping[Config, Timing]],
    incumbent: Config | None,
    margin: float,
    elsewhere: Mapping[Config, Sequence[float]],
) -> Config:
    """The least mean slowdown over the key's cases. Near ties go to the incumbent, and otherwise to the least text."""

    def slowdown(config: Config) -> float:
        here = [timings[config].time_us / min(timings[c].time_us for c in candidates) for timings in rounds]
        return geomean([*here, *elsewhere.get(config, ())])

    def noise(config: Config) -> float:
        return math.hypot(*(timings[config].noise_us / timings[config].time_us for timings in rounds)) / len(rounds)

    def beats(config: Config, other: Config, least: float, widest: float = math.inf) -> bool:
        band = max(least, min(_SIGMAS * math.hypot(noise(config), noise(other)), widest))
        return slowdown(other) > slowdown(config) * (1 + band)

    left = list(candidates)
    if incumbent is not None and incumbent in candidates:
        left = [config for config in candidates if beats(config, incumbent, margin)] or [incumbent]
    best = min(left, key=slowdown)
    return min((c for c in left if not beats(best, c, _TIE, _WIDEST_TIE)), key=lambda config: config.text)
