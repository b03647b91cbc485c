"""Refuses a case whose search is meant to try every config, and never could."""

from __future__ import annotations

from tunefleet.scheduler.job_spec import SearchSettings
from tunefleet.workers import protocol as p

MOST_CONFIGS_TO_COVER = 10_000_000  # At 10 ms for each, they take more than a day.


def refusal(discovered: p.Discovered, settings: SearchSettings, *, has_budget: bool) -> p.WorkloadError | None:
    if not settings.tries_every_config:
        return None
    case = discovered.pinned_case.case
    for info in discovered.kernels:
        if info.is_drawn:
            problem = "its grid is too large to find all the configs that `where` allows"
        elif info.space.size > MOST_CONFIGS_TO_COVER and not has_budget:
            problem = f"its space has {info.space.size:,} configs, and the limit is {MOST_CONFIGS_TO_COVER:,}"
        else:
            continue
        return p.WorkloadError(
            case,
            f"{case}: the {settings.strategy} strategy can't try every config of {info.kernel_key.kernel}: {problem}. "
            "Give --trials, use the guided strategy, or make the space smaller.",
        )
    return None
