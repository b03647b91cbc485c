"""The one lookup behind ``tunefleet best`` and the serving runtime."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.model import Config, Key, Target, is_size, key_family, key_position
from tunefleet.runtime.keys import has_fields
from tunefleet.runtime.nearest import PointIndex

FAILED = math.inf
LEADERS = 16  # Each tuned key puts forward this many of its configs for the shapes around it.


@dataclass(frozen=True)
class Entry:
    """One tuned key."""

    key: Key
    config: Config
    time_us: float | None
    verified: bool
    slowdowns: Mapping[str, float]  # by config text, the least first; FAILED for a failure
    untried: float  # the slowdown to expect of a config that is not listed

    @classmethod
    def of(cls, key: Key, config: Config, time_us: float, verified: bool, slowdowns: Mapping[str, float]) -> Entry:
        rounded = {text: slowdown if slowdown == FAILED else round(slowdown, 3) for text, slowdown in slowdowns.items()}
        ranked = sorted(
            {**rounded, config.text: 1.0}.items(), key=lambda item: (item[1], item[0] != config.text, item[0])
        )
        passed = [slowdown for _, slowdown in ranked if slowdown < FAILED]
        # A search leaves out what looks poor, so an untried config is taken to be well down the list.
        return cls(key, config, time_us, verified, dict(ranked), max(passed[len(passed) * 3 // 4], 1.1))

    def leaders(self) -> list[str]:
        return [text for text, slowdown in itertools.islice(self.slowdowns.items(), LEADERS) if slowdown < FAILED]


@dataclass(frozen=True)
class Rule:
    """How much each tuned shape says about one that was not tuned."""

    neighbours: int = 6
    power: float = 3.0  # A neighbour's weight is its distance to the minus this.
    scales: tuple[float, ...] = ()  # for the key's sizes, in the order of their names; all 1 if empty

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Rule:
        return cls(
            max(1, int(data["neighbours"])), min(abs(float(data["power"])), 16), tuple(map(float, data["scales"]))
        )

    def place(self, key: Key) -> tuple[float, ...]:
        position = key_position(key)
        return tuple(map(float.__mul__, position, self.scales)) if len(self.scales) == len(position) else position

    def weights(self, distances: Sequence[float]) -> list[float]:
        raw = [max(distance, 1e-3) ** -self.power for distance in distances]
        return [weight / sum(raw) for weight in raw]


@dataclass(frozen=True)
class Choice:
    config: Config
    match: str
    section: Section
    neighbours: Sequence[tuple[Entry, float]]  # with their weights
    expected: float = 1.0  # slowdown

    def why(self) -> str:
        if self.match == "exact":
            return "this key was tuned on this device model"
        shapes = ", ".join(f"{sizes_of(entry.key)} ({weight:.0%})" for entry, weight in self.neighbours)
        where = f" on {self.section.target.device}" if self.match == "other-device" else ""
        return f"least expected slowdown ({self.expected:.3f}) over the nearest tuned shapes{where}: {shapes}"


def sizes_of(key: Key) -> str:
    return " ".join(f"{name}={value}" for name, value in key.items() if is_size(value))


def family_name(key: Key) -> str:
    return " ".join(f"{name}={value}" if value else name for name, value in key_family(key))


def ranked(neighbours: Sequence[tuple[Entry, float]]) -> list[tuple[float, str]]:
    """The neighbours' leaders by their weighted mean log slowdown. One that has failed on any of them is left out."""
    texts = list({text for entry, _ in neighbours for text in entry.leaders()})
    scores = [0.0] * len(texts)
    for entry, weight in neighbours:
        known, untried, log = entry.slowdowns.get, entry.untried, math.log
        scores = [score + weight * log(known(text, untried)) for score, text in zip(scores, texts, strict=True)]
    return sorted(pair for pair in zip(scores, texts, strict=True) if pair[0] < FAILED)


