"""Spaces of configs: grids, which are never listed unless asked, and lists."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Config, canonical, digest, is_size, plain


class Grid:
    """The product of some axes. The last axis varies fastest."""

    def __init__(self, axes: Mapping[str, Iterable[Any]]) -> None:
        self._given: dict[str, list[Any]] = {}
        for name, values in axes.items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise BadInput(f"grid axis {name} must be a list of values: write {name}=[{values!r}]")
            self._given[name] = sorted(values, key=canonical) if isinstance(values, set | frozenset) else list(values)

    @functools.cached_property
    def axes(self) -> dict[str, dict[str, Any]]:
        """Each axis's values by their texts. Not before it is needed: a function's text covers all that it calls."""
        return {name: {canonical(value): value for value in values} for name, values in self._given.items()}

    @functools.cached_property
    def _values(self) -> list[list[Any]]:
        return [list(axis.values()) for axis in self.axes.values()]

    @functools.cached_property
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

    @functools.cached_property
    def digest(self) -> str:
        return digest({name: sorted(axis) for name, axis in self.axes.items()})


class Listed:
    """Configs given one by one, in their order and without repeats."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._given = list(configs)

    @functools.cached_property
    def _members(self) -> dict[Config, Config]:
        return {config: config for config in dict.fromkeys(self._given)}

    @functools.cached_property
    def _order(self) -> list[Config]:
        return list(self._members)

    @property
    def size(self) -> int:
        return len(self._order)

    @functools.cached_property
    def values(self) -> dict[str, list[Any]]:
        """The values that each parameter takes; None among them if some config lacks it."""
        names = sorted({name for config in self for name in config})
        return {name: list({repr(c.get(name)): c.get(name) for c in self}.values()) for name in names}

    def __iter__(self) -> Iterator[Config]:
        return iter(self._order)

    def __getitem__(self, index: int) -> Config:
        return self._order[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return _parse_listed, (tuple(config.text for config in self._order),)

    def find(self, config: Config) -> Config | None:
        """The member that a stored config stands for, with the user's own objects as its values."""
        return self._members.get(config)

    @functools.cached_property
    def digest(self) -> str:
        return digest(sorted(config.text for config in self._order))


@functools.lru_cache(maxsize=64)
def _parse_listed(texts: tuple[str, ...]) -> Listed:
    # The cases of a job mostly have one space, so they share one object.
    return Listed(map(Config.parse, texts))


Space = Grid | Listed


def grid(**axes: Iterable[Any]) -> Grid:
    """Every combination of the given values: ``grid(BM=[64, 128], num_warps=[4, 8])``."""
    return Grid(axes)


def edges(space: Space, config: Config) -> tuple[str, ...]:
    """The parameters that a config has at one end of a range of three or more, as ``BM=256 (largest)``."""
    found = []
    for name, values in space.values.items():
        sizes, value = list(filter(is_size, values)), config.get(name)
        # Below 1 there is nothing to try.
        if len(sizes) >= 3 and is_size(value) and (value == max(sizes) or value == min(sizes) not in (0, 1)):
            found.append(f"{name}={value} ({'largest' if value == max(sizes) else 'smallest'})")
    return tuple(found)


def compile_effort(config: Config) -> float:
    """Orders one kernel's configs by their likely compile time: each thread's share of a tile."""
    sizes = {name: abs(value) or 1 for name, value in config.items() if is_size(value)}
    return float(math.prod(1 / size if name in ("num_warps", "threads") else size for name, size in sizes.items()))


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
