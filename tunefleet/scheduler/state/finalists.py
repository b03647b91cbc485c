"""Chooses the configs for a study's final, and reads the final's times."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence

from tunefleet.model import CaseTime, Config, geomean
from tunefleet.scheduler.state.case_search import CaseSearch, mean_time_us
from tunefleet.scheduler.state.study_plan import StudyMode, StudyPlan
from tunefleet.workers import protocol as p

_MOST_FINALISTS = 6  # for each timing method
_FRONT_RANKS = 3
# How many times slower than the best a finalist may be: in the front ranks, and behind them.
_MOST_SLOWDOWN = (1.15, 1.05)
_MOST_SLOWDOWN_ON_CPU = (2.0, 1.5)  # Wall-clock times are noisier.

_Candidates = list[tuple[float, Config]]  # each config with its slowdown against the best


def final_task(plan: StudyPlan, searches: Sequence[CaseSearch], excluded: Collection[Config]) -> p.Final | None:
    """The final to hold with the results so far. None if no config may win."""
    by_timer = _candidates_by_timer(plan, searches, excluded)
    eligible = {config for candidates in by_timer.values() for _, config in candidates}
    # The winner of an earlier version counts as the incumbent too, so that an upgrade swaps nothing on noise.
    incumbent = plan.previous if plan.previous in eligible else None
    finalists = [incumbent] if incumbent else []
    if plan.mode is StudyMode.SEARCH or not finalists:
        for timer, candidates in by_timer.items():
            finalists += [config for config in _fastest(candidates, timer) if config not in finalists]
    if not finalists:
        return None

    only_rechecks_winner = plan.mode is StudyMode.RECHECK and len(finalists) == 1
    alarms_us = {}
    if plan.history is not None:
        alarms_us = {each.case: plan.history.alarm_us(position) for position, each in enumerate(searches)}
    return p.Final(
        pinned_cases=tuple(each.pinned_case for each in searches),
        kernel_key=plan.kernel_key,
        finalists=tuple(finalists),
        incumbent=incumbent,
        margin=plan.margin,
        default=plan.default if plan.default in eligible else None,
        elsewhere={config: plan.elsewhere[config] for config in finalists if config in plan.elsewhere},
        peers=() if only_rechecks_winner else tuple(searches[0].known_good),
        alarms_us=alarms_us,
    )


def configs_of(task: p.Final) -> list[Config]:
    """Every config that a final times, each once."""
    configs = list(task.finalists)
    if task.default and task.default not in configs:
        configs.append(task.default)
    return configs


def _candidates_by_timer(
    plan: StudyPlan, searches: Sequence[CaseSearch], excluded: Collection[Config]
) -> dict[str | None, _Candidates]:
    """The configs that may win. Times from different timing methods are never ranked against each other."""
    by_timer: dict[str | None, _Candidates] = {}
    for config, result in searches[0].results.items():
        time_us = mean_time_us(searches, config)
        if time_us is None or config in excluded:
            continue
        own_slowdown = time_us / geomean(each.best_us or time_us for each in searches)
        # Each case of the key from an earlier job weighs as much as one of this job's.
        slowdown = geomean([own_slowdown] * len(searches) + list(plan.elsewhere.get(config, ())))
        by_timer.setdefault(result.timer, []).append((slowdown, config))
    return by_timer


def _fastest(candidates: _Candidates, timer: str | None) -> Iterator[Config]:
    leaders = heapq.nsmallest(_MOST_FINALISTS, candidates, key=lambda entry: (entry[0], entry[1].text))
    least_slowdown, _ = leaders[0]
    in_front, behind = _MOST_SLOWDOWN_ON_CPU if timer == "wall" else _MOST_SLOWDOWN
    for rank, (slowdown, config) in enumerate(leaders):
        allowed = in_front if rank < _FRONT_RANKS else behind
        if slowdown <= allowed * least_slowdown:
            yield config


def case_time(plan: StudyPlan, search_id: int, winner: Config, round_: p.Round) -> CaseTime:
    """The winner's time on one case, with the times in the same round that it can be compared with."""
    timing = round_.timings[winner]

    def comparable_us(config: Config | None) -> float | None:
        other = round_.timings.get(config) if config else None
        return other.time_us if other and other.timer == timing.timer else None

    return CaseTime(
        search=search_id,
        timing=timing,
        baseline_us=round_.baseline.time_us if round_.baseline else None,
        default_us=comparable_us(plan.default),
        previous_us=comparable_us(plan.previous) if plan.previous != winner else None,
        controls_us=round_.controls_us,
    )
