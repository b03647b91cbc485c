"""The one lookup behind ``tunefleet best`` and the serving runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.model import Config, Key, Target, is_size, key_family, key_position
from tunefleet.runtime.nearest import PointIndex

FAILED = math.inf


@dataclass(frozen=True)
class Entry:
    """One tuned key."""

    key: Key
    config: Config
    time_us: float
    verified: bool
    slowdowns: Mapping[Config, float] = field(default_factory=dict)  # over the key's best; FAILED for a failure


@dataclass(frozen=True)
class Rule:
    """How much each tuned shape says about one that was not tuned."""

    neighbours: int = 4
    power: float = 2.0  # A neighbour's weight is its distance to the minus this.
    scales: tuple[float, ...] = ()  # for the key's sizes, in the order of their names; all 1 if empty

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


def ranked(neighbours: Sequence[tuple[Entry, float]]) -> list[tuple[float, Config]]:
    """Configs by their weighted mean log slowdown. One that has failed on any of the neighbours comes last."""
    scores: dict[Config, float] = {}
    base = 0.0
    for entry, weight in neighbours:
        slowdowns = {**entry.slowdowns, entry.config: 1.0}
        passed = sorted(slowdown for slowdown in slowdowns.values() if slowdown < FAILED)
        # A config that a search did not try, or an export did not keep, is taken to be well down its list.
        unknown = math.log(max(passed[len(passed) * 3 // 4], 1.1))
        base += weight * unknown
        for config, slowdown in slowdowns.items():
            scores[config] = scores.get(config, 0.0) + weight * (math.log(slowdown) - unknown)
    return sorted(((base + score, config) for config, score in scores.items()), key=lambda s: (s[0], s[1].text))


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
        self.keys, self.entries, self.rules = dict.fromkeys(sorted(keys, key=lambda key: key.text)), entries, rules
        self._indexes: dict[Any, tuple[list[Key], Rule, PointIndex]] | None = None

    def index(self) -> dict[Any, tuple[list[Key], Rule, PointIndex]]:
        if self._indexes is None:
            families: dict[Any, list[Key]] = {}
            for key in self.keys:
                families.setdefault(key_family(key), []).append(key)
            rules = {family: self.rules.get(family_name(keys[0]), Rule()) for family, keys in families.items()}
            self._indexes = {
                family: (keys, rules[family], PointIndex([rules[family].place(key) for key in keys]))
                for family, keys in families.items()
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
        near = index.nearest(rule.place(key), rule.neighbours)
        entries = self.entries([keys[position] for _, position in near])
        neighbours = list(zip(entries, rule.weights([distance for distance, _ in near]), strict=True))
        for score, config in ranked(neighbours):
            if score < FAILED:
                yield Choice(config, "nearest", self, neighbours, math.exp(score))
        # Every config has failed on some neighbour. Each winner is at least right on its own.
        for entry, _ in neighbours:
            if not any(other.key == key and other.slowdowns.get(entry.config) == FAILED for other, _ in neighbours):
                yield Choice(entry.config, "nearest", self, [(entry, 1.0)])


def lookup(own: Sequence[Section], others: Sequence[Section], key: Key) -> Iterator[Choice]:
    """From the device model's own sections, and then from those of other models of its architecture."""
    for section in own:
        yield from section.choices(key)
    for section in sorted(others, key=lambda section: (key not in section.keys, section.target.device)):
        for choice in section.choices(key):
            yield Choice(choice.config, "other-device", section, choice.neighbours, choice.expected)
