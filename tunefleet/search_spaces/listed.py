"""A space that is a list of configs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from tunefleet.caching import cached_property
from tunefleet.model import Config, digest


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
        return _parse_listed, (self._texts,)

    @cached_property
    def _texts(self) -> str:
        return "\n".join(config.text for config in self._order)

    def find(self, config: Config) -> Config | None:
        """The member that a stored config stands for, with the user's own objects as its values."""
        return self._members.get(config)

    @cached_property
    def digest(self) -> str:
        """Identifies the space, whatever the order of its configs."""
        return digest(sorted(config.text for config in self._order))


@functools.lru_cache(maxsize=64)
def _parse_listed(texts: str) -> Listed:
    # Most cases of a job have the same space, and the cache lets them share one object.
    return Listed(map(Config.parse, texts.splitlines()))
