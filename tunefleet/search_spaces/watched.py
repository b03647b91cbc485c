"""A config that notes which of its parameters are read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tunefleet.model import Config

# The start of every ``known``. C code such as `json.dumps` takes an empty dict at its word, and calls no method of it.
NOTHING_KNOWN: dict[Any, Any] = {object(): None}


def _reading_all(name: str) -> Callable[..., Any]:
    inherited = getattr(Config, name)

    def method(self: Watched, *args: Any) -> Any:
        self.read.extend(each for each in self.whole if not dict.__contains__(self, each))
        values = {each: dict.get(self, each, value) for each, value in self.whole.items()}
        dict.clear(self)  # It must have them in the grid's order.
        dict.update(self, values)
        return inherited(self, *args)

    return method


class Watched(Config):
    """To its reader it is a whole config, but it starts with only the values whose reading is of no interest.

    Its maker sets both attributes. Any other value is fetched from ``whole``, and its name is then added to ``read``.
    """

    __slots__ = ("read", "whole")
    read: list[str]
    whole: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        value = self.whole[name]
        dict.__setitem__(self, name, value)
        self.read.append(name)
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.whole else default

    def __contains__(self, name: object) -> bool:
        return name in self.whole

    def __len__(self) -> int:
        return len(self.whole)

    __iter__ = _reading_all("__iter__")
    __reversed__ = _reading_all("__reversed__")
    __eq__ = _reading_all("__eq__")
    __hash__ = _reading_all("__hash__")
    __or__ = _reading_all("__or__")
    __ror__ = _reading_all("__ror__")
    __repr__ = _reading_all("__repr__")
    copy = _reading_all("copy")
    items = _reading_all("items")
    keys = _reading_all("keys")
    values = _reading_all("values")
