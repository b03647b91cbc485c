"""What ``+`` makes of grids and lists: a list if that is short, and else a stand-in that lists nothing."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

LISTED_UP_TO = 50_000  # No grid with more points is ever listed.


class LazySequence:
    """Items that are made when they are asked for. There may be more of them than ``len`` can report."""

    @property
    def size(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return self.size

    def __bool__(self) -> bool:
        return self.size > 0

    def __add__(self, other: Iterable[Any]) -> list[Any] | Sum:
        return _add(self, other)

    def __radd__(self, other: Iterable[Any]) -> list[Any] | Sum:
        return _add(other, self)


class Sum(LazySequence, Sequence[Any]):
    """Grids and lists, one after another, repeats included. It reads as a list does, and its user may add to it."""

    def __init__(self, terms: Iterable[Iterable[Any]]) -> None:
        self.parts: list[LazySequence | list[Any]] = []
        for term in terms:
            self.extend(term)

    def extend(self, items: Iterable[Any]) -> None:
        if isinstance(items, Sum):
            self.parts += items.parts
        elif isinstance(items, LazySequence):
            self.parts.append(items)
        elif self.parts and isinstance(self.parts[-1], list):
            self.parts[-1] = [*self.parts[-1], *items]  # a new list, since another sum may share the old one
        else:
            self.parts.append(list(items))

    def append(self, item: Any) -> None:
        self.extend([item])

    @property
    def size(self) -> int:
        return sum(map(_size_of, self.parts))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.parts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(self.size)[index]]
        index = range(self.size)[index]  # This counts a negative index from the end, and raises for a bad one.
        for part in self.parts:
            if index < _size_of(part):
                return part[index]
            index -= _size_of(part)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sum | list):
            return NotImplemented
        return self.size == _size_of(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


def _size_of(part: LazySequence | list[Any]) -> int:
    return len(part) if isinstance(part, list) else part.size


def _add(first: Iterable[Any], second: Iterable[Any]) -> list[Any] | Sum:
    total = Sum([first, second])
    return list(total) if total.size <= LISTED_UP_TO else total
