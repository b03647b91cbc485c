"""Strategies propose configs and are told the results. They do no I/O, and are deterministic for a seed."""

from __future__ import annotations

import collections
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tunefleet.model import Config
from tunefleet.search_spaces.space import Space

STRATEGIES = ("auto", "exhaustive", "random", "guided")
# A search gives up after this many configs in a row are dropped, unless it is to try them all. That can happen on a
# grid too large to sift, of which `where` refuses a long stretch.
MAX_DROPS_IN_A_ROW = 20_000


@dataclass(frozen=True)
class Capacity:
    """What the workers can take from one search."""

    window: int = 16  # how many of its configs should be pending at once to keep them busy
    seconds_per_config: float | None = None  # the wall time that a config has cost so far


def shuffled(space: Space, rng: random.Random) -> Iterator[Config]:
    """Every config once, in random order, without listing the space."""
    # A Fisher-Yates shuffle of the indices, which stores only those that have been swapped.
    moved: dict[int, int] = {}
    for position in range(space.size):
        pick = rng.randrange(position, space.size)
        yield space[moved.get(pick, pick)]
        moved[pick] = moved.pop(position, position)


class Strategy:
    """Tries the hints and then every config in the space's order. Subclasses choose in other ways.

    It holds one search's results and pending configs. The scheduler changes them by ``ask``, ``tell`` and ``drop``.
    """

    patient = True  # Whether every config is worth waiting for. If not, the scheduler may give up on a slow compile.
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
        self.space = space
        self.seed = seed
        self.limit = space.size if limit is None else min(limit, space.size)
        self.times = dict(known)
        self.pending: set[Config] = set()  # asked for, and neither told nor dropped yet
        self._dropped: set[Config] = set()
        self._drops_in_a_row = 0
        self._hints = collections.deque(self.in_space(hints))
        self._order = self._default_order()

    def _default_order(self) -> Iterator[Config]:
        return iter(self.space)

    @property
    def expected(self) -> int:
        """How many configs will probably have been tried in the end."""
        return max(len(self.times), min(self.limit, self.space.size - len(self._dropped)))

    @property
    def complete(self) -> bool:
        """Whether every config of the space has a result."""
        return len(self.times) == self.space.size

    @property
    def gave_up(self) -> bool:
        """Whether it has stopped short, because so many configs in a row were dropped."""
        tries_all = self.patient and self.limit == self.space.size
        return self._drops_in_a_row >= MAX_DROPS_IN_A_ROW and not tries_all

    def is_new(self, config: Config) -> bool:
        return config not in self.times and config not in self.pending and config not in self._dropped

    def in_space(self, configs: Iterable[Config]) -> Iterator[Config]:
        """The space's own copy of each config that it has."""
        for config in configs:
            found = self.space.find(config)
            if found is not None:
                yield found

    def insist(self, configs: Iterable[Config]) -> list[Config]:
        """Those of the configs that are new, which become pending even past the limit. The space may lack them."""
        new = list(filter(self.is_new, configs))
        self.pending.update(self.in_space(new))
        return new

    def ask(self, count: int, capacity: Capacity) -> list[Config]:
        """Up to ``count`` new configs, which become pending. After an empty list, ask again only when a trial ends."""
        count = min(count, self.limit - len(self.times) - len(self.pending))
        if count <= 0 or self.gave_up:
            return []
        picked = []
        for config in self._propose(count, capacity):
            if self.is_new(config):
                self.pending.add(config)
                picked.append(config)
                if len(picked) == count:
                    break
        return picked

    def _propose(self, count: int, capacity: Capacity) -> Iterator[Config]:
        """Configs in order of preference. ``ask`` skips those that are not new, and stops when it has enough."""
        while self._hints:
            yield self._hints.popleft()
        yield from self._rest_in_order()

    def _rest_in_order(self) -> Iterator[Config]:
        # Not `yield from`, which would close `_order` for good when `ask` stops reading.
        while (config := next(self._order, None)) is not None:
            yield config

    def tell(self, config: Config, time_us: float | None, compile_s: float | None = None) -> None:
        """Records a trial's result. ``time_us`` is None if it failed."""
        self.pending.discard(config)
        self.times[config] = time_us
        self._drops_in_a_row = 0

    def drop(self, config: Config, counts: bool = False) -> None:
        """Records that a config will have no result.

        With ``counts`` it uses up a trial, as one that was given up on does. One that ``where`` refuses does not.
        """
        self.pending.discard(config)
        self._dropped.add(config)
        self._drops_in_a_row += 1
        if counts:
            self.limit -= 1


class RandomStrategy(Strategy):
    """Tries the hints and then the space in random order."""

    patient = False

    def _default_order(self) -> Iterator[Config]:
        return shuffled(self.space, random.Random(self.seed))
