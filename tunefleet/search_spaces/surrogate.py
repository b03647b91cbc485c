"""A Gaussian process over configs and shapes together, so that a trial on one shape informs all the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tunefleet.model import Config, canonical, is_size

Array = Any

_NOISE = 0.01
_OWN = 0.1  # the share of the variance that is particular to one shape
_STEPS = 12
_CAP = 0.8
_BOWL = 1.0


class Encoder:
    """Places configs in a unit cube: a number by its logarithm, and any other value at a corner of its own."""

    def __init__(self, axes: dict[str, list[Any]]) -> None:
        self._columns: list[tuple[str, dict[str, list[float]], int]] = []
        self.axis_of_column: list[int] = []
        for name, values in sorted(axes.items()):
            if len(values) > 1:
                places = _places(values)
                width = len(next(iter(places.values())))
                self.axis_of_column += [len(self._columns)] * width
                self._columns.append((name, places, width))
        self.centre = np.array([x for _, places, _ in self._columns for x in np.mean(list(places.values()), axis=0)])
        self.axes = len(self._columns)
        self._rows: dict[Config, list[float]] = {}

    def _row(self, config: Config) -> list[float]:
        if config not in self._rows:
            if len(self._rows) > 200_000:
                self._rows.clear()
            places = (places.get(canonical(config.get(name)), [0.5] * width) for name, places, width in self._columns)
            self._rows[config] = [number for place in places for number in place]
        return self._rows[config]

    def encode(self, configs: Sequence[Config]) -> Array:
        return np.array([self._row(config) for config in configs]).reshape(len(configs), len(self.axis_of_column))


def _places(values: list[Any]) -> dict[str, list[float]]:
    if all(map(is_size, values)):
        least = min(values)
        logs = [math.log(value if least > 0 else value - least + 1) for value in values]
        span = max(logs) - min(logs) or 1.0
        # Two values are not known to be the ends of a long range, so they sit closer.
        reach = min(1.0, (len(values) - 1) / 3)
        return {canonical(v): [reach * (log - min(logs)) / span] for v, log in zip(values, logs, strict=True)}
    return {canonical(value): [0.35 * (value is other) for other in values] for value in values}


def warp(times_us: Iterable[float | None]) -> Array:
    """Scores from 0 for the best. They stretch differences near the best; poor configs and failures score alike."""
    times = np.array([time_us or np.inf for time_us in times_us])
    if np.isinf(times).all():
        return np.ones(len(times))
    slowdowns = np.log(times / times.min())
    # The best configs often border on ones that don't fit, so a failure must not read as a cliff.
    slowdowns = np.minimum(slowdowns, min(1.5, max(0.3, np.quantile(slowdowns[np.isfinite(slowdowns)], _CAP))))
    return np.log1p(slowdowns / 0.15) / np.log1p(1.5 / 0.15)


def _matern(squared: Array) -> Array:
    distance = np.sqrt(5 * np.maximum(squared, 0))
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def _squared(one: Array, other: Array) -> Array:
    return (one**2).sum(1)[:, None] + (other**2).sum(1)[None, :] - 2 * one @ other.T


class Surrogate:
    """A point is a config's place followed by its shape's. ``groups`` number the searches that points come from."""

    def __init__(self, encoder: Encoder, shape_columns: int) -> None:
        axes = [*encoder.axis_of_column, *range(encoder.axes, encoder.axes + shape_columns)]
        self._config_columns, self._centre = len(encoder.axis_of_column), encoder.centre
        self._axes = np.array(axes, dtype=int)
        # The log of how fast scores change along each axis. Shapes are in doublings.
        self._prior = np.array([0.0] * encoder.axes + [-2.3] * shape_columns)
        self._rates = self._prior.copy()

    def _scaled(self, points: Array) -> Array:
        return points * np.exp(self._rates)[self._axes]

    @staticmethod
    def _covariance(squared: Array, same: Array) -> Array:
        return _matern(squared) * (1 - _OWN + _OWN * same) + 0.3 * same + 1.0

    def _bowl(self, one: Array, other: Array) -> Array:
        """A quadratic trend. In logarithms, limits such as tile size over warps are straight lines."""
        columns = self._config_columns
        return _BOWL * (0.5 + (one[:, :columns] - self._centre) @ (other[:, :columns] - self._centre).T) ** 2

    def learn(self, points: Array, groups: Array, scores: Array) -> None:
        """Moves the axes' rates toward those that best explain the scores."""
        same = groups[:, None] == groups[None, :]
        scores = (scores - scores.mean()) / (scores.std() + 1e-9)
        steps, last = np.full(len(self._rates), 0.25), np.zeros(len(self._rates))
        fixed = self._bowl(points, points) + _NOISE * np.eye(len(scores))
        for _ in range(_STEPS):
            scaled = self._scaled(points)
            squared = _squared(scaled, scaled)
            inverse = np.linalg.inv(self._covariance(squared, same) + fixed)
            alpha = inverse @ scores
            amplitude = scores @ alpha / len(scores) + 1e-9
            distance = np.sqrt(5 * np.maximum(squared, 0))
            slope = -5 / 3 * (1 + distance) * np.exp(-distance) * (1 - _OWN + _OWN * same)
            weight = (np.outer(alpha, alpha) / amplitude - inverse) * slope
            by_column = weight.sum(1) @ scaled**2 - ((weight @ scaled) * scaled).sum(0)
            gradient = np.bincount(self._axes, by_column, len(self._rates)) - 2 * (self._rates - self._prior)
            steps *= np.where(gradient * last < 0, 0.5, 1.0)
            self._rates += steps * np.sign(gradient)
            last = gradient

    def pick(
        self,
        evidence: tuple[Array, Array, Array],
        candidates: Array,
        pending: int,
        turns: Sequence[tuple[float, Array]],
    ) -> list[int]:
        """For each turn, a daring and some handicaps, the candidate whose lower bound plus handicap is least.

        The candidates are of group 0, and the first ``pending`` are being measured already. They, and each pick, make
        their surroundings less uncertain, which spreads a batch out.
        """
        points, groups, scores = evidence
        known, asked = self._scaled(points), self._scaled(candidates)
        same = groups[:, None] == groups[None, :]
        middle = scores.mean()
        fixed = self._bowl(points, points) + _NOISE * np.eye(len(scores))
        lower = np.linalg.cholesky(self._covariance(_squared(known, known), same) + fixed)
        whiten = np.linalg.inv(lower)
        white = whiten @ (scores - middle)
        cross = whiten @ (
            self._covariance(_squared(known, asked), (groups == 0)[:, None]) + self._bowl(points, candidates)
        )
        mean = middle + white @ cross
        amplitude = max(math.sqrt(white @ white / len(white)), 0.05)
        offsets = candidates[:, : self._config_columns] - self._centre
        variance = self._covariance(0.0, 1.0) + _BOWL * (0.5 + (offsets**2).sum(1)) ** 2 - (cross**2).sum(0)
        updates: list[Array] = []
        picks: list[int] = []
        for step in range(min(pending + len(turns), len(candidates))):
            index = step
            if step >= pending:
                daring, handicaps = turns[step - pending]
                index = int((mean + handicaps - daring * amplitude * np.sqrt(np.maximum(variance, 0))).argmin())
                picks.append(index)
            link = self._covariance(_squared(asked[index : index + 1], asked)[0], 1.0) - cross[:, index] @ cross
            link += self._bowl(candidates[index : index + 1], candidates)[0]
            for update in updates:
                link -= update[index] * update
            updates.append(link / math.sqrt(max(link[index], 0) + _NOISE))
            variance = variance - updates[-1] ** 2
            mean[index] = np.inf
        return picks
