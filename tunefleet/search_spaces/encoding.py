"""Turns configs into points, so that configs which are likely to be about as fast lie close together.

A parameter has up to three features, and the model learns how much each matters:

- its magnitude, which is its logarithm, for effects that grow smoothly;
- whether it is unusual, which means over 8 and not a power of two, as hardware often rewards powers of two;
- its identity, for values that are not numbers, and for a number that is unlike those beside it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tunefleet.model import Config, canonical, is_size

Array = Any

_FULL_RANGE_STEPS = 3  # An axis with this many steps between its values spans 0 to 1.
_IDENTITY_DISTANCE = 0.5  # between any two values of an axis
_MAX_IDENTITIES = 32  # A longer axis of numbers has too few trials of each value to tell them apart.
_MAX_SMALL_SIZE = 8  # Up to this, a number is a count such as of stages, and any value is usual.
_CONFIGS_REMEMBERED = 20_000


class _Axis(NamedTuple):
    name: str
    row_of: dict[str, int]  # by the canonical text of each value
    table: Array  # a row of coordinates for each value, and then their mean, which stands for any other value


class Encoder:
    """The encoding of one space. Parameters that have only one value are left out."""

    def __init__(self, axes: dict[str, list[Any]]) -> None:
        self._axes: list[_Axis] = []
        self.feature_of_column: list[int] = []
        self.feature_count = 0
        self._main_columns: list[int] = []  # those of each parameter's first feature
        for name, values in sorted(axes.items()):
            if len(values) > 1:
                features = _features(values)
                start = len(self.feature_of_column)
                self._main_columns += range(start, start + features[0].shape[1])
                for feature in features:
                    self.feature_of_column += [self.feature_count] * feature.shape[1]
                    self.feature_count += 1
                table = np.hstack(features)
                row_of = {canonical(value): row for row, value in enumerate(values)}
                self._axes.append(_Axis(name, row_of, np.vstack([table, table.mean(0)]) - table.mean(0)))
        # The same candidates come up batch after batch.
        self._rows_of = functools.lru_cache(_CONFIGS_REMEMBERED)(self._find_rows)

    def _find_rows(self, config: Config) -> list[int]:
        """Where each of a config's values is on its axis. -1 is a value that the space lacks."""
        return [axis.row_of.get(canonical(config.get(axis.name)), -1) for axis in self._axes]

    def _rows(self, configs: Sequence[Config]) -> Array:
        return np.array(list(map(self._rows_of, configs)), dtype=int).reshape(len(configs), len(self._axes))

    def encode(self, configs: Sequence[Config]) -> Array:
        """One point for each config."""
        columns = [axis.table[rows] for axis, rows in zip(self._axes, self._rows(configs).T, strict=True)]
        return np.hstack(columns) if columns else np.empty((len(configs), 0))

    def differences(self, configs: Sequence[Config], others: Sequence[Config]) -> Array:
        """In how many parameters each config differs from each of the others."""
        return (self._rows(configs)[:, None] != self._rows(others)[None, :]).sum(2)

    def most_central(self, configs: Sequence[Config]) -> int:
        """The index of the config whose sizes are nearest to the middles of their ranges."""
        return int((self.encode(configs)[:, self._main_columns] ** 2).sum(1).argmin())


def is_unusual(value: Any) -> bool:
    return is_size(value) and value > _MAX_SMALL_SIZE and not math.log2(value).is_integer()


def _features(values: list[Any]) -> list[Array]:
    """Each feature of one axis, with a row for each value."""
    if not all(map(is_size, values)):
        return [_identity(values)]
    features = [_magnitude(values)]
    if len(values) > 2:
        unusual = np.array([[is_unusual(value)] for value in values], dtype=float)
        if unusual.min() < unusual.max():
            features.append(unusual)
        if len(values) <= _MAX_IDENTITIES:
            features.append(_identity(values))
    return features


def _identity(values: list[Any]) -> Array:
    return np.eye(len(values)) * _IDENTITY_DISTANCE / math.sqrt(2)


def _magnitude(values: list[Any]) -> Array:
    least = min(values)
    logs = np.array([[math.log(value if least > 0 else value - least + 1)] for value in values])
    # Two or three values are probably close together, not the ends of a long range, so they span less than 0 to 1.
    extent = min(1.0, (len(values) - 1) / _FULL_RANGE_STEPS)
    return extent * (logs - logs.min()) / (np.ptp(logs) or 1.0)
