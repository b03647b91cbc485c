"""Applies ``where`` to a space that is too large to list. This runs the user's code, so never in the driver.

One answer holds for every point that agrees in the parameters that ``where`` read to give it, so most grids take far
fewer calls than they have points. A random sample says how many calls that will be, and what share is allowed:

- If the calls are few, or if few points are allowed and the calls are affordable, the result is exact.
- Otherwise, if enough are allowed for a search to come upon them, the grid stays whole, and each trial asks ``where``.
- Otherwise the result is a random draw of allowed configs.

Nothing here depends on a clock or on the job's seed, so a space has the same digest in every job.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tunefleet.model import Config
from tunefleet.search_spaces.joined import Part
from tunefleet.search_spaces.sifted import Node, Sifted, branch
from tunefleet.search_spaces.space import Grid, Joined, Listed, Space
from tunefleet.search_spaces.watched import NOTHING_KNOWN, Watched

Where = Callable[[Config], Any]

MOST_CALLS = 10_000_000
_FEW_CALLS = 50_000  # about as long as a few refused trials take
_SAMPLE = 500
_DENSE_SHARE = 1 / 3  # With this share allowed, a search loses less to refusals than sifting would take.
_SEARCHABLE_SHARE = 0.01
_MOST_DRAWS = 500_000
_ENOUGH_DRAWN = 2_000
_BLOCK = 1024  # Up to this many combinations are tried in one loop, which is quicker than skipping some.


class Allowed(NamedTuple):
    """What a search chooses from."""

    space: Space
    is_drawn: bool = False  # It has only a random few of the allowed configs.


def sift(space: Space, where: Where, keep_alive: Callable[[], None]) -> Allowed:
    """A config on which ``where`` raises is kept, so that its trial reports the error."""
    if isinstance(space, Joined):
        parts = [_sift_part(part, where, keep_alive) for part in space.parts]
        kept = [part for part, _ in parts]
        return Allowed(space if kept == space.parts else Joined(kept), any(is_drawn for _, is_drawn in parts))
    return Allowed(*_sift_part(space, where, keep_alive))


def _sift_part(part: Part, where: Where, keep_alive: Callable[[], None]) -> tuple[Part, bool]:
    if not isinstance(part, Grid):
        kept = Listed(_accepted(iter(part), where, keep_alive))
        return (part if kept.size == part.size else kept), False
    if not part.size:
        return part, False
    sieve = _Sieve(part, where, keep_alive)
    share, calls = sieve.estimate()
    most_calls = _FEW_CALLS if share >= _DENSE_SHARE else MOST_CALLS
    if calls <= most_calls:
        with contextlib.suppress(_TooManyCalls):
            root = sieve.tree(most_calls)
            return (part if root == part.size else Sifted(part, root)), False
    if share >= _SEARCHABLE_SHARE:
        return part, False
    drawn = _accepted(map(Config, _random_points(part, _MOST_DRAWS)), where, keep_alive)
    return Listed(itertools.islice(drawn, _ENOUGH_DRAWN)), True


def _accepts(where: Where, config: Config) -> bool:
    try:
        return bool(where(config))
    except Exception:
        return True


def _accepted(configs: Iterator[Config], where: Where, keep_alive: Callable[[], None]) -> Iterator[Config]:
    while block := list(itertools.islice(configs, _BLOCK)):
        keep_alive()
        yield from (config for config in block if _accepts(where, config))


def _random_points(grid: Grid, count: int) -> Iterator[Iterator[tuple[str, Any]]]:
    """Each is the items of a config."""
    rng = random.Random(0)
    axes = grid.values
    for _ in range(count // _SAMPLE):
        for values in zip(*(rng.choices(axis, k=_SAMPLE) for axis in axes.values()), strict=True):
            yield zip(axes, values, strict=True)


class _TooManyCalls(Exception):
    pass


class _Sieve:
    """Asks ``where`` about one grid. It counts the calls that it has left."""

    def __init__(self, grid: Grid, where: Where, keep_alive: Callable[[], None]) -> None:
        self._grid = grid
        self._where = where
        self._keep_alive = keep_alive
        self._first_point = dict(grid[0])
        self._by_offset = {
            name: list(zip(grid.offsets[name].values(), values, strict=True)) for name, values in grid.values.items()
        }
        self._calls_left = 0

    def estimate(self) -> tuple[float, float]:
        """The share of the points that is allowed, and how many calls would settle them all."""
        answers, calls = [], []
        for point in _random_points(self._grid, _SAMPLE):
            self._keep_alive()
            is_allowed, read = self._ask(NOTHING_KNOWN, dict(point))
            answers.append(is_allowed)
            calls.append(min(self._grid.combinations(read), _SAMPLE * MOST_CALLS + 1))  # capped, to fit in a float
        return statistics.fmean(answers), statistics.fmean(calls)

    def tree(self, most_calls: int) -> Node:
        self._calls_left = most_calls
        is_allowed, read = self._ask(NOTHING_KNOWN, self._first_point)
        if not read:
            return self._grid.size if is_allowed else 0
        return self._split(NOTHING_KNOWN, read)

    def _ask(self, known: dict[str, Any], whole: dict[str, Any]) -> tuple[bool, list[str]]:
        """The answer, and the parameters other than those ``known`` that were read for it."""
        config = Watched(known)
        config.whole, config.read = whole, []
        return _accepts(self._where, config), config.read

    def _split(self, known: dict[str, Any], read: list[str]) -> Node:
        """The sub-grid that has the ``known`` values, at whose first point ``where`` has gone on to ``read``."""
        grid = self._grid
        names = tuple(read if grid.combinations(read) <= _BLOCK else read[:1])
        free = [name for name in grid.axes if name not in known and name not in names]
        points_in_child = grid.combinations(free)
        children: dict[int, Node] = {}
        *outer, inner = sorted(names, key=lambda name: len(grid.axes[name]))
        # With nothing left to watch, a plain config serves. That needs its parameters in the grid's order.
        point = dict(known) if free else {name: known.get(name) for name in grid.axes}
        for combination in itertools.product(*(self._by_offset[name] for name in outer)):
            start = 0
            for name, (offset, value) in zip(outer, combination, strict=True):
                start += offset
                point[name] = value
            if free:
                self._scan_sub_grids(point, inner, children, start=start, points_in_child=points_in_child)
            else:
                self._scan_points(point, inner, children, start=start)
        self._keep_alive()
        return branch(names, children, points=points_in_child * grid.combinations(names))

    def _scan_sub_grids(
        self, point: dict[str, Any], name: str, children: dict[int, Node], *, start: int, points_in_child: int
    ) -> None:
        """Adds a child for each value of one axis under which something is allowed."""
        settled = 0
        for offset, value in self._by_offset[name]:
            point[name] = value
            is_allowed, read = self._ask(point, self._first_point)
            if not read:
                settled += 1
                if is_allowed:
                    children[start + offset] = points_in_child
            elif child := self._split(point, read):
                children[start + offset] = child
        self._spend(settled)

    def _scan_points(self, point: dict[str, Any], name: str, children: dict[int, Node], *, start: int) -> None:
        """The same where each child is one point. Nearly all the time goes here, so ``_accepts`` is written out."""
        where = self._where
        for offset, value in self._by_offset[name]:
            point[name] = value
            try:
                if not where(Config(point)):
                    continue
            except Exception:
                pass
            children[start + offset] = 1
        self._spend(len(self._by_offset[name]))

    def _spend(self, calls: int) -> None:
        self._calls_left -= calls
        if self._calls_left < 0:
            raise _TooManyCalls
