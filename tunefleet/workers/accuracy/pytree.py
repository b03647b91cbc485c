"""Walks nested arguments and results."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

_NUMBERS = (bool, int, float, complex)


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_numpy(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's items by position, key or attribute. None for a leaf, as a flat list of numbers is."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        numbers = isinstance(value, list) and value and all(type(item) in _NUMBERS for item in value)
        return None if numbers else dict(enumerate(value))
    opaque = callable(value) and not hasattr(value, "parameters")  # Functions and kernels, but not torch modules.
    if opaque or is_torch(value) or is_numpy(value) or isinstance(value, types.ModuleType | type):
        return None
    return getattr(value, "__dict__", None) or None


def leaves(
    value: Any, path: tuple[Any, ...] = (), inside: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    items = children(value)
    if items is None:
        yield path, value
    elif id(value) not in inside:
        for name, item in items.items():
            yield from leaves(item, (*path, name), (*inside, id(value)))


def at(value: Any, path: tuple[Any, ...]) -> Any:
    for name in path:
        value = (children(value) or {}).get(name)
    return value
