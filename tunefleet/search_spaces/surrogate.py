"""A Gaussian process over configs and shapes together, so that a trial on one shape informs all the others.

A trial is a point, which is its encoded config followed by its shape, and a score, which is 0 for the best. The process
assumes that points near each other have similar scores. From the trials so far it predicts, for any other point, a
mean score and how uncertain that is. The covariance of two points' scores is the sum of:

- a Matérn 5/2 function of their distance, of which a small share applies only within one search;
- an offset that is common to one search, and another that is common to all;
- a quadratic trend in the config;
- and, for a point with itself, the noise of a measurement.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tunefleet.model import Config, canonical, is_size

Array = Any

# Encoding
_FULL_RANGE_STEPS = 3  # An axis with this many steps between its values spans 0 to 1.
_ONE_HOT_VALUE = 0.35  # Two values that are not numbers are then about 0.5 apart.
_UNKNOWN_COORDINATE = 0.5  # A config from another shape's search may have a value that this space lacks.
_MAX_CACHED_ROWS = 200_000

# Scores, which come from the logarithms of slowdowns
# Log slowdowns are capped at this quantile, so that all poor configs score alike. The cap stays between the next two.
_CAP_QUANTILE = 0.8
_MIN_CAP = 0.3
_MAX_CAP = 1.5  # This scores 1.
_LINEAR_RANGE = 0.15  # Scores grow in proportion to log slowdowns up to about this, and more slowly after it.

# Covariance
_SEARCH_SPECIFIC_SHARE = 0.1  # of the Matérn term
_SEARCH_OFFSET_VARIANCE = 0.3
_COMMON_OFFSET_VARIANCE = 1.0
_TREND_BIAS = 0.5  # gives the quadratic trend its linear and constant terms
_NOISE_VARIANCE = 0.01
_MIN_AMPLITUDE = 0.05  # keeps the search exploring when all scores so far are alike

# Fitting
# Shapes are log2 sizes, and exp(-2.3) is 0.1. So until this is fitted, doubling a size counts a tenth as much as
# crossing a parameter's whole range.
_SHAPE_LOG_RATE = -2.3
_PRIOR_PRECISION = 2  # how strongly each log rate is drawn back to where it started
_FIT_STEPS = 12
_FIRST_STEP_SIZE = 0.25
_EPSILON = 1e-9  # added to what may otherwise be a divisor of zero


class Evidence(NamedTuple):
    """Trials, as arrays with one row for each."""

    points: Array
    groups: Array  # numbers the search that each comes from; 0 is the one that is asking
    scores: Array


class Acquisition(NamedTuple):
    """A rule for one pick: take the candidate with the least ``mean + penalty - kappa * standard deviation``."""

    kappa: float
    penalties: Array  # one for each candidate


class _Axis(NamedTuple):
    name: str
    coordinates: dict[str, list[float]]  # by the canonical text of each value
    width: int  # how many coordinates each value has


class Encoder:
    """Turns configs into points of a unit cube: a number by its logarithm, and any other value one-hot.

    Parameters that have only one value are left out. After it is built, only its cache of rows changes.
    """

    def __init__(self, axes: dict[str, list[Any]]) -> None:
        self._axes: list[_Axis] = []
        self.axis_of_column: list[int] = []
        centre: list[float] = []
        for name, values in sorted(axes.items()):
            if len(values) > 1:
                coordinates = _coordinates(values)
                width = len(next(iter(coordinates.values())))
                self.axis_of_column += [len(self._axes)] * width
                self._axes.append(_Axis(name, coordinates, width))
                centre.extend(np.mean(list(coordinates.values()), axis=0))
        self.centre = np.array(centre)
        self.axis_count = len(self._axes)
        self._rows: dict[Config, list[float]] = {}

    def _row(self, config: Config) -> list[float]:
        if config not in self._rows:
            if len(self._rows) > _MAX_CACHED_ROWS:
                self._rows.clear()
            row = []
            for name, coordinates, width in self._axes:
                row += coordinates.get(canonical(config.get(name)), [_UNKNOWN_COORDINATE] * width)
            self._rows[config] = row
        return self._rows[config]

    def encode(self, configs: Sequence[Config]) -> Array:
        """One row for each config."""
        return np.array([self._row(config) for config in configs]).reshape(len(configs), len(self.axis_of_column))


def _coordinates(values: list[Any]) -> dict[str, list[float]]:
    """The encoding of each value of one axis, by its canonical text."""
    if not all(map(is_size, values)):
        return {canonical(value): [_ONE_HOT_VALUE if value is other else 0.0 for other in values] for value in values}
    least = min(values)
    logs = [math.log(value if least > 0 else value - least + 1) for value in values]
    lowest = min(logs)
    span = max(logs) - lowest or 1.0
    # Two or three values are probably close together, not the ends of a long range, so they span less than 0 to 1.
    extent = min(1.0, (len(values) - 1) / _FULL_RANGE_STEPS)
    return {canonical(value): [extent * (log - lowest) / span] for value, log in zip(values, logs, strict=True)}


def scores_of(times_us: Iterable[float | None]) -> Array:
    """One search's times as scores from 0, for its best, to at most 1. Differences near the best count the most."""
    times = np.array([time_us or np.inf for time_us in times_us])
    if np.isinf(times).all():
        return np.ones(len(times))
    log_slowdowns = np.log(times / times.min())
    # A failure scores as a slow config does. The best configs are often next to ones that run out of resources,
    # and a worse score would keep the search away from them.
    quantile = np.quantile(log_slowdowns[np.isfinite(log_slowdowns)], _CAP_QUANTILE)
    capped = np.minimum(log_slowdowns, min(_MAX_CAP, max(_MIN_CAP, quantile)))
    return np.log1p(capped / _LINEAR_RANGE) / np.log1p(_MAX_CAP / _LINEAR_RANGE)


