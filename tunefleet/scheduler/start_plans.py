"""Adds starting points to a study's plan: this job's, and those from outside the space that have won before."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from tunefleet.model import OUTSIDE_SPACE, Config, Target
from tunefleet.scheduler.state.starts import Start
from tunefleet.scheduler.state.study_plan import StudyPlan
from tunefleet.scheduler.store_view import StoreView
from tunefleet.search_spaces.fitting import Misfit, fit
from tunefleet.search_spaces.space import Space
from tunefleet.workers import protocol as p

# Gives a kernel's starting points from some of the job's paths.
FindStarts = Callable[[p.KernelInfo, Target, Space, Sequence[str]], Sequence[Start]]


def with_starts(plan: StudyPlan, starts: Sequence[Start], store: StoreView, target: Target) -> StudyPlan:
    starts = [_skipped(start, "it is banned") if plan.is_banned(start.config) else start for start in starts]
    configs = [*(start.config for start in starts), *_earlier_winners(plan, store, target)]
    outside_space = tuple(config for config in dict.fromkeys(configs) if not plan.admits(config))
    return dataclasses.replace(plan, starts=tuple(starts), outside_space=outside_space)


def held_back(plan: StudyPlan) -> StudyPlan:
    """Whatever is in a final may win it, and a starting point must not undo a rollback."""
    starts = tuple(_skipped(start, "a rollback holds this key's winner") for start in plan.starts)
    return dataclasses.replace(plan, starts=starts)


def _skipped(start: Start, reason: str) -> Start:
    return dataclasses.replace(start, why_skipped=reason)


def _earlier_winners(plan: StudyPlan, store: StoreView, target: Target) -> list[Config]:
    """They go on competing with no ``--start-from``, and after an edit, for as long as the kernel can take them."""
    kernel, key = plan.kernel_key.kernel, plan.kernel_key.key
    stored = (each for each in store.current_winners(kernel, key) if each.target.device == target.device)
    configs = (each.winner.config for each in stored if OUTSIDE_SPACE in each.winner.flags)
    return [config for config in configs if _fits_unchanged(config, plan.space)]


def _fits_unchanged(config: Config, space: Space) -> bool:
    try:
        return fit(config, space).config == config
    except Misfit:
        return False
