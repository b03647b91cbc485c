"""A grid, which can be indexed and searched without being listed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tunefleet.caching import cached_property
from tunefleet.errors import BadInput
from tunefleet.model import Config, canonical, digest, plain
from tunefleet.search_spaces.sums import LazySequence


class Grid(LazySequence):
    """The product of some axes. The last axis varies fastest. It does not change once it is made."""

    def __init__(self, axes: Mapping[str, Iterable[Any]]) -> None:
        self._given: dict[str, list[Any]] = {}
        for name, values in axes.items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise BadInput(f"grid axis {name} must be a list of values: write {name}=[{values!r}]")
            self._given[name] = sorted(values, key=canonical) if isinstance(values, set | frozenset) else list(values)

    @cached_property
    def axes(self) -> dict[str, dict[str, Any]]:
        """Each axis's values, by their canonical texts.

        This waits for its first use because a value may be a function. Its text covers all the code that it calls,
        which may not be defined yet when the grid is made.
        """
        return {name: {canonical(value): value for value in values} for name, values in self._given.items()}

    @cached_property
    def _values(self) -> list[list[Any]]:
        return [list(axis.values()) for axis in self.axes.values()]

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self._values)) if self.axes else 0

    @cached_property
    def strides(self) -> dict[str, int]:
        """How far one step along each axis moves a point's index."""
        lengths = list(map(len, self._values))
        return {name: math.prod(lengths[number + 1 :]) for number, name in enumerate(self.axes)}

    @cached_property
    def offsets(self) -> dict[str, dict[str, int]]:
        """What each value adds to a point's index, by its axis and its canonical text."""
        return {
            name: {text: position * self.strides[name] for position, text in enumerate(axis)}
            for name, axis in self.axes.items()
        }

    def combinations(self, names: Iterable[str]) -> int:
        """How many combinations these axes have."""
        return math.prod(len(self.axes[name]) for name in names)

    def __iter__(self) -> Iterator[Config]:
        if self.size:
            for values in itertools.product(*self._values):
                yield Config(zip(self.axes, values, strict=True))

    def __getitem__(self, index: int) -> Config:
        if not 0 <= index < self.size:
            raise IndexError(index)
        picked = []
        for values in reversed(self._values):
            index, position = divmod(index, len(values))
            picked.append(values[position])
        return Config(zip(self.axes, reversed(picked), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        # Only plain values are pickled, because the driver must not import the user's code.
        return Grid, (plain(self.values),)

    def __repr__(self) -> str:
        return f"grid({', '.join(f'{name}={values!r}' for name, values in self.values.items())})"

    @property
    def values(self) -> dict[str, list[Any]]:
        return dict(zip(self.axes, self._values, strict=True))

    def find(self, config: Config) -> Config | None:
        """The member that a stored config stands for, with the user's own objects as its values."""
        if config.keys() != self.axes.keys():
            return None
        try:
            return Config({name: axis[canonical(config[name])] for name, axis in self.axes.items()})
        except KeyError:
            return None

    @cached_property
    def digest(self) -> str:
        """Identifies the space, whatever the order of its values."""
        return digest({name: sorted(axis) for name, axis in self.axes.items()})
