"""Joins the sections that several tables, versions or toolchains have for one kernel on one device model."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from tunefleet.caching import cached_property
from tunefleet.model import Config, Key
from tunefleet.runtime.lookup import Choice, Entry, Section, shape_failures_between


class MergedSection(Section):
    """Holds some sections, and answers with the keys of them all. It reads an entry only when it is asked for."""

    def __init__(self, parts: Sequence[Section], *, judges: Sequence[Section]) -> None:
        """A key is answered by the first of ``parts`` that has a winner for it which is not banned.

        The bans and failures of ``judges`` hold for all.
        """
        self._parts = parts
        self._judges = judges
        self._first_part_of = {key: part for part in reversed(parts) for key in part.keys}
        # A rule that was fitted to more keys is the better one. The order of the tables has no say in it.
        by_size = sorted(parts, key=lambda part: (len(part.keys), repr(sorted(part.rules.items()))))
        super().__init__(
            kernel=parts[0].kernel,
            fingerprint=parts[0].fingerprint,
            target=parts[0].target,
            default=parts[0].default,
            keys=list(self._first_part_of),
            entries=self._entries,
            rules={name: rule for part in by_size for name, rule in part.rules.items()},
        )

    def forbids(self, key: Key, config: Config) -> bool:
        return any(part.forbids(key, config) for part in self._judges)

    def _part_for(self, key: Key) -> Section:
        if any(part.bans for part in self._judges):
            for part in self._parts:
                if key in part.keys and not self.forbids(key, part.entries([key])[0].config):
                    return part
        return self._first_part_of[key]

    def _entries(self, keys: Sequence[Key]) -> list[Entry]:
        return [entry for key in keys for entry in self._part_for(key).entries([key])]

    def has_passed(self, key: Key, config_texts: Collection[str]) -> bool:
        return self._part_for(key).has_passed(key, config_texts)

    def refuses(self, key: Key, config: Config) -> bool:
        return any(part.refuses(key, config) for part in self._judges)

    def refuses_default(self, config: Config, key: Key) -> bool:
        return any(part.refuses_default(config, key) for part in self._judges)

    def choices(self, key: Key) -> Iterator[Choice]:
        for choice in super().choices(key):
            if choice.match != "exact" or not self._is_disproved(key, choice.config):
                yield choice

    def _is_disproved(self, key: Key, winner: Config) -> bool:
        """Every part's winner may be banned. Or it has failed with a toolchain that suits this process better."""
        target = self._part_for(key).target
        better = itertools.takewhile(lambda part: part.target != target, self._judges)
        return self.forbids(key, winner) or any(part.refuses(key, winner) for part in better)

    @cached_property
    def outside_space(self) -> Collection[str]:
        return {text for part in self._parts for text in part.outside_space}

    @cached_property
    def shape_failures(self) -> Mapping[str, Key]:
        found = [part.shape_failures for part in self._parts]
        for failing, passing in itertools.permutations(self._parts, 2):
            if (failing.fingerprint, failing.target) == (passing.fingerprint, passing.target):
                found.append(shape_failures_between(failing, passing))
        pairs = sorted((pair for each in found for pair in each.items()), key=lambda pair: (pair[0], pair[1].text))
        return dict(pairs)
