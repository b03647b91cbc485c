"""Makes a space from what the user gives, and answers questions about any kind of space.

Every kind has ``size``, ``[index]``, iteration, ``find``, ``values`` and ``digest``. Only ``Listed`` holds configs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Config, canonical, is_size
from tunefleet.search_spaces.grids import Grid as Grid
from tunefleet.search_spaces.joined import Joined as Joined
from tunefleet.search_spaces.listed import Listed as Listed
from tunefleet.search_spaces.sifted import Sifted
from tunefleet.search_spaces.sums import Sum

_THREAD_PARAMETERS = ("num_warps", "threads")

Space = Grid | Listed | Sifted | Joined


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
    """The parameters that a config has at one end of their range, as ``BM=256 (largest)``. A wider range may help.

    Of only two values, either is at an end, which says less. They are called ``larger`` and ``smaller``.
    """
    found = []
    for name, values in space.values.items():
        sizes = list(filter(is_size, values))
        value = config.get(name)
        if len(sizes) < 2 or not is_size(value):
            continue
        high, low = ("largest", "smallest") if len(sizes) > 2 else ("larger", "smaller")
        if value == max(sizes):
            found.append(f"{name}={value} ({high})")
        elif value == min(sizes) and value not in (0, 1):  # Below those there is nothing to try.
            found.append(f"{name}={value} ({low})")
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
    """A space from a grid, a list of dicts or ``triton.Config``s, or a sum of those."""
    if isinstance(value, Space):
        return value
    if isinstance(value, Sum):
        return Joined(part if isinstance(part, Grid) else Listed(map(as_config, part)) for part in value.parts)
    if isinstance(value, Mapping):
        raise BadInput("a space can't be one dict: write tunefleet.grid(**axes), or a list of dicts")
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise BadInput(f"a space must be tunefleet.grid(...) or a list of dicts or triton.Configs, not {value!r}")
    return Listed(map(as_config, value))
