"""Chooses the configs for a study's final, and reads the final's times."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence

from tunefleet.findings import Finding
from tunefleet.model import HELD, TIMED_AS_WHOLE, CaseTime, Config, Winner, geomean
from tunefleet.scheduler.state import regressions
from tunefleet.scheduler.state.case_search import CaseSearch, mean_over, mean_time_us, valid_configs
from tunefleet.scheduler.state.earlier_cases import EarlierCases
from tunefleet.scheduler.state.study_plan import StudyMode, StudyPlan
from tunefleet.search_spaces.space import edges
from tunefleet.workers import protocol as p

_MOST_FINALISTS = 6  # for each timing method
_FRONT_RANKS = 3
_REASONS_SHOWN = 3
# How many times slower than the best a finalist may be: in the front ranks, and behind them.
_MOST_SLOWDOWN = (1.15, 1.05)
_MOST_SLOWDOWN_ON_CPU = (2.0, 1.5)  # Wall-clock times are noisier.

_Candidates = list[tuple[float, Config]]  # each config with its slowdown against the best


def final_task(plan: StudyPlan, searches: Sequence[CaseSearch], is_out: Callable[[Config], bool]) -> p.Final | None:
    """The final to hold with the results so far. None if no config may win."""
    by_timer = _candidates_by_timer(plan, searches, is_out)
    eligible = {config for candidates in by_timer.values() for _, config in candidates}
    # The winner of an earlier version counts as the incumbent too, so that an upgrade swaps nothing on noise.
    incumbent = plan.previous if plan.previous in eligible else None
    finalists = [] if incumbent is None else [incumbent]
    if plan.mode is StudyMode.SEARCH or not finalists:
        for timer, candidates in by_timer.items():
            finalists += [config for config in _fastest(candidates, timer) if config not in finalists]
    finalists += [config for config in plan.start_configs if config in eligible and config not in finalists]
    if not finalists:
        return None
    pinned_case = searches[0].pinned_case
    is_part_of_operation = pinned_case.scope is p.Scope.CALLS and not pinned_case.is_one_call
    if plan.mode is StudyMode.SEARCH and plan.default is None and is_part_of_operation:
        # The whole operation must be no slower with the winner than with some config. The pin stands in for a default.
        pin = pinned_case.pins.get(plan.kernel_key)
        if pin is not None and pin in eligible and pin not in finalists:
            finalists.append(pin)

    only_rechecks_winner = plan.mode is StudyMode.RECHECK and len(finalists) == 1
    alarms_us = {}
    if plan.history is not None:
        alarms_us = {each.case: plan.history.retime_us(each.case) for each in searches}
    # The default may win any final that it is in, and must not undo a rollback.
    is_held = only_rechecks_winner and plan.incumbent is not None and plan.incumbent.signature == HELD
    calls = {each.case: each.calls for each in searches if each.calls is not None}
    return p.Final(
        pinned_cases=tuple(each.pinned_case for each in searches),
        kernel_key=plan.kernel_key,
        finalists=tuple(finalists),
        incumbent=incumbent,
        margin=plan.margin,
        default=plan.default if plan.default in eligible and not is_held else None,
        peers=() if only_rechecks_winner else tuple(searches[0].known_good),
        alarms_us=alarms_us,
        calls=calls if len(calls) == len(searches) else {},
    )


def configs_of(task: p.Final | None) -> list[Config]:
    return [] if task is None else task.configs


def _candidates_by_timer(
    plan: StudyPlan, searches: Sequence[CaseSearch], is_out: Callable[[Config], bool]
) -> dict[str | None, _Candidates]:
    """The configs that may win. Times from different timing methods are never ranked against each other."""
    by_timer: dict[str | None, _Candidates] = {}
    for config, result in searches[0].results.items():
        time_us = mean_time_us(searches, config)
        if time_us is None or is_out(config):
            continue
        own_slowdown = time_us / mean_over(searches, [each.best_us or time_us for each in searches])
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


def why_none_is_valid(searches: list[CaseSearch], earlier: EarlierCases, excluded: Mapping[Config, str]) -> str:
    """The message for a study that has no finalist. ``excluded`` has the reason against each config that is out."""
    times_us = valid_configs(searches)
    fastest = sorted(times_us, key=times_us.__getitem__)[:_REASONS_SHOWN]
    reasons = [earlier.objection(config) or excluded[config] for config in fastest]
    if not reasons:
        reasons = [each.describe_failure() for each in searches if each.best_us is None and each.results]
        if not reasons and len(searches) > 1 and searches[0].results:
            reasons = [f"none passes all of {', '.join(str(each.case) for each in searches)}"]
        reasons += excluded.values()
    if not reasons:
        return "no config is valid"
    return f"no config is valid: {'; '.join(reasons[:_REASONS_SHOWN])}"


def winner_of(
    plan: StudyPlan, searches: Sequence[CaseSearch], decided: p.Decided, *, signature: str | None
) -> tuple[Winner, Finding | None]:
    """A final's winner as it is stored, and the finding if it is slower than it used to be."""
    config = decided.winner
    assert config is not None
    alarm = None
    if plan.history is not None:
        alarm = regressions.worst_slowdown(plan.history, [each.search for each in searches], decided)
    rounds = zip(searches, decided.rounds, strict=True)
    times_others = any(each.pinned_case.times_other_kernels for each in searches)
    winner = Winner(
        config=config,
        times=tuple(_case_time(plan, each.id, config, round_) for each, round_ in rounds),
        verified=all(each.search.basis.verified for each in searches),
        flags=(*decided.flags, TIMED_AS_WHOLE) if times_others else decided.flags,
        signature=signature,
        edges=edges(plan.space, config),
        card=decided.card,
        device_s=decided.device_s,
        alarm=alarm.kind if alarm else "",
    )
    return winner, alarm


def _case_time(plan: StudyPlan, search_id: int, winner: Config, round_: p.Round) -> CaseTime:
    """The winner's time on one case, with the times in the same round that it can be compared with."""
    timing = round_.timings[winner]

    def comparable_us(config: Config | None) -> float | None:
        other = None if config is None else round_.timings.get(config)
        return other.time_us if other and other.timer == timing.timer else None

    others = {config: other for config, other in round_.timings.items() if config != winner and comparable_us(config)}
    return CaseTime(
        search=search_id,
        timing=timing,
        baseline_us=round_.baseline.time_us if round_.baseline else None,
        default_us=comparable_us(plan.default),
        previous_us=comparable_us(plan.previous) if plan.previous != winner else None,
        controls_us=round_.controls_us,
        runners_up=tuple(others.items()) if others.keys() - {plan.default} else (),
    )
