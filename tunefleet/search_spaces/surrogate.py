"""A Gaussian process over configs and shapes together, so that a trial on one shape informs all the others.

A trial is a point, which is its encoded config followed by its shape, and a score, which is 0 for the best. The process
assumes that points near each other have similar scores. From the trials so far it predicts, for any other point, a
mean score and how uncertain that is. The covariance of two points' scores is the sum of:

- a Matérn 5/2 function of their distance, of which a share applies only within one search;
- an offset that is common to one search, and another that is common to all;
- and, for a point with itself, the noise of a measurement.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tunefleet.search_spaces.encoding import Array, Encoder

# Scores
_CAP_QUANTILE = 0.9  # Slower configs all score alike, so that a few very slow ones don't hide the differences.
_WARP = 0.5  # Up to about this log slowdown a score grows in proportion, and then more slowly.

# Covariance
_SEARCH_SPECIFIC_SHARE = 0.3  # of the Matérn term
_SEARCH_OFFSET_VARIANCE = 0.3
_COMMON_OFFSET_VARIANCE = 1.0
_NOISE_VARIANCE = 0.003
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


def scores_of(times_us: Iterable[float | None]) -> Array:
    """One search's times as scores from 0, for its best, to at most 1. Differences near the best count the most."""
    times = np.array([time_us or np.inf for time_us in times_us])
    if np.isinf(times).all():
        return np.ones(len(times))
    log_slowdowns = np.log(times / times.min())
    passed = log_slowdowns[np.isfinite(log_slowdowns)]
    capped = np.minimum(log_slowdowns, np.quantile(passed, _CAP_QUANTILE) or 1.0)
    # A failure scores as the median config does. The best configs are often next to ones that run out of resources,
    # and a worse score would keep the search away from them.
    capped[np.isinf(times)] = np.median(passed) or 1.0
    warped = np.log1p(capped / _WARP)
    return warped / (warped.max() or 1.0)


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
    """All the terms but the noise."""
    search_offset = np.where(same_search, _SEARCH_OFFSET_VARIANCE, 0.0)
    return _matern(squared_distances) * _matern_share(same_search) + search_offset + _COMMON_OFFSET_VARIANCE


class Surrogate:
    """The Gaussian process. It keeps no trials, only a rate for each axis, which ``fit`` changes.

    An axis is one feature of a parameter (see ``encoding.py``), or one size of the shape.

    A rate is an inverse length scale: it multiplies distances along its axis, so a high one says the axis matters.
    """

    def __init__(self, encoder: Encoder, shape_columns: int) -> None:
        shape_axes = range(encoder.feature_count, encoder.feature_count + shape_columns)
        self._axis_of_column = np.array([*encoder.feature_of_column, *shape_axes], dtype=int)
        self._prior_log_rates = np.array([0.0] * encoder.feature_count + [_SHAPE_LOG_RATE] * shape_columns)
        self._log_rates = self._prior_log_rates.copy()

    def _scaled(self, points: Array) -> Array:
        return points * np.exp(self._log_rates)[self._axis_of_column]

    def fit(self, evidence: Evidence) -> None:
        """Moves the rates toward those under which the scores are most likely.

        Each log rate takes steps in the direction of its gradient, and halves them whenever that direction turns.
        """
        points, groups, scores = evidence
        same_search = groups[:, None] == groups[None, :]
        matern_share = _matern_share(same_search)
        scores = (scores - scores.mean()) / (scores.std() + _EPSILON)
        noise = _NOISE_VARIANCE * np.eye(len(points))
        axis_count = len(self._log_rates)
        step_sizes = np.full(axis_count, _FIRST_STEP_SIZE)
        last_gradient = np.zeros(axis_count)
        for _ in range(_FIT_STEPS):
            scaled = self._scaled(points)
            squared = _squared_distances(scaled, scaled)
            inverse = np.linalg.inv(_covariance(squared, same_search) + noise)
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
        self, evidence: Evidence, pending: Array, candidates: Array, acquisitions: Sequence[Acquisition]
    ) -> list[int]:
        """The index of one candidate for each acquisition, as far as the candidates go.

        The candidates are points of the search that is asking, and so are those ``pending``, which are being measured.
        Those, and each pick, make the points around them less uncertain, which spreads a batch out.
        """
        points, groups, scores = evidence
        scaled_points = self._scaled(points)
        scaled_candidates = self._scaled(np.vstack([candidates, pending]))
        same_search = groups[:, None] == groups[None, :]
        among_trials = _covariance(_squared_distances(scaled_points, scaled_points), same_search)
        among_trials += _NOISE_VARIANCE * np.eye(len(points))
        to_candidates = _covariance(_squared_distances(scaled_points, scaled_candidates), (groups == 0)[:, None])

        # The posterior. Whitening makes the trials independent, so that what each says of a candidate just adds up.
        whiten = np.linalg.inv(np.linalg.cholesky(among_trials))
        mean_score = scores.mean()
        white_scores = whiten @ (scores - mean_score)
        white_cross = whiten @ to_candidates
        mean = mean_score + white_scores @ white_cross
        variance = _covariance(0.0, same_search=True) - (white_cross**2).sum(0)
        # The covariance has no unit. This turns its standard deviations into scores.
        amplitude = max(math.sqrt(white_scores @ white_scores / len(white_scores)), _MIN_AMPLITUDE)

        updates: list[Array] = []  # the rows that the pending and picked candidates would add to `white_cross`
        picks: list[int] = []
        for step in range(len(pending) + min(len(acquisitions), len(candidates))):
            if step < len(pending):
                index = len(candidates) + step
            else:
                kappa, penalties = acquisitions[len(picks)]
                bounds = mean - kappa * amplitude * np.sqrt(np.maximum(variance, 0))
                index = int((bounds[: len(candidates)] + penalties).argmin())
                picks.append(index)
            # Treat this candidate as measured. How much that lowers the variances does not depend on its result.
            squared = _squared_distances(scaled_candidates[index : index + 1], scaled_candidates)[0]
            covariance = _covariance(squared, same_search=True) - white_cross[:, index] @ white_cross
            for update in updates:
                covariance -= update[index] * update
            updates.append(covariance / math.sqrt(max(covariance[index], 0) + _NOISE_VARIANCE))
            variance = variance - updates[-1] ** 2
            mean[index] = np.inf  # It can't be picked again.
        return picks
