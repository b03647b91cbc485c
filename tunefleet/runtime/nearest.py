"""Finds the nearest of many points without looking at most of them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, ...]
_MAX_LEAF_POINTS = 16


class _Split(NamedTuple):
    """An inner node of the tree. A leaf is a list of indices of points."""

    axis: int
    median: float
    below: _Split | list[int]
    above: _Split | list[int]


class PointIndex:
    """A k-d tree over fixed points. The serving runtime has only the standard library, which has none."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._points = points
        self._root = self._build(list(range(len(points))))

    def _build(self, indices: list[int]) -> _Split | list[int]:
        """Halves some points along the axis on which they spread the most."""
        points = self._points
        if len(indices) <= _MAX_LEAF_POINTS or not points[0]:  # Keys with no sizes give points with no axes.
            return indices
        columns = list(zip(*(points[index] for index in indices), strict=True))
        axis = max(range(len(columns)), key=lambda axis: max(columns[axis]) - min(columns[axis]))
        indices.sort(key=lambda index: points[index][axis])
        half = len(indices) // 2
        return _Split(
            axis=axis,
            median=points[indices[half]][axis],
            below=self._build(indices[:half]),
            above=self._build(indices[half:]),
        )

    def nearest(self, point: Point, count: int) -> list[tuple[float, int]]:
        """Up to ``count`` pairs of a distance and an index, the nearest first. A tie goes to the lower index."""
        found: list[tuple[float, int]] = []
        stack = [(0.0, self._root)]  # nodes to visit, each with a lower bound on the distance of its points
        while stack:
            bound, node = stack.pop()
            if len(found) == count and bound > found[-1][0]:
                continue
            if isinstance(node, list):
                in_leaf = [(math.dist(point, self._points[index]), index) for index in node]
                found = heapq.nsmallest(count, found + in_leaf)
            else:
                axis, median, below, above = node
                near, far = (below, above) if point[axis] < median else (above, below)
                stack.append((max(bound, abs(point[axis] - median)), far))
                stack.append((bound, near))
        return found
