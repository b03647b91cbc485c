"""Finds the nearest of many points without looking at most of them."""

from __future__ import annotations

import heapq
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Point = tuple[float, ...]
_MAX_LEAF_POINTS = 16
_SAMPLED_POINTS = 127


class _Split(NamedTuple):
    axis: int
    median: float
    below: _Node
    above: _Node


@dataclass(slots=True)
class _Node:
    """Holds the indices of some points. The first search that reaches it splits it, unless it is a leaf."""

    indices: list[int]
    split: _Split | None = None


class PointIndex:
    """A k-d tree over fixed points. The serving runtime has only the standard library, which has none.

    It is built as it is searched, so the first search does not wait for all of it. Any thread may search.
    """

    def __init__(self, points: Sequence[Point]) -> None:
        self._points = points
        axes = range(len(points[0]) if points else 0)  # Keys with no sizes give points with no axes.
        self._columns = [list(map(operator.itemgetter(axis), points)) for axis in axes]
        self._root = _Node(list(range(len(points))))

    def _split(self, indices: list[int]) -> _Split:
        """Halves some points along the axis on which they spread the most."""
        sample = indices[:: 1 + len(indices) // _SAMPLED_POINTS]  # The axis affects only how fast searches are.
        columns = list(zip(*(self._points[index] for index in sample), strict=True))
        axis = max(range(len(columns)), key=lambda axis: max(columns[axis]) - min(columns[axis]))
        ordered = sorted(indices, key=self._columns[axis].__getitem__)
        half = len(ordered) // 2
        median = self._points[ordered[half]][axis]
        return _Split(axis=axis, median=median, below=_Node(ordered[:half]), above=_Node(ordered[half:]))

    def nearest(self, point: Point, count: int) -> list[tuple[float, int]]:
        """Up to ``count`` pairs of a distance and an index, the nearest first. A tie goes to the lower index."""
        found: list[tuple[float, int]] = []
        stack = [(0.0, self._root)]  # nodes to visit, each with a lower bound on the distance of its points
        while stack:
            bound, node = stack.pop()
            if len(found) == count and bound > found[-1][0]:
                continue
            if len(node.indices) <= _MAX_LEAF_POINTS or not self._columns:
                in_leaf = [(math.dist(point, self._points[index]), index) for index in node.indices]
                found = heapq.nsmallest(count, found + in_leaf)
            else:
                if node.split is None:
                    node.split = self._split(node.indices)
                axis, median, below, above = node.split
                near, far = (below, above) if point[axis] < median else (above, below)
                stack.append((max(bound, abs(point[axis] - median)), far))
                stack.append((bound, near))
        return found