class Section:
    """The tuned keys of one version of a kernel on one target."""

    def __init__(
        self,
        kernel: str,
        fingerprint: str,
        target: Target,
        default: Config | None,
        keys: Sequence[Key],
        entries: Callable[[Sequence[Key]], Sequence[Entry]],
        rules: Mapping[str, Rule],
    ) -> None:
        """``entries`` fetches some keys' entries, so that a query of a store need not read them all."""
        self.kernel, self.fingerprint, self.target, self.default = kernel, fingerprint, target, default
        self.keys, self.entries, self.rules = dict.fromkeys(keys), entries, rules
        self.bans: Sequence[tuple[Key, Config]] = ()  # the fields that a key and a config must have to be ruled out
        self._indexes: dict[Any, tuple[list[Key], Rule, PointIndex]] | None = None

    @functools.cached_property
    def failures(self) -> Mapping[Key, Collection[str]]:
        """What has failed on the keys that were tried and have no winner."""
        return {}

    @functools.cached_property
    def default_is_wrong(self) -> bool:
        """Whether the default has given a wrong result, or crashed, on any key."""
        return False

    def with_entries(self, entries: Sequence[Entry]) -> Section:
        section = Section.of(self.kernel, self.fingerprint, self.target, self.default, entries, self.rules)
        section.failures, section.default_is_wrong, section.bans = self.failures, self.default_is_wrong, self.bans
        return section

    def forbids(self, key: Key, config: Config) -> bool:
        return any(has_fields(key, fields) and has_fields(config, values) for fields, values in self.bans)

    def refuses(self, key: Key, config: Config) -> bool:
        return config.text in self.failures.get(key, ()) or self.forbids(key, config)

    def refuses_default(self, config: Config, key: Key) -> bool:
        return self.refuses(key, config) or (config == self.default and self.default_is_wrong)

    @staticmethod
    def of(
        kernel: str,
        fingerprint: str,
        target: Target,
        default: Config | None,
        entries: Sequence[Entry],
        rules: Mapping[str, Rule],
    ) -> Section:
        by_key = {entry.key: entry for entry in entries}
        return Section(
            kernel, fingerprint, target, default, list(by_key), lambda keys: [by_key[key] for key in keys], rules
        )

    def families(self) -> list[list[Key]]:
        """The keys that differ only in their sizes, in order."""
        families: dict[Any, list[Key]] = {}
        for key in self.keys:
            families.setdefault(key_family(key), []).append(key)
        return [sorted(families[family], key=lambda key: (key_position(key), key.text)) for family in sorted(families)]

    def sorted_keys(self) -> list[Key]:
        return [key for family in self.families() for key in family]

    def index(self) -> dict[Any, tuple[list[Key], Rule, PointIndex]]:
        if self._indexes is None:
            rules = ((keys, self.rules.get(family_name(keys[0]), Rule())) for keys in self.families())
            self._indexes = {
                key_family(keys[0]): (keys, rule, PointIndex(list(map(rule.place, keys)))) for keys, rule in rules
            }
        return self._indexes

    def choices(self, key: Key) -> Iterator[Choice]:
        """The best first. Never from a key that differs in anything but its sizes."""
        if key in self.keys:
            (entry,) = self.entries([key])
            yield Choice(entry.config, "exact", self, [(entry, 1.0)])
        family = self.index().get(key_family(key))
        if family is None:
            return
        keys, rule, index = family
        # Should the caller refuse all that the nearest shapes put forward, those further off get a say.
        for count in (rule.neighbours, 4 * rule.neighbours):
            near = index.nearest(rule.place(key), count)
            entries = self.entries([keys[position] for _, position in near])
            neighbours = list(zip(entries, rule.weights([distance for distance, _ in near]), strict=True))
            for score, text in ranked(neighbours):
                yield Choice(Config.parse(text), "nearest", self, neighbours, math.exp(score))
            # What has failed on a further shape may still do here, as long as it is right on the nearest.
            for entry in entries:
                if entries[0].slowdowns.get(entry.config.text) != FAILED:
                    yield Choice(entry.config, "nearest", self, [(entry, 1.0)])


def lookup(own: Sequence[Section], others: Sequence[Section], key: Key) -> Iterator[Choice]:
    """From the device model's own sections, and then from those of other models of its architecture."""
    for section in own:
        yield from (c for c in section.choices(key) if c.match == "exact" or not section.refuses(key, c.config))
    for section in sorted(others, key=lambda section: (key not in section.keys, section.target.device)):
        for choice in section.choices(key):
            if any(other.refuses(key, choice.config) for other in (*own, section)):
                continue
            yield Choice(choice.config, "other-device", section, choice.neighbours, choice.expected)
