"""A part of a grid, held as a decision tree, so that it can be counted, indexed and searched without being listed."""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tunefleet.caching import cached_property
from tunefleet.model import Config, canonical, digest
from tunefleet.search_spaces.grids import Grid


class Branch(NamedTuple):
    """Splits a sub-grid by the values of some axes. It has only the combinations under which some point is kept."""

    names: tuple[str, ...]  # of those axes
    offsets: tuple[int, ...]  # what each combination adds to a point's index in the grid, in rising order
    children: tuple[Node, ...]  # one for each offset
    ends: tuple[int, ...]  # how many points each child keeps, with those before it


# A number is a leaf: 0 if its sub-grid is left out, and else the size of that sub-grid, all of which is kept.
Node = Branch | int


def size_of(node: Node) -> int:
    return node if isinstance(node, int) else node.ends[-1]


def branch(names: tuple[str, ...], children: dict[int, Node], *, points: int) -> Node:
    """A node from its children by offset, none of them empty. ``points`` is the size of its whole sub-grid."""
    offsets = tuple(sorted(children))
    in_order = tuple(map(children.__getitem__, offsets))
    ends = tuple(itertools.accumulate(map(size_of, in_order)))
    kept = ends[-1] if ends else 0
    return kept if kept in (0, points) else Branch(names, offsets, in_order, ends)


class Sifted:
    """The points of a grid that a tree keeps. It does not change once it is made.

    Iteration is in the grid's order. Indices are in the tree's, which may be another.
    """

    def __init__(self, grid: Grid, root: Node) -> None:
        self.grid = grid
        self.root = root
        self.size = size_of(root)

    def __iter__(self) -> Iterator[Config]:
        if self.size:
            yield from map(self.grid.__getitem__, self._indices(self.root, 0, tuple(self.grid.axes)))

    def _indices(self, node: Node, start: int, free: tuple[str, ...]) -> Iterator[int]:
        """A node's points as indices of the grid, in rising order. ``free`` has the axes of its sub-grid."""
        if isinstance(node, int):
            return map(sum, itertools.product([start], *(self.grid.offsets[name].values() for name in free)))
        below = tuple(name for name in free if name not in node.names)
        if not below:
            return (start + offset for offset in node.offsets)
        children = zip(node.offsets, node.children, strict=True)
        runs = (self._indices(child, start + offset, below) for offset, child in children)
        splits_slowest_axes = below == free[len(node.names) :]  # Its children's indices then don't interleave.
        return itertools.chain.from_iterable(runs) if splits_slowest_axes else heapq.merge(*runs)

    def __getitem__(self, index: int) -> Config:
        if not 0 <= index < self.size:
            raise IndexError(index)
        node, in_grid, free = self.root, 0, dict(self.grid.axes)
        while isinstance(node, Branch):
            position = bisect.bisect_right(node.ends, index)
            index -= node.ends[position - 1] if position else 0
            in_grid += node.offsets[position]
            for name in node.names:
                del free[name]
            node = node.children[position]
        for name, axis in reversed(free.items()):
            index, position = divmod(index, len(axis))
            in_grid += position * self.grid.strides[name]
        return self.grid[in_grid]

    def find(self, config: Config) -> Config | None:
        """The member that a stored config stands for, with the user's own objects as its values."""
        if not self.size or config.keys() != self.grid.axes.keys():
            return None
        try:
            offsets = {name: axis[canonical(config[name])] for name, axis in self.grid.offsets.items()}
        except KeyError:
            return None
        node = self.root
        while isinstance(node, Branch):
            offset = sum(offsets[name] for name in node.names)
            position = bisect.bisect_left(node.offsets, offset)
            if position == len(node.offsets) or node.offsets[position] != offset:
                return None
            node = node.children[position]
        return self.grid[sum(offsets.values())]

    @cached_property
    def values(self) -> dict[str, list[Any]]:
        """The values that each parameter takes in the points that are kept."""
        grid = self.grid
        used: dict[str, set[int]] = {name: set() for name in grid.axes}  # as positions along the axis
        seen: set[int] = set()  # Branches may share a child.

        def visit(node: Node, free: frozenset[str]) -> None:
            free = frozenset(name for name in free if len(used[name]) < len(grid.axes[name]))
            if not free or id(node) in seen:
                return
            if isinstance(node, int):
                for name in free:
                    used[name].update(range(len(grid.axes[name])))
                return
            seen.add(id(node))
            for name in free.intersection(node.names):
                used[name].update(offset // grid.strides[name] % len(grid.axes[name]) for offset in node.offsets)
            if below := free.difference(node.names):
                for child in node.children:
                    visit(child, below)

        if self.size:
            visit(self.root, frozenset(grid.axes))
        return {name: [values[at] for at in sorted(used[name])] for name, values in grid.values.items()}

    @cached_property
    def digest(self) -> str:
        """Equal only for equal spaces. It changes with the order of the grid's values, and of the tree's axes."""
        known: dict[int, str] = {}  # Branches may share a child.

        def of(node: Node) -> str:
            if isinstance(node, int):
                return ""
            if id(node) not in known:
                known[id(node)] = digest(node.names, repr(node.offsets), ",".join(map(of, node.children)))
            return known[id(node)]

        return digest([[name, *axis] for name, axis in self.grid.axes.items()], self.size, of(self.root))

    @cached_property
    def _pickled(self) -> bytes:
        import pickle  # Imported late to keep `import tunefleet` fast.

        return pickle.dumps((self.grid, self.root))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._pickled,)


@functools.lru_cache(maxsize=64)
def _unpickle(data: bytes) -> Sifted:
    # Many cases of a job have the same space, and the cache lets them share one object.
    import pickle

    return Sifted(*pickle.loads(data))
