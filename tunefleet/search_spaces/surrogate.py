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
    """Scores from 0 for the best. They stretch the differences near the best, and a failure scores as the worst."""
    times = np.array([time_us or np.inf for time_us in times_us])
    if np.isinf(times).all():
        return np.ones(len(times))
    slowdowns = np.minimum(np.log(times / times.min()), 1.5)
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
        self._axes = np.array(axes, dtype=int)
        # The log of how fast scores change along each axis. Shapes are in doublings.
        self._prior = np.array([0.0] * encoder.axes + [-2.3] * shape_columns)
        self._rates = self._prior.copy()

    def _scaled(self, points: Array) -> Array:
        return points * np.exp(self._rates)[self._axes]

    @staticmethod
    def _covariance(squared: Array, same: Array) -> Array:
        return _matern(squared) * (1 - _OWN + _OWN * same) + 0.3 * same + 1.0

    def learn(self, points: Array, groups: Array, scores: Array) -> None:
        """Moves the axes' rates toward those that best explain the scores."""
        same = groups[:, None] == groups[None, :]
        scores = (scores - scores.mean()) / (scores.std() + 1e-9)
        steps, last = np.full(len(self._rates), 0.25), np.zeros(len(self._rates))
        for _ in range(_STEPS):
            scaled = self._scaled(points)
            squared = _squared(scaled, scaled)
            inverse = np.linalg.inv(self._covariance(squared, same) + _NOISE * np.eye(len(scores)))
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
        self, points: Array, groups: Array, scores: Array, candidates: Array, costs: Array, pending: int, count: int, daring: float
    ) -> list[int]:
        """The candidates with the least lower bounds, ``costs`` added. Group 0 is theirs.

        The first ``pending`` candidates are being measured already. They, and each pick, make their surroundings less
        uncertain, which spreads a batch out.
        """
        known, asked = self._scaled(points), self._scaled(candidates)
        same = groups[:, None] == groups[None, :]
        middle = scores.mean()
        lower = np.linalg.cholesky(self._covariance(_squared(known, known), same) + _NOISE * np.eye(len(scores)))
        whiten = np.linalg.inv(lower)
        white = whiten @ (scores - middle)
        cross = whiten @ self._covariance(_squared(known, asked), (groups == 0)[:, None])
        mean = middle + white @ cross + costs
        amplitude = max(math.sqrt(white @ white / len(white)), 0.05)
        variance = self._covariance(0.0, 1.0) - (cross**2).sum(0)
        updates: list[Array] = []
        picks: list[int] = []
        for step in range(min(pending + count, len(candidates))):
            bounds = mean - daring * amplitude * np.sqrt(np.maximum(variance, 0))
            index = step if step < pending else int(bounds.argmin())
            if step >= pending:
                picks.append(index)
            link = self._covariance(_squared(asked[index : index + 1], asked)[0], 1.0) - cross[:, index] @ cross
            for update in updates:
                link -= update[index] * update
            updates.append(link / math.sqrt(max(link[index], 0) + _NOISE))
            variance = variance - updates[-1] ** 2
            mean[index] = np.inf
        return picks
