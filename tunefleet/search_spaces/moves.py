"""Moves from one config to others near it. The space may lack the configs that they lead to."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Container, Iterator
from typing import Any

from tunefleet.model import Config, is_size

Axes = dict[str, list[Any]]  # the values of each parameter

_MAX_AXES_TO_MUTATE = 3
_MAX_VALUES = 32  # of one axis, that are tried one by one


def mutated(config: Config, axes: Axes, rng: random.Random) -> Config:
    """Moves a few parameters along their axes. Short moves are the likeliest, and they wrap round."""
    changed = {}
    for name in rng.choices(list(axes), k=rng.randint(1, _MAX_AXES_TO_MUTATE)):
        values = axes[name]
        index = values.index(config[name]) if config.get(name) in values else 0
        direction = rng.choice((-1, 1))
        steps = math.ceil(len(values) ** rng.random() / 2)
        changed[name] = values[(index + direction * steps) % len(values)]
    return Config({**config, **changed})


def single_changes(config: Config, axes: Axes) -> Iterator[Config]:
    """Changes one parameter to any other value. A long axis gives values from all along it."""
    for name, values in axes.items():
        for value in values[:: math.ceil(len(values) / _MAX_VALUES)]:
            yield Config({**config, name: value})


def single_steps(config: Config, axes: Axes) -> Iterator[Config]:
    """Changes one parameter: a number to the next value down and up, and anything else to its other values."""
    for name, values in axes.items():
        if all(map(is_size, values)):
            values = [_next_value(config.get(name), values, down) for down in (True, False)]
        for value in values[:_MAX_VALUES]:
            yield Config({**config, name: value})


def paired_steps(config: Config, axes: Axes) -> Iterator[Config]:
    """Changes two numbers, both to the next value down or both to the next value up."""
    for down in (True, False):
        steps = [(name, _next_value(config.get(name), values, down)) for name, values in axes.items()]
        possible = [(name, value) for name, value in steps if value is not None]
        for pair in itertools.combinations(possible, 2):
            yield Config({**config, **dict(pair)})


def trades(config: Config, axes: Axes, failed: Container[Config]) -> Iterator[Config]:
    """Where one number's next value up has failed, takes that step and pays for it with a step down in another."""
    for name, values in axes.items():
        larger = Config({**config, name: _next_value(config.get(name), values, down=False)})
        if larger in failed:
            for other in axes:
                if other != name:
                    yield Config({**larger, other: _next_value(config.get(other), axes[other], down=True)})


def _next_value(current: Any, values: list[Any], down: bool) -> Any:
    """The value after ``current`` along a numeric axis. None at its end, and for any other axis."""
    if not is_size(current) or not all(map(is_size, values)):
        return None
    if down:
        return max((value for value in values if value < current), default=None)
    return min((value for value in values if value > current), default=None)
