"""Caches for a serving process, which may have many threads, fork at any moment, and meet any number of shapes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

MAX_TOKENS = 1 << 17  # kinds of call that one cache remembers
_DROP_ONE_IN = 16


def make_room(cache: dict[Any, Any], limit: int) -> None:
    """Drops a few entries, of all ages, from a cache that is full.

    A program that cycles over slightly more keys than fit then still finds most of them. It would find none if the
    cache were emptied, or lost its oldest.
    """
    while len(cache) >= limit:
        for key in list(cache)[::_DROP_ONE_IN]:
            cache.pop(key, None)  # Another thread may be making room too.


if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Has no lock, as in Python 3.12. In 3.11 all instances share one, which a fork can leave locked for good."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
