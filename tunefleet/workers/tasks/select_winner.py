"""Picks the winner of a final from its times."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tunefleet.model import Config, Timing, geomean

_SIGMAS = 2.5  # A lead must be this many standard errors to count.
_ALWAYS_A_TIE = 0.005  # A smaller lead is a tie, however steady the samples.
_NEVER_A_TIE = 0.05  # Among challengers a larger lead counts, however noisy the samples.


def choose(
    candidates: Sequence[Config],
    rounds: Sequence[Mapping[Config, Timing]],
    incumbent: Config | None,
    margin: float,
    elsewhere: Mapping[Config, Sequence[float]],
) -> Config:
    """The config with the least mean slowdown over the key's cases.

    The incumbent stays unless it is beaten by ``margin`` and beyond noise. Other ties go to the config whose text sorts
    first, so that repeated jobs agree.

    Args:
        rounds: the candidates' times on each case of this job.
        elsewhere: their slowdowns on the key's cases from earlier jobs.
    """

    def slowdown(config: Config) -> float:
        here = [timings[config].time_us / min(timings[c].time_us for c in candidates) for timings in rounds]
        return geomean([*here, *elsewhere.get(config, ())])

    def relative_noise(config: Config) -> float:
        return math.hypot(*(timings[config].noise_us / timings[config].time_us for timings in rounds)) / len(rounds)

    def beats(config: Config, other: Config, *, least_lead: float, sure_lead: float = math.inf) -> bool:
        noise = _SIGMAS * math.hypot(relative_noise(config), relative_noise(other))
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
