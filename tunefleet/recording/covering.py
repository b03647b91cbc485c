"""Chooses the few samples to tune so that they cover all of a kernel's shapes, each by how often it was called."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from tunefleet.model import Key, key_family, key_position
from tunefleet.recording.contents import Shape

MAX_SHAPES = 32  # for each kernel, unless the user gives another number
_MAX_FOR_ONE_KEY = 8  # These all share one winner, so more would tell little.
# Distances are in doublings of a size.
_NOT_ITSELF = 0.25  # is added to any distance, so that a shape that is called often is tuned as it is
_UNCOVERED = 1e9  # A shape whose family has no chosen sample gets no config at all.


class _Family:
    """Holds the shapes that differ only in their sizes, and each one's distance to the nearest chosen sample."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        import numpy

        self.samples = [shape for shape in shapes if shape.sample]
        self._calls = numpy.array([max(shape.calls, 1) for shape in shapes], float)
        points = numpy.array([(*key_position(shape.key), *shape.sizes) for shape in shapes], "float32")
        # A row for each sample, and a column for each shape.
        self._distances: Any = numpy.empty((len(self.samples), len(shapes)), "float32")
        for row, column in enumerate(index for index, shape in enumerate(shapes) if shape.sample):
            self._distances[row] = abs(points - points[column]).sum(1) + _NOT_ITSELF
            self._distances[row, column] = 0
        self._nearest = numpy.full(len(shapes), _UNCOVERED)
        self.chosen: list[int] = []
        self.gains = self._gains()

    def _gains(self) -> list[float]:
        """For each sample, how much choosing it would shorten the distances, weighted by calls."""
        return [float((self._nearest - row).clip(0) @ self._calls) for row in self._distances]

    def choose(self, index: int) -> None:
        self.chosen.append(index)
        self._nearest = self._nearest.clip(None, self._distances[index])
        self.gains = self._gains()

    def weights(self) -> list[tuple[Shape, float]]:
        """Each chosen sample, with the calls of the shapes that are nearest to it."""
        if not self.chosen:
            return []
        nearest = self._distances[self.chosen].argmin(0)
        return [(self.samples[index], float(self._calls[nearest == at].sum())) for at, index in enumerate(self.chosen)]


def cover(shapes: Sequence[Shape], most: int) -> list[tuple[Shape, float]]:
    """Up to ``most`` of the shapes that have samples, each with the number of calls that it stands for.

    They are chosen one by one. Each is the one that most shortens the distance from an average call to a chosen shape.
    """
    by_family: dict[Any, list[Shape]] = {}
    for shape in shapes:
        by_family.setdefault(key_family(shape.key), []).append(shape)
    families = [_Family(members) for members in by_family.values() if any(shape.sample for shape in members)]
    chosen_for_key: collections.Counter[Key] = collections.Counter()
    for _ in range(most):
        candidates = (
            (gain, family, index)
            for family in families
            for index, gain in enumerate(family.gains)
            if gain > 0 and chosen_for_key[family.samples[index].key] < _MAX_FOR_ONE_KEY
        )
        best = max(candidates, key=lambda candidate: candidate[0], default=None)
        if best is None:
            break
        _, family, index = best
        family.choose(index)
        chosen_for_key[family.samples[index].key] += 1
    return [pair for family in families for pair in family.weights()]
