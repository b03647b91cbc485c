"""Tells whether any of many bans covers a config on a key, in a time that hardly grows with their number."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunefleet.model import Config, Key, is_size
from tunefleet.runtime.keys import has_fields


class _Patterns:
    """Holds a list of patterns, each of which gives values for some fields. Any thread may ask which ones match.

    A set of patterns is an integer with a bit for each.
    """

    def __init__(self, patterns: Sequence[Mapping[str, Any]]) -> None:
        self._patterns = patterns
        self._all = (1 << len(patterns)) - 1
        self._naming: dict[str, int] = defaultdict(int)  # those that give a value for a field
        self._by_size: dict[tuple[str, float], int] = defaultdict(int)
        self._by_option: dict[tuple[str, str], int] = {}  # filled as options are met, of which there are few
        for position, pattern in enumerate(patterns):
            for name, value in pattern.items():
                self._naming[name] |= 1 << position
                if is_size(value):
                    self._by_size[name, value] |= 1 << position

    def matching(self, fields: Mapping[str, Any]) -> int:
        """The patterns for which ``has_fields`` holds."""
        found = self._all
        for name, naming in self._naming.items():
            agreeing = self._agreeing(name, fields[name]) if name in fields else 0
            found &= agreeing | ~naming
        return found

    def _agreeing(self, name: str, value: Any) -> int:
        if is_size(value):
            return self._by_size.get((name, value), 0)
        option = (name, repr(value))
        if option not in self._by_option:
            self._by_option[option] = sum(
                1 << position
                for position, pattern in enumerate(self._patterns)
                if name in pattern and has_fields({name: value}, {name: pattern[name]})
            )
        return self._by_option[option]


class BanIndex:
    """Holds bans, each as the fields that a key and a config must have to be ruled out. It never changes."""

    def __init__(self, bans: Sequence[tuple[Key, Config]]) -> None:
        self._keys = _Patterns([key for key, _ in bans])
        self._configs = _Patterns([config for _, config in bans])
        self._by_config_text: dict[str, int] = {}

    def forbids(self, key: Key, config: Config) -> bool:
        on_key = self._keys.matching(key)
        return bool(on_key and on_key & self._configs.matching(config))

    def forbidden(self, key: Key, config_texts: Iterable[str]) -> list[str]:
        """Those of the configs that are banned on a key."""
        on_key = self._keys.matching(key)
        if not on_key:
            return []
        return [text for text in config_texts if on_key & self._on_config(text)]

    def _on_config(self, text: str) -> int:
        if text not in self._by_config_text:
            self._by_config_text[text] = self._configs.matching(Config.parse(text))
        return self._by_config_text[text]
