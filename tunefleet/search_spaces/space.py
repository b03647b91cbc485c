"""The two kinds of space: a grid, which can be indexed and searched without being listed, and a list of configs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tunefleet.caching import cached_property
from tunefleet.errors import BadInput
from tunefleet.model import Config, canonical, digest, is_size, plain

_MIN_VALUES_FOR_EDGE = 3  # With fewer, every value is at an edge.
_THREAD_PARAMETERS = ("num_warps", "threads")


class Grid:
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

    def __len__(self) -> int:
        return self.size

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

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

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


class Listed:
    """Configs given one by one, in their order and without repeats. It does not change once it is made."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._given = list(configs)

    @cached_property
    def _members(self) -> dict[Config, Config]:
        return {config: config for config in dict.fromkeys(self._given)}

    @cached_property
    def _order(self) -> list[Config]:
        return list(self._members)

    @property
    def size(self) -> int:
        return len(self._order)

    @cached_property
    def values(self) -> dict[str, list[Any]]:
        """The values that each parameter takes; None among them if some config lacks it."""
        names = sorted({name for config in self for name in config})
        values = {}
        for name in names:
            distinct = {repr(config.get(name)): config.get(name) for config in self}  # By repr, as True equals 1.
            values[name] = list(distinct.values())
        return values

    def __iter__(self) -> Iterator[Config]:
        return iter(self._order)

    def __getitem__(self, index: int) -> Config:
        return self._order[index]

    def __reduce__(self) -> tuple[Any, ...]:
        # Only texts are pickled, because the driver must not import the user's code.
        return _parse_listed, (tuple(config.text for config in self._order),)

    def find(self, config: Config) -> Config | None:
        """The member that a stored config stands for, with the user's own objects as its values."""
        return self._members.get(config)

    @cached_property
    def digest(self) -> str:
        """Identifies the space, whatever the order of its configs."""
        return digest(sorted(config.text for config in self._order))


@functools.lru_cache(maxsize=64)
def _parse_listed(texts: tuple[str, ...]) -> Listed:
    # Most cases of a job have the same space, and the cache lets them share one object.
    return Listed(map(Config.parse, texts))


Space = Grid | Listed


def grid(**axes: Iterable[Any]) -> Grid:
    """Every combination of the given values: ``grid(BM=[64, 128], num_warps=[4, 8])``."""
    return Grid(axes)


def with_own_values(space: Space, config: Config) -> Config:
    """A stored config that the space lacks, with the user's own dtypes, functions and tuples as its values."""
    own = {}
    for name, value in config.items():
        if type(value) in (str, list, dict):
            text = canonical(value)
            own[name] = next((each for each in space.values.get(name, ()) if canonical(each) == text), value)
    return Config(config, **own) if own else config


def edges(space: Space, config: Config) -> tuple[str, ...]:
    """The parameters that a config has at one end of their range, as ``BM=256 (largest)``. A wider range may help."""
    found = []
    for name, values in space.values.items():
        sizes = list(filter(is_size, values))
        value = config.get(name)
        if len(sizes) < _MIN_VALUES_FOR_EDGE or not is_size(value):
            continue
        if value == max(sizes):
            found.append(f"{name}={value} (largest)")
        elif value == min(sizes) and value not in (0, 1):  # Below those there is nothing to try.
            found.append(f"{name}={value} (smallest)")
    return tuple(found)


def compile_effort(config: Config) -> float:
    """A number that orders one kernel's configs by their likely compile time.

    It estimates each thread's share of a tile, as the product of the config's sizes divided by its thread count.
    """
    sizes = {name: abs(value) or 1 for name, value in config.items() if is_size(value)}
    return float(math.prod(1 / size if name in _THREAD_PARAMETERS else size for name, size in sizes.items()))


def as_config(value: Any) -> Config:
    """A config from a mapping or a ``triton.Config``."""
    if isinstance(value, Config):
        return value
    if hasattr(value, "all_kwargs"):
        if getattr(value, "pre_hook", None) is not None:
            raise BadInput("a triton.Config in a space can't have a pre_hook: do that work in the function itself")
        value = value.all_kwargs()
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise BadInput(f"a config must be a dict with string keys or a triton.Config, not {value!r}")
    return Config(value)


def as_space(value: Any) -> Space:
    """A space from a grid, or from a list of dicts or ``triton.Config``s."""
    if isinstance(value, Grid | Listed):
        return value
    if isinstance(value, Mapping):
        raise BadInput("a space can't be one dict: write tunefleet.grid(**axes), or a list of dicts")
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise BadInput(f"a space must be tunefleet.grid(...) or a list of dicts or triton.Configs, not {value!r}")
    return Listed(map(as_config, value))
