"""A space made of several, such as a large grid and a list, none of which is listed."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tunefleet.caching import cached_property
from tunefleet.model import Config, canonical, digest
from tunefleet.search_spaces.grids import Grid
from tunefleet.search_spaces.listed import Listed
from tunefleet.search_spaces.sifted import Branch, Node, Sifted, branch

Part = Grid | Listed | Sifted
_Box = Mapping[str, Collection[int]]  # a sub-grid, as the offsets of the values that it has on each axis


class Joined:
    """The configs of its parts, in their order and without repeats. It does not change once it is made.

    Parts that are ``Sifted`` must have been so by one ``where``, which the other parts' configs have passed too.
    """

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts = list(parts)

    @cached_property
    def _disjoint(self) -> list[Part]:
        """Each part, less what the earlier ones have."""
        parts = (_without(part, self.parts[:number]) for number, part in enumerate(self.parts) if part.size)
        return [part for part in parts if part.size]

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self._disjoint)

    def __iter__(self) -> Iterator[Config]:
        return itertools.chain.from_iterable(self._disjoint)

    def __getitem__(self, index: int) -> Config:
        for part in self._disjoint:
            if 0 <= index < part.size:
                return part[index]
            index -= part.size
        raise IndexError(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.parts,)

    def find(self, config: Config) -> Config | None:
        """The member that a stored config stands for, with the user's own objects as its values."""
        for part in self.parts:
            if (found := part.find(config)) is not None:
                return found
        return None

    @cached_property
    def values(self) -> dict[str, list[Any]]:
        """The values that each parameter takes; None among them if some config lacks it."""
        of_parts = [part.values for part in self._disjoint]
        values = {}
        for name in sorted({name for each in of_parts for name in each}):
            # By repr, as True equals 1.
            distinct = {repr(value): value for each in of_parts for value in each.get(name, [None])}
            values[name] = list(distinct.values())
        return values

    @cached_property
    def digest(self) -> str:
        """Equal only for equal spaces."""
        return digest("joined", sorted(part.digest for part in self.parts if part.size))


def _without(part: Part, others: Sequence[Part]) -> Part:
    if isinstance(part, Listed):
        return Listed(config for config in part if all(other.find(config) is None for other in others))
    grid, root = (part, part.size) if isinstance(part, Grid) else (part.grid, part.root)
    boxes = [box for other in others for box in _overlaps(grid, other)]
    return Sifted(grid, _cut_out(grid, root, boxes)) if boxes else part


def _overlaps(grid: Grid, other: Part) -> Iterator[_Box]:
    """What the other part has of the grid. What ``where`` took out of that part counts, since it is out of all."""
    of_other: Iterable[Mapping[str, Collection[str]]]
    if isinstance(other, Listed):
        of_other = ({name: [canonical(value)] for name, value in config.items()} for config in other)
    else:
        of_other = [other.axes if isinstance(other, Grid) else other.grid.axes]
    for axes in of_other:
        if axes.keys() == grid.axes.keys():
            box = {name: {own[text] for text in axes[name] if text in own} for name, own in grid.offsets.items()}
            if all(box.values()):
                yield box


def _cut_out(grid: Grid, root: Node, boxes: Sequence[_Box]) -> Node:
    """The tree without the boxes' points. Below, ``inside`` numbers the boxes that reach into a node's sub-grid."""

    @functools.cache  # The values that the same boxes have then share one child, which keeps the tree small.
    def of_leaf(free: tuple[str, ...], inside: tuple[int, ...]) -> Node:
        if not inside:
            return grid.combinations(free)
        if not free:
            return 0
        by_offset = defaultdict(list)
        for number in inside:
            for offset in boxes[number][free[0]]:
                by_offset[offset].append(number)
        children = ((offset, of_leaf(free[1:], tuple(by_offset[offset]))) for offset in grid.offsets[free[0]].values())
        return branch(free[:1], {offset: child for offset, child in children if child}, points=grid.combinations(free))

    def of_node(node: Node, free: tuple[str, ...], inside: tuple[int, ...]) -> Node:
        if not inside:
            return node
        if not isinstance(node, Branch):
            return of_leaf(free, inside)
        below = tuple(name for name in free if name not in node.names)
        children = {}
        for offset, child in zip(node.offsets, node.children, strict=True):
            reaching = inside
            for name in node.names:
                along = offset // grid.strides[name] % len(grid.axes[name]) * grid.strides[name]
                reaching = tuple(number for number in reaching if along in boxes[number][name])
            if left := of_node(child, below, reaching):
                children[offset] = left
        return branch(node.names, children, points=grid.combinations(free))

    return of_node(root, tuple(grid.axes), tuple(range(len(boxes))))
