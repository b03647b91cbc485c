"""What a search's trials say of each parameter: how much it matters, and whether a wider range might pay."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.model import Config, Record, canonical, is_size

_WORTH_FOLLOWING = 1.02  # Of two values, the better counts as an edge if the other is this many times slower.


@dataclass(frozen=True)
class Value(Record):
    value: Any
    time_us: float | None  # of the fastest trial that had it; None if all have failed


@dataclass(frozen=True)
class Parameter(Record):
    """One parameter of a winner."""

    name: str
    value: Any
    slowdown: float | None  # the best time with any other value, over the best with this one
    values: list[Value]  # those that were tried
    edge: str | None  # "largest" or "smallest", if the winner's value is that in the space
    add: Any  # the next value past that edge


def _next_value(name: str, sizes: Sequence[Any], edge: str) -> Any:
    """Powers of two are doubled or halved. Anything else, and a number of stages, goes on by its last step."""
    inner, outer = sizes[-2:] if edge == "largest" else sizes[1::-1]
    are_powers_of_two = all(type(size) is int and size > 0 and size.bit_count() == 1 for size in sizes)
    if are_powers_of_two and "stage" not in name.lower():
        return outer * 2 if edge == "largest" else outer // 2 or None
    value = outer + (outer - inner)
    return value if value > 0 else 1 if type(outer) is int and outer > 1 else None


def _edge(setting: str, edges: Sequence[str], slowdown: float | None) -> str | None:
    """Which end of its space a setting such as ``BM=256`` is at."""
    is_worth_following = slowdown is not None and slowdown > _WORTH_FOLLOWING
    for end, end_of_two in (("largest", "larger"), ("smallest", "smaller")):
        if f"{setting} ({end})" in edges or (is_worth_following and f"{setting} ({end_of_two})" in edges):
            return end
    return None


def _parameter(name: str, winner: Config, times_us: Mapping[Config, float | None], edges: Sequence[str]) -> Parameter:
    values: dict[str, Value] = {}  # by their texts
    for config in sorted(times_us, key=lambda config: (times_us[config] is None, times_us[config])):
        values.setdefault(canonical(config.get(name)), Value(config.get(name), times_us[config]))
    own = values.get(canonical(winner[name]))
    others_us = [each.time_us for each in values.values() if each is not own and each.time_us]
    slowdown = min(others_us) / own.time_us if own and own.time_us and others_us else None
    sizes = sorted(each.value for each in values.values() if is_size(each.value))
    edge = _edge(f"{name}={winner[name]}", edges, slowdown)
    add = _next_value(name, sizes, edge) if edge and len(sizes) > 1 else None
    in_order = sorted(values.values(), key=lambda each: (0, each.value) if is_size(each.value) else (1, 0))
    return Parameter(name, winner[name], slowdown, in_order, edge, add)


def parameters_of(winner: Config, times_us: Mapping[Config, float | None], edges: Sequence[str]) -> list[Parameter]:
    """Those that were varied, the most important first. ``edges`` are as a stored winner has them."""
    found = (_parameter(name, winner, times_us, edges) for name in winner)
    varied = itertools.filterfalse(lambda each: len(each.values) < 2 and each.edge is None, found)
    return sorted(varied, key=lambda each: -(each.slowdown or 0))
