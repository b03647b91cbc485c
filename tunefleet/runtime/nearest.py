"""Finds the nearest of many points without looking at most of them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import Any

Point = tuple[float, ...]
_LEAF = 16


class PointIndex:
    """A k-d tree. The serving runtime has only the standard library, which has none."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._points = points
        self._root = self._build(list(range(len(points))))

    def _build(self, members: list[int]) -> Any:
        points = self._points
        if len(members) <= _LEAF or not points[0]:
            return members
        columns = list(zip(*(points[member] for member in members), strict=True))
        axis = max(range(len(columns)), key=lambda axis: max(columns[axis]) - min(columns[axis]))
        members.sort(key=lambda member: points[member][axis])
        half = len(members) // 2
        return axis, points[members[half]][axis], self._build(members[:half]), self._build(members[half:])

    def nearest(self, point: Point, count: int) -> list[tuple[float, int]]:
        """Distances and indices, the nearest first. Of points equally far, the earlier ones."""
        found: list[tuple[float, int]] = []
        pending = [(0.0, self._root)]
        while pending:
            at_least, node = pending.pop()
            if len(found) == count and at_least > found[-1][0]:
                continue
            if isinstance(node, list):
                found = heapq.nsmallest(count, found + [(math.dist(point, self._points[i]), i) for i in node])
            else:
                axis, split, below, above = node
                near, far = (below, above) if point[axis] < split else (above, below)
                pending += [(max(at_least, abs(point[axis] - split)), far), (at_least, near)]
        return found
