"""The one lookup behind ``tunefleet best`` and the serving runtime.

A key that was tuned gets its winner. Any other key gets the config with the least expected slowdown over its nearest
tuned keys. A config's slowdown on a key is its time there divided by the winner's. Only keys of one family, which
differ in nothing but their sizes, are neighbours.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunefleet.caching import cached_property
from tunefleet.model import Config, Key, Target, is_size, key_family, key_position
from tunefleet.runtime.bans import BanIndex
from tunefleet.runtime.families import sorted_families
from tunefleet.runtime.nearest import PointIndex

FAILED = math.inf  # the slowdown of a config that failed
LEADERS = 16  # This many of a tuned key's fastest configs are candidates for the untuned keys near it.

_MIN_UNTRIED_SLOWDOWN = 1.1
_MAX_POWER = 16  # A table may have been edited, and a larger power could overflow a weight.
_MIN_DISTANCE = 1e-3  # A neighbour at no distance would have an infinite weight.
_WIDER_SEARCH = 4  # how many times as many neighbours the second attempt takes


@dataclass(frozen=True)
class Entry:
    """One tuned key: its winner, and how the other configs did."""

    key: Key
    config: Config
    time_us: float | None
    verified: bool  # The winner was checked against a reference.
    slowdowns: Mapping[str, float]  # by config text, the least first; FAILED for a failure
    untried: float  # the slowdown to expect of a config that is not listed

    @classmethod
    def of(cls, key: Key, config: Config, time_us: float, verified: bool, slowdowns: Mapping[str, float]) -> Entry:
        """An entry from raw slowdowns, which it rounds and sorts. The winner comes first among equals."""
        rounded = {text: slowdown if slowdown == FAILED else round(slowdown, 3) for text, slowdown in slowdowns.items()}
        rounded[config.text] = 1.0
        order = sorted(rounded, key=lambda text: (rounded[text], text != config.text, text))
        passed = [rounded[text] for text in order if rounded[text] < FAILED]
        # A search skips what looks slow, so an untried config is assumed to be at the upper quartile of those tried.
        upper_quartile = passed[len(passed) * 3 // 4]
        return cls(
            key=key,
            config=config,
            time_us=time_us,
            verified=verified,
            slowdowns={text: rounded[text] for text in order},
            untried=max(upper_quartile, _MIN_UNTRIED_SLOWDOWN),
        )

    def leaders(self) -> list[str]:
        """The texts of its fastest configs."""
        return [text for text, slowdown in itertools.islice(self.slowdowns.items(), LEADERS) if slowdown < FAILED]


@dataclass(frozen=True)
class Rule:
    """How the tuned keys of one family are weighted to answer for a key that was not tuned."""

    neighbours: int = 6  # how many of the nearest are used
    power: float = 3.0  # A neighbour's weight is distance ** -power.
    scales: tuple[float, ...] = ()  # how much each size adds to distance, in the order of their names; all 1 if empty

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Rule:
        return cls(
            neighbours=max(1, int(data["neighbours"])),
            power=min(abs(float(data["power"])), _MAX_POWER),
            scales=tuple(map(float, data["scales"])),
        )

    def place(self, key: Key) -> tuple[float, ...]:
        """The point from which a key's distances are measured: the logarithms of its sizes, scaled."""
        return self.scaled(key_position(key))

    def scaled(self, position: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(map(operator.mul, position, self.scales)) if len(self.scales) == len(position) else position

    def weights(self, distances: Sequence[float]) -> list[float]:
        """They add up to 1."""
        raw = [max(distance, _MIN_DISTANCE) ** -self.power for distance in distances]
        total = sum(raw)
        return [weight / total for weight in raw]


@dataclass(frozen=True)
class Choice:
    """A config for a key, and where it came from."""

    config: Config
    match: str  # "exact", "nearest" or "other-device"
    section: Section
    neighbours: Sequence[tuple[Entry, float]]  # the entries that it was chosen from, with their weights
    expected: float = 1.0  # its expected slowdown

    def why(self) -> str:
        if self.match == "exact":
            return "this key was tuned on this device model"
        shapes = ", ".join(f"{sizes_of(entry.key)} ({weight:.0%})" for entry, weight in self.neighbours)
        where = f" on {self.section.target.device}" if self.match == "other-device" else ""
        return f"least expected slowdown ({self.expected:.3f}) over the nearest tuned shapes{where}: {shapes}"


def sizes_of(key: Key) -> str:
    return " ".join(f"{name}={value}" for name, value in key.items() if is_size(value))


def family_name(key: Key) -> str:
    """The name under which a family's rule is stored, such as ``K M N dtype='float16'``."""
    return " ".join(f"{name}={value}" if value else name for name, value in key_family(key))


def ranked(neighbours: Sequence[tuple[Entry, float]]) -> list[tuple[float, str]]:
    """The neighbours' fastest configs as (weighted mean log slowdown, text), the best first.

    A config that has failed on any of the neighbours is left out.
    """
    texts = list({text for entry, _ in neighbours for text in entry.leaders()})
    scores = [0.0] * len(texts)
    log = math.log  # Fitting a rule calls this many times, so the inner loop's attributes are looked up once.
    for entry, weight in neighbours:
        slowdown_of = entry.slowdowns.get
        untried = entry.untried
        scores = [score + weight * log(slowdown_of(text, untried)) for score, text in zip(scores, texts, strict=True)]
    return sorted((score, text) for score, text in zip(scores, texts, strict=True) if score < FAILED)


class _FamilyIndex(NamedTuple):
    keys: list[Key]
    rule: Rule
    points: PointIndex  # the rule's place for each key, in the same order


class Section:
    """The tuned keys of one version of a kernel on one target.

    Whoever builds it, from a table or a store, may then set ``rules``, ``bans`` and its cached properties.
    Lookups change nothing but the indexes, which are built on first use.
    """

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
        self.kernel = kernel
        self.fingerprint = fingerprint
        self.target = target
        self.default = default
        self.keys: Collection[Key] = dict.fromkeys(keys)  # an ordered set
        self.entries = entries
        self.rules = rules  # by `family_name`
        self.bans = ()
        self._indexes: dict[Any, _FamilyIndex] | None = None

    @staticmethod
    def of(
        kernel: str,
        fingerprint: str,
        target: Target,
        default: Config | None,
        entries: Sequence[Entry],
        rules: Mapping[str, Rule],
    ) -> Section:
        """A section whose entries are all in memory."""
        by_key = {entry.key: entry for entry in entries}
        return Section(
            kernel=kernel,
            fingerprint=fingerprint,
            target=target,
            default=default,
            keys=list(by_key),
            entries=lambda keys: [by_key[key] for key in keys],
            rules=rules,
        )

    @property
    def bans(self) -> Sequence[tuple[Key, Config]]:
        """For each ban, the fields that a key and a config must have to be ruled out."""
        return self._bans

    @bans.setter
    def bans(self, bans: Sequence[tuple[Key, Config]]) -> None:
        self._bans = bans
        self._ban_index: BanIndex | None = None

    @property
    def ban_index(self) -> BanIndex:
        if self._ban_index is None:
            self._ban_index = BanIndex(self._bans)
        return self._ban_index

    # These are cached properties so that a store's section can read them on first use, and a table's can set them.

    @cached_property
    def failures(self) -> Mapping[Key, Collection[str]]:
        """For each key that was tried and has no winner, the texts of the configs that failed on it."""
        return {}

    @cached_property
    def default_is_wrong(self) -> bool:
        """Whether the default has given a wrong result, or crashed, on any key."""
        return False

    @cached_property
    def shape_failures(self) -> Mapping[str, Key]:
        """By text, each config that has passed on one shape and failed on another, with a key on which it failed."""
        return shape_failures_between(self, self)

    @cached_property
    def outside_space(self) -> Collection[str]:
        """The texts of the winners that came from ``--start-from``, and that the kernel's space lacks."""
        return ()

    def failed_configs(self, key: Key) -> Collection[str]:
        """The texts of the configs that have failed, or are banned, on one of its keys."""
        (entry,) = self.entries([key])
        return [text for text, slowdown in entry.slowdowns.items() if slowdown == FAILED]

    def has_passed(self, key: Key, config_texts: Collection[str]) -> bool:
        """Whether any of these configs has passed on one of its keys."""
        (entry,) = self.entries([key])
        return any(entry.slowdowns.get(text, FAILED) < FAILED for text in config_texts)

    def with_entries(self, entries: Sequence[Entry]) -> Section:
        """A copy that has these entries instead of its own."""
        section = Section.of(
            kernel=self.kernel,
            fingerprint=self.fingerprint,
            target=self.target,
            default=self.default,
            entries=entries,
            rules=self.rules,
        )
        section.failures = self.failures
        section.default_is_wrong = self.default_is_wrong
        section.shape_failures = self.shape_failures
        section.bans = self.bans
        section.outside_space = self.outside_space
        return section

    def forbids(self, key: Key, config: Config) -> bool:
        """Whether a ban covers the config on this key."""
        return self.ban_index.forbids(key, config)

    def refuses(self, key: Key, config: Config) -> bool:
        """Whether the config is banned on this key, or is among its ``failures``."""
        return config.text in self.failures.get(key, ()) or self.forbids(key, config)

    def refuses_default(self, config: Config, key: Key) -> bool:
        """Whether a config may not be used even as the fallback for a key that has no answer."""
        return self.refuses(key, config) or (config == self.default and self.default_is_wrong)

    def families(self) -> list[list[Key]]:
        """Its keys in groups that differ only in their sizes. The groups are sorted, and so is each one."""
        return [keys for keys, _ in sorted_families(self.keys)]

    def sorted_keys(self) -> list[Key]:
        return [key for family in self.families() for key in family]

    def index(self) -> dict[Any, _FamilyIndex]:
        """What finds the nearest keys, by ``key_family``."""
        if self._indexes is None:
            indexes = {}
            for keys, positions in sorted_families(self.keys):
                rule = self.rules.get(family_name(keys[0]), Rule())
                points = PointIndex(list(map(rule.scaled, positions)) if rule.scales else positions)
                indexes[key_family(keys[0])] = _FamilyIndex(keys, rule, points)
            self._indexes = indexes
        return self._indexes

    def choices(self, key: Key) -> Iterator[Choice]:
        """The configs for a key, the best first. The caller takes the first one that it can use."""
        if key in self.keys:
            (entry,) = self.entries([key])
            yield Choice(entry.config, match="exact", section=self, neighbours=[(entry, 1.0)])
        family = self.index().get(key_family(key))
        if family is None:
            return
        rule = family.rule
        # The second attempt is reached only if the caller can use none of the nearest keys' configs.
        for count in (rule.neighbours, _WIDER_SEARCH * rule.neighbours):
            near = family.points.nearest(rule.place(key), count)
            entries = self.entries([family.keys[position] for _, position in near])
            weights = rule.weights([distance for distance, _ in near])
            neighbours = list(zip(entries, weights, strict=True))
            for score, text in ranked(neighbours):
                if text in self.outside_space:  # It is served only where it has won.
                    continue
                config = Config.parse(text)
                yield Choice(config, match="nearest", section=self, neighbours=neighbours, expected=math.exp(score))
            # `ranked` leaves out a winner that failed on any neighbour. Offer it last, unless that was the nearest.
            for entry in entries:
                if (
                    entries[0].slowdowns.get(entry.config.text) != FAILED
                    and entry.config.text not in self.outside_space
                ):
                    yield Choice(entry.config, match="nearest", section=self, neighbours=[(entry, 1.0)])


def shape_failures_between(failing: Section, passing: Section) -> dict[str, Key]:
    """The configs that have failed on a key of ``failing``, and passed on another of its family in ``passing``."""
    by_family: dict[Any, dict[str, Key]] = {}
    failed = [(key, texts) for key in failing.keys if (texts := failing.failed_configs(key))]
    for key, texts in sorted([*failed, *failing.failures.items()], key=lambda pair: pair[0].text):
        first_keys = by_family.setdefault(key_family(key), {})
        for text in texts:
            if text not in first_keys and not failing.forbids(key, Config.parse(text)):
                first_keys[text] = key
    found: dict[str, Key] = {}
    for family, first_keys in by_family.items():
        related = passing.index().get(family)
        for key in related.keys if related else ():
            is_other_key = passing is failing or (key not in failing.keys and key not in failing.failures)
            if first_keys and is_other_key and passing.has_passed(key, first_keys):
                for text in [text for text in first_keys if passing.has_passed(key, [text])]:
                    found.setdefault(text, first_keys.pop(text))
    return dict(sorted(found.items()))


def was_checked(choice: Choice, key: Key) -> bool:
    """Whether a choice's config has passed on this very key, on the device model that the choice comes from."""
    return key in choice.section.keys and choice.section.has_passed(key, [choice.config.text])


def lookup(own: Sequence[Section], others: Sequence[Section], key: Key) -> Iterator[Choice]:
    """The configs for a key, the best first: from the device model's ``own`` sections, and then from the ``others``.

    Those are of other models with the same architecture. The ones that tuned this very key come first.
    """
    for section in own:
        for choice in section.choices(key):
            if choice.match == "exact" or not section.refuses(key, choice.config):
                yield choice
    for section in sorted(others, key=lambda section: (key not in section.keys, section.target.device)):
        for choice in section.choices(key):
            if any(other.refuses(key, choice.config) for other in (*own, section)):
                continue
            yield Choice(
                choice.config,
                match="other-device",
                section=section,
                neighbours=choice.neighbours,
                expected=choice.expected,
            )
