"""Walks nested arguments and results: dicts, lists, tuples and objects with attributes."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]  # the indices, keys and attribute names that lead to a leaf

_NUMBERS = (bool, int, float, complex)


def is_torch(value: object) -> bool:
    """A workload that never imports torch must not pay for it, so this imports nothing."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_numpy(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's items by position, key or attribute. None for a leaf."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list) and value and all(type(item) in _NUMBERS for item in value):
        return None  # A list of numbers is compared as one array.
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_function = callable(value) and not hasattr(value, "parameters")  # A torch module is callable, but holds tensors.
    if is_function or is_torch(value) or is_numpy(value) or isinstance(value, types.ModuleType | type):
        return None
    return getattr(value, "__dict__", None) or None


def leaves(value: Any, path: Path = (), ancestors: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """``ancestors`` holds the ids of the containers above, so that one which holds itself is entered once."""
    items = children(value)
    if items is None:
        yield path, value
    elif id(value) not in ancestors:
        for name, item in items.items():
            yield from leaves(item, (*path, name), (*ancestors, id(value)))


def at(value: Any, path: Path) -> Any:
    """None if the path leads nowhere."""
    for name in path:
        value = (children(value) or {}).get(name)
    return value
