"""Decides what it means when a config of a recorded call disagrees with the kernel's first.

There is no reference to say which is right. So several configs are run, and sorted into groups that agree.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tunefleet.errors import NotTunable
from tunefleet.model import Config
from tunefleet.workers.accuracy.written import Difference
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.recorded_case import RecordedCase, Result

_MOST_CONFIGS = 12
_LEFT = "so the choice is left to the library"


@dataclass
class _Group:
    """Configs that agree. The survey adds to it."""

    result: Result  # of its first
    configs: list[Config]
    differences: list[Difference] = field(default_factory=list)  # from the kernel's first config


def spread_over(configs: Sequence[Config]) -> list[Config]:
    """An odd step does not fall into step with an axis of two values."""
    step = 1 if len(configs) <= _MOST_CONFIGS else math.ceil(len(configs) / _MOST_CONFIGS) | 1
    return list(configs[::step])


def require_trustworthy_first_config(
    context: Context, case: RecordedCase, configs: Sequence[Config], operation_for: Callable[[Config], Operation]
) -> None:
    """Returns if it is fair to call a config wrong for disagreeing with the first of ``configs``.

    Raises:
        NotTunable: the outputs depend on the config by design, or the first config is the odd one out.
    """
    own, *others = _groups(context, case, configs, operation_for)
    if not others:
        return
    largest = max(others, key=lambda group: len(group.configs))
    ran = sum(len(group.configs) for group in (own, *others))
    differences = [difference for group in others for difference in group.differences]
    by_design = NotTunable(f"{differences[0].name} differs from config to config, as scratch does, {_LEFT}")
    if all(difference.other_layout or difference.is_counter for difference in differences):
        raise by_design
    if len(largest.configs) > max(1, ran / 2):
        raise NotTunable(
            f"{len(largest.configs)} of {ran} configs agree with each other, and not with the kernel's own, "
            f"{own.configs[0]}, which may be wrong. Against it, {largest.configs[0]} gives: "
            f"{largest.differences[0].problem}. No winner is stored: give it a workload with a reference.",
            kind="suspect",
        )
    is_largest = len(own.configs) > len(largest.configs)
    if not is_largest and (len(others) > 1 or all(difference.same_totals for difference in differences)):
        raise by_design


def _groups(
    context: Context, case: RecordedCase, configs: Sequence[Config], operation_for: Callable[[Config], Operation]
) -> list[_Group]:
    """The first config's group comes first. A config that raises is in none."""
    first, *others = configs
    groups = [_Group(case.own_result(), [first])]
    for config in others:
        context.stage("validate")
        with contextlib.suppress(Exception), context.compiling_here():
            _add_to_group(case, groups, config, operation_for(config))
        if context.device_lost():
            raise SystemExit(f"the device was lost in running {config}, to compare it with {context.config}")
    return groups


def _add_to_group(case: RecordedCase, groups: list[_Group], config: Config, operation: Operation) -> None:
    from_first = case.differences(groups[0].result, operation)
    agreeing = groups[:1] if not from_first else (g for g in groups[1:] if not case.differences(g.result, operation))
    group = next(iter(agreeing), None)
    if group is None:
        groups.append(_Group(case.result_of(operation), [config], from_first))
    else:
        group.configs.append(config)
