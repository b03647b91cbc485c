"""Strategies propose configs and are told the results. They do no I/O, and are deterministic for a seed."""

from __future__ import annotations

import collections
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tunefleet.model import Config
from tunefleet.search_spaces.space import Space

STRATEGIES = ("auto", "exhaustive", "random", "guided")
_REFUSALS_IN_A_ROW = 20_000


@dataclass(frozen=True)
class Capacity:
    """What the fleet can take from one search, and what a config has cost it so far in wall time."""

    window: int = 16
    seconds_per_config: float | None = None


def shuffled(space: Space, rng: random.Random) -> Iterator[Config]:
    """Every config once, in random order, without listing the space."""
    moved: dict[int, int] = {}
    for position in range(space.size):
        pick = rng.randrange(position, space.size)
        yield space[moved.get(pick, pick)]
        moved[pick] = moved.pop(position, position)


class Strategy:
    """Tries the hints and then every config in the space's order. Subclasses choose otherwise."""

    patient = True  # waits for the slowest compile
    family: Hashable | None = None  # Strategies of one family learn from each other, so they end together.

    def __init__(
        self,
        space: Space,
        known: Mapping[Config, float | None],
        hints: Iterable[Config] = (),
        limit: int | None = None,
        seed: int = 0,
    ) -> None:
        """``known`` holds the stored times of configs in the space, None for failures. They count toward ``limit``."""
        self.space, self.seed = space, seed
        self.limit = space.size if limit is None else min(limit, space.size)
        self.times = dict(known)
        self.pending: set[Config] = set()
        self._dropped: set[Config] = set()
        self._refusals = 0
        self._hints = collections.deque(filter(None, map(space.find, hints)))
        self._order = self._default_order()

    def _default_order(self) -> Iterator[Config]:
        return iter(self.space)

    @property
    def expected(self) -> int:
        """How many configs will probably have been tried in the end."""
        return max(len(self.times), min(self.limit, self.space.size - len(self._dropped)))

    @property
    def complete(self) -> bool:
        return len(self.times) == self.space.size

    def is_new(self, config: Config) -> bool:
        return config not in self.times and config not in self.pending and config not in self._dropped

    def ask(self, count: int, capacity: Capacity) -> list[Config]:
        """Up to ``count`` new configs. None at all means: nothing, unless another result comes in."""
        room = 0 if self._refusals >= _REFUSALS_IN_A_ROW else self.limit - len(self.times) - len(self.pending)
        count, picked = min(count, room), []
        if count > 0:
            for config in self._propose(count, capacity):
                if self.is_new(config):
                    self.pending.add(config)
                    picked.append(config)
                    if len(picked) == count:
                        break
        return picked

    def _propose(self, count: int, capacity: Capacity) -> Iterator[Config]:
        while self._hints:
            yield self._hints.popleft()
        # Not `yield from`, which would close the shared iterator when this one is dropped.
        while (config := next(self._order, None)) is not None:
            yield config

    def tell(self, config: Config, time_us: float | None, compile_s: float | None = None) -> None:
        self.pending.discard(config)
        self.times[config] = time_us
        self._refusals = 0

    def drop(self, config: Config, counts: bool = False) -> None:
        """No result will come. A config that ``where`` refuses doesn't count as a trial; one given up on does."""
        self.pending.discard(config)
        self._dropped.add(config)
        self._refusals += 1
        self.limit -= counts


class RandomStrategy(Strategy):
    patient = False

    def _default_order(self) -> Iterator[Config]:
        return shuffled(self.space, random.Random(self.seed))
