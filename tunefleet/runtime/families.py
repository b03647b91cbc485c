"""Sorts many keys into families, and places them.

The first call with an untuned shape waits for this. It gives what ``key_family`` and ``key_position`` give for each
key, but works on one field of all the keys at a time, which is several times as fast.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tunefleet.model import Key, is_size, key_family, log_scale
from tunefleet.runtime.nearest import Point


class Family(NamedTuple):
    keys: list[Key]  # by position, and then by text
    positions: list[Point]


def sorted_families(keys: Iterable[Key]) -> list[Family]:
    by_names: dict[Any, list[Key]] = collections.defaultdict(list)
    for key in keys:
        by_names[tuple(key)].append(key)
    families: dict[Any, list[Key]] = collections.defaultdict(list)
    for alike in by_names.values():
        for group in _by_options(alike):
            families[key_family(group[0])] += group
    return [_in_order(families[family]) for family in sorted(families)]


def _column(keys: Sequence[Key], name: str) -> list[Any]:
    return list(map(operator.itemgetter(name), keys))


def _by_options(keys: list[Key]) -> Iterable[list[Key]]:
    """Groups keys that have the same fields by the values of those that are not sizes."""
    labels: list[list[Any]] = []
    for name in keys[0]:
        values = _column(keys, name)
        kinds = set(map(type, values))
        if kinds == {str}:
            labels.append(values)
        elif not kinds <= {int, float}:
            labels.append([None if is_size(value) else repr(value) for value in values])
    groups: dict[Any, list[Key]] = collections.defaultdict(list)
    for options, key in zip(zip(itertools.repeat(None), *labels, strict=False), keys, strict=False):
        groups[options].append(key)
    return groups.values()


def _in_order(family: list[Key]) -> Family:
    keys = sorted(family, key=operator.attrgetter("text"))
    scale = functools.cache(log_scale)
    columns = [map(scale, _column(keys, name)) for name in sorted(keys[0]) if is_size(keys[0][name])]
    positions = list(zip(*columns, strict=True)) if columns else [()] * len(keys)
    order = sorted(range(len(keys)), key=positions.__getitem__)
    return Family([keys[index] for index in order], [positions[index] for index in order])
