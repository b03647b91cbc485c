"""The range of a number over the last few seconds."""

from __future__ import annotations

import collections

KEPT_S = 7.0  # A device or a core that has not been needed for this long goes back.
_STEADY_S = 1.0


class Recent:
    """Holds a number's latest values. Each lasts until the next."""

    def __init__(self) -> None:
        self.latest = 0
        self._earlier: collections.deque[tuple[float, int]] = collections.deque()  # each with the time that it ended

    def add(self, value: int, now: float) -> None:
        if value != self.latest:
            self._earlier.append((now, self.latest))
            self.latest = value
        while self._earlier and self._earlier[0][0] < now - KEPT_S:
            self._earlier.popleft()

    def peak(self, now: float) -> int:
        """What is worth keeping."""
        return max(self._since(now - KEPT_S))

    def steady(self, now: float) -> int:
        """What is worth taking."""
        return min(self._since(now - _STEADY_S))

    def _since(self, start: float) -> list[int]:
        return [self.latest, *(value for ended_at, value in self._earlier if ended_at >= start)]