def _squared_distances(one: Array, other: Array) -> Array:
    """From each row of ``one`` to each row of ``other``."""
    return (one**2).sum(1)[:, None] + (other**2).sum(1)[None, :] - 2 * one @ other.T


def _matern(squared_distances: Array) -> Array:
    """The Matérn 5/2 correlation: 1 at no distance, and falling smoothly toward 0."""
    r = np.sqrt(5 * np.maximum(squared_distances, 0))
    return (1 + r + r**2 / 3) * np.exp(-r)


def _matern_slope(squared_distances: Array) -> Array:
    """Twice the derivative of ``_matern`` with respect to the squared distance."""
    r = np.sqrt(5 * np.maximum(squared_distances, 0))
    return -5 / 3 * (1 + r) * np.exp(-r)


def _matern_share(same_search: Array) -> Array:
    return np.where(same_search, 1.0, 1 - _SEARCH_SPECIFIC_SHARE)


def _covariance(squared_distances: Array, same_search: Array) -> Array:
    """All the terms but the trend and the noise."""
    search_offset = np.where(same_search, _SEARCH_OFFSET_VARIANCE, 0.0)
    return _matern(squared_distances) * _matern_share(same_search) + search_offset + _COMMON_OFFSET_VARIANCE


class Surrogate:
    """The Gaussian process. It keeps no trials, only a rate for each axis, which ``fit`` changes.

    A rate is an inverse length scale: it multiplies distances along its axis, so a high one says the axis matters.
    """

    def __init__(self, encoder: Encoder, shape_columns: int) -> None:
        shape_axes = range(encoder.axis_count, encoder.axis_count + shape_columns)
        self._axis_of_column = np.array([*encoder.axis_of_column, *shape_axes], dtype=int)
        self._config_columns = len(encoder.axis_of_column)
        self._centre = encoder.centre
        self._prior_log_rates = np.array([0.0] * encoder.axis_count + [_SHAPE_LOG_RATE] * shape_columns)
        self._log_rates = self._prior_log_rates.copy()

    def _scaled(self, points: Array) -> Array:
        return points * np.exp(self._log_rates)[self._axis_of_column]

    def _centred_configs(self, points: Array) -> Array:
        return points[:, : self._config_columns] - self._centre

    def _trend(self, one: Array, other: Array) -> Array:
        """The covariance of a quadratic function of the config.

        It suits GPU configs: sizes are encoded as logarithms, in which a ratio such as tile size to warps is linear.
        """
        return (_TREND_BIAS + self._centred_configs(one) @ self._centred_configs(other).T) ** 2

    def _trend_and_noise(self, points: Array) -> Array:
        return self._trend(points, points) + _NOISE_VARIANCE * np.eye(len(points))

    def fit(self, evidence: Evidence) -> None:
        """Moves the rates toward those under which the scores are most likely.

        Each log rate takes steps in the direction of its gradient, and halves them whenever that direction turns.
        """
        points, groups, scores = evidence
        same_search = groups[:, None] == groups[None, :]
        matern_share = _matern_share(same_search)
        scores = (scores - scores.mean()) / (scores.std() + _EPSILON)
        trend_and_noise = self._trend_and_noise(points)
        axis_count = len(self._log_rates)
        step_sizes = np.full(axis_count, _FIRST_STEP_SIZE)
        last_gradient = np.zeros(axis_count)
        for _ in range(_FIT_STEPS):
            scaled = self._scaled(points)
            squared = _squared_distances(scaled, scaled)
            inverse = np.linalg.inv(_covariance(squared, same_search) + trend_and_noise)
            alpha = inverse @ scores
            signal_variance = scores @ alpha / len(scores) + _EPSILON  # the likeliest scale of the whole covariance
            # The gradient of the log marginal likelihood is a sum over pairs of points: the pair's weight, times half
            # its squared distance along the axis. Expanding that square gives the sum without a loop over the pairs.
            slope = _matern_slope(squared) * matern_share
            pair_weights = (np.outer(alpha, alpha) / signal_variance - inverse) * slope
            by_column = pair_weights.sum(1) @ scaled**2 - ((pair_weights @ scaled) * scaled).sum(0)
            by_axis = np.bincount(self._axis_of_column, weights=by_column, minlength=axis_count)
            gradient = by_axis - _PRIOR_PRECISION * (self._log_rates - self._prior_log_rates)
            step_sizes *= np.where(gradient * last_gradient < 0, 0.5, 1.0)
            self._log_rates += step_sizes * np.sign(gradient)
            last_gradient = gradient

    def pick(
        self, evidence: Evidence, candidates: Array, pending: int, acquisitions: Sequence[Acquisition]
    ) -> list[int]:
        """The index of one candidate for each acquisition, as far as the candidates go.

        The candidates are points of the search that is asking, and the first ``pending`` are being measured already.
        Those, and each pick, make the points around them less uncertain, which spreads a batch out.
        """
        points, groups, scores = evidence
        scaled_points = self._scaled(points)
        scaled_candidates = self._scaled(candidates)
        same_search = groups[:, None] == groups[None, :]
        among_trials = _covariance(_squared_distances(scaled_points, scaled_points), same_search)
        among_trials += self._trend_and_noise(points)
        to_candidates = _covariance(_squared_distances(scaled_points, scaled_candidates), (groups == 0)[:, None])
        to_candidates += self._trend(points, candidates)

        # The posterior. Whitening makes the trials independent, so that what each says of a candidate just adds up.
        whiten = np.linalg.inv(np.linalg.cholesky(among_trials))
        mean_score = scores.mean()
        white_scores = whiten @ (scores - mean_score)
        white_cross = whiten @ to_candidates
        mean = mean_score + white_scores @ white_cross
        trend_variance = (_TREND_BIAS + (self._centred_configs(candidates) ** 2).sum(1)) ** 2
        variance = _covariance(0.0, same_search=True) + trend_variance - (white_cross**2).sum(0)
        # The covariance has no unit. This turns its standard deviations into scores.
        amplitude = max(math.sqrt(white_scores @ white_scores / len(white_scores)), _MIN_AMPLITUDE)

        updates: list[Array] = []  # the rows that the pending and picked candidates would add to `white_cross`
        picks: list[int] = []
        for step in range(min(pending + len(acquisitions), len(candidates))):
            if step < pending:
                index = step
            else:
                kappa, penalties = acquisitions[step - pending]
                index = int((mean + penalties - kappa * amplitude * np.sqrt(np.maximum(variance, 0))).argmin())
                picks.append(index)
            # Treat this candidate as measured. How much that lowers the variances does not depend on its result.
            squared = _squared_distances(scaled_candidates[index : index + 1], scaled_candidates)[0]
            covariance = _covariance(squared, same_search=True) - white_cross[:, index] @ white_cross
            covariance += self._trend(candidates[index : index + 1], candidates)[0]
            for update in updates:
                covariance -= update[index] * update
            updates.append(covariance / math.sqrt(max(covariance[index], 0) + _NOISE_VARIANCE))
            variance = variance - updates[-1] ** 2
            mean[index] = np.inf  # It can't be picked again.
        return picks
