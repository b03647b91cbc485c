"""The guided search: a model of all that is known of a kernel picks what to try next, until gains stop."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tunefleet.model import Config, canonical, is_size
from tunefleet.search_spaces.space import Space
from tunefleet.search_spaces.strategy import Capacity, Strategy, shuffled
from tunefleet.search_spaces.surrogate import Encoder, Surrogate, warp

EXHAUST_WITHIN_S = 5.0  # `auto` tries all the rest of a space if that will take no longer
_CANDIDATES = 1500  # A larger space is sampled, around the best configs and at random.
_OWN_POINTS, _POINTS, _LEARNT_POINTS = 160, 320, 256
_NEIGHBOURS = 8
# How far each pick dares to go, in standard deviations, and whether it stays beside the leaders.
_MOODS = ((4.0, False), (2.0, True))
_LEADERS, _PULL = 3, 0.3
_SHARED = 0.5  # the daring left when other shapes are exploring too
_LAST = 0.3  # and in the last batch
_CENTRAL = 6
_GAIN = 1.01
_SHARE = 0.42

_threads = functools.cache(ThreadpoolController)


@dataclass(eq=False)
class _Member:
    place: tuple[float, ...]  # the shape, and how remote its kernel version and device are
    times: Mapping[Config, float | None]
    pending: Iterable[Config] = ()

    def leaders(self, count: int) -> list[Config]:
        passed = ((time_us, config.text, config) for config, time_us in self.times.items() if time_us)
        return [config for _, _, config in heapq.nsmallest(count, passed)]


@dataclass(eq=False)
class Family:
    """The searches of one kernel on one target whose keys differ only in size, and stored searches near them."""

    members: dict[Hashable, _Member] = field(default_factory=dict)
    compile_s: dict[Config, float] = field(default_factory=dict)
    compiled: set[Config] = field(default_factory=set)  # asked for by some member
    shares_binaries: bool = True
    models: dict[str, _Model] = field(default_factory=dict)

    def add_stored(
        self, id: int, position: tuple[float, ...], times: Mapping[Config, float | None], remoteness: int
    ) -> None:
        self.members.setdefault(id, _Member((*position, 2.0 * remoteness), times))


class _Model:
    def __init__(self, space: Space, shape_columns: int) -> None:
        self.axes = space.values
        self.encoder = Encoder(self.axes)
        self.surrogate = Surrogate(self.encoder, shape_columns)
        self.learnt_from = 0


class GuidedStrategy(Strategy):
    patient = False

    def __init__(self, *arguments: Any, family: Family, position: tuple[float, ...], may_exhaust: bool = False) -> None:
        super().__init__(*arguments)
        self.family = self._family = family
        self._member = family.members[self] = _Member((*position, 0.0), self.times, self.pending)
        self._may_exhaust, self._exhausting = may_exhaust, False
        self._capped = arguments[3] is not None  # A number of trials was asked for, so all of them are spent.
        self._rng = random.Random(f"{self.seed} {position}")
        self._order = shuffled(self.space, self._rng)
        self._best_us, self._stale = math.inf, 0
        for time_us in self.times.values():
            self._count(time_us)
        self._resumed = bool(self.times)

    @functools.cached_property
    def _model(self) -> _Model:
        if self.space.digest not in self._family.models:
            self._family.models[self.space.digest] = _Model(self.space, len(self._member.place))
        return self._family.models[self.space.digest]

    @functools.cached_property
    def _neighbours(self) -> list[_Member]:
        others = (member for member in self._family.members.values() if member is not self._member)
        return heapq.nsmallest(_NEIGHBOURS, others, key=lambda member: math.dist(member.place, self._member.place))

    @property
    def _patience(self) -> int:
        """How many trials in a row may bring no gain. It grows slowly with the space."""
        return round(3.2 * math.log2(self.space.size + 1))

    @property
    def _left(self) -> int:
        """Unless told a number, the search stops well short of the whole space, which is what it is for."""
        enough = self._capped or self._best_us == math.inf
        most = self.limit if enough else max(32, round(_SHARE * self.space.size))
        return most - len(self.times) - len(self.pending)

    @property
    def expected(self) -> int:
        likely = len(self.times) + len(self.pending) + max(0, min(self._left, self._patience - self._stale))
        return super().expected if self._capped or self._exhausting else min(super().expected, likely)

    def _count(self, time_us: float | None) -> None:
        self._stale = 0 if time_us is not None and time_us * _GAIN < self._best_us else self._stale + 1
        self._best_us = min(self._best_us, time_us or math.inf)

    def tell(self, config: Config, time_us: float | None, compile_s: float | None = None) -> None:
        super().tell(config, time_us)
        self._count(time_us)
        if compile_s is not None:
            # Two shapes that report different compiles of one config have a binary each.
            self._family.shares_binaries &= self._family.compile_s.setdefault(config, compile_s) == compile_s

    def ask(self, count: int, capacity: Capacity) -> list[Config]:
        left = self.space.size - len(self.times)
        if self._may_exhaust and self.limit == self.space.size and not self._exhausting:
            cost_s = capacity.seconds_per_config
            timed = cost_s is not None and len(self.times) >= 8
            self._exhausting = left <= 8 or (timed and left * (cost_s or 0) <= EXHAUST_WITHIN_S)
        if not self._exhausting:
            room = capacity.window - len(self.pending)
            # The model is consulted for half a window at a time, which keeps asking cheap.
            # The last picks wait longer, for more results to go by.
            least = capacity.window * (0.75 if self.pending and self._left <= room else 0.5)
            count = min(count, room) if room >= least or not self.times else 0
        picked = super().ask(count, capacity)
        self._family.compiled.update(picked)
        return picked

    def _propose(self, count: int, capacity: Capacity) -> Iterator[Config]:
        if self._exhausting:
            yield from super()._propose(count, capacity)
            return
        while self._hints:
            yield self._hints.popleft()
        yield from self._untried_values()
        before = len(self.pending)
        yield from self._in_space(c for member in self._neighbours[:4] for c in member.leaders(1))
        count -= len(self.pending) - before
        if not self._capped:
            patience = max(self._patience * (1 if self._best_us < math.inf else 8), capacity.window * (not self._stale))
            count = min(count, patience - self._stale - len(self.pending), self._left)
        informed = sum(len(member.times) for member in (self._member, *self._neighbours)) >= 8
        if count <= 0 and not self._capped and not self.pending:
            yield from itertools.islice(filter(self.is_new, self._beside_leaders()), max(self._left, 0))
        elif count > 0 and informed and self._model.encoder.axes:
            yield from self._modelled(count)
        elif count > 0:
            # The first configs of a family's searches are the same ones, so they share their compiles.
            shared = sorted(self._family.compiled, key=lambda config: config.text)
            self._rng.shuffle(shared)
            fresh = filter(self.is_new, itertools.chain(self._in_space(shared[: count // 2]), self._opening()))
            yield from itertools.islice(fresh, count)

    def _beside_leaders(self) -> Iterator[Config]:
        """Before it stops, a search makes sure that no single step from its best configs does better.

        It also times whichever configs may win on the shapes nearby, which is what the lookup goes by between them.
        """
        for member in self._neighbours[:4]:
            leaders = member.leaders(6)
            reach_us = 1.05 * (member.times[leaders[0]] or 0) if leaders else 0
            yield from self._in_space(
                c for rank, c in enumerate(leaders) if rank < 2 or (member.times[c] or 0) <= reach_us
            )
        for leader in self._member.leaders(1 if self._neighbours else 3):
            for name, values in self._model.axes.items():
                if all(map(is_size, values)):
                    values = [self._step(leader, name, down) for down in (True, False)]
                yield from self._in_space(Config({**leader, name: value}) for value in values[:8])
        # Sizes often pay only together, as a tile and its warps do. With other shapes to learn from, those show it.
        for leader in self._member.leaders(0 if self._neighbours else 3):
            for down in (True, False):
                steps = [(name, self._step(leader, name, down)) for name in self._model.axes]
                pairs = itertools.combinations([(name, value) for name, value in steps if value is not None], 2)
                yield from self._in_space(Config({**leader, **dict(pair)}) for pair in pairs)

    def _step(self, config: Config, name: str, down: bool) -> Any:
        """The next value along a numeric axis, if there is one."""
        values, here = self._model.axes[name], config.get(name)
        if not is_size(here) or not all(map(is_size, values)):
            return None
        return (
            max((v for v in values if v < here), default=None)
            if down
            else min((v for v in values if v > here), default=None)
        )

    def _opening(self) -> Iterator[Config]:
        """Random configs, drawn toward the middle of the space: people build a grid around what they expect to work."""
        encoder = self._model.encoder
        for _ in range(64):
            drawn = [self.space[self._rng.randrange(self.space.size)] for _ in range(_CENTRAL)]
            yield drawn[int(((encoder.encode(drawn) - encoder.centre) ** 2).sum(1).argmin())]
        while (config := next(self._order, None)) is not None:
            yield config

    def _in_space(self, configs: Iterable[Config]) -> Iterator[Config]:
        return filter(None, map(self.space.find, configs))

    def _untried_values(self) -> Iterator[Config]:
        """A search that resumes on a wider space tries each new value beside its best config."""
        if not self._resumed or self.space.size > 50_000:
            return
        (best,) = self._member.leaders(1) or [Config()]
        for name, values in self._model.axes.items():
            tried = {canonical(config.get(name)) for config in (*self.times, *self.pending)}
            for text in [text for text in map(canonical, values) if text not in tried][:8]:
                having = (config for config in self.space if canonical(config.get(name)) == text)
                yield max(having, key=lambda config: sum(config.get(n) == value for n, value in best.items()))
        self._resumed = False

    def _candidates(self) -> list[Config]:
        if self.space.size <= _CANDIDATES:
            return list(filter(self.is_new, self.space))
        rng, axes = self._rng, self._model.axes
        leaders = [*self._member.leaders(8), *(c for member in self._neighbours for c in member.leaders(2))]

        def varied(config: Config) -> Config:
            changed = {}
            for name in rng.sample(list(axes), min(len(axes), rng.choice((1, 1, 2, 3)))):
                values = axes[name]
                here = values.index(config[name]) if config.get(name) in values else 0
                step = rng.choice((-1, 1)) * math.ceil(len(values) ** rng.random() / 2)
                changed[name] = values[(here + step) % len(values)]
            return Config({**config, **changed})

        near = [varied(rng.choice(leaders)) for _ in range(_CANDIDATES // 2 if leaders else 0)]
        far = [self.space[rng.randrange(self.space.size)] for _ in range(_CANDIDATES // 4)]
        return list(filter(self.is_new, dict.fromkeys([*self._in_space([*leaders, *near]), *far])))

    def _evidence(self, limit: int) -> tuple[Any, Any, Any]:
        """Points, groups and scores. A long history gives its best trials and an even spread of the rest."""
        points, groups, scores = [], [], []
        members = [self._member, *self._neighbours]
        for group, member in enumerate(members):
            share = min(limit, _OWN_POINTS) if group == 0 else max(limit // (len(members) - group), min(limit, 32))
            if not member.times or share < 4:
                continue
            configs, warped = list(member.times), warp(member.times.values())
            order = warped.argsort(kind="stable")
            if len(order) > share:
                rest = order[share // 2 :]
                spread = np.linspace(0, len(rest) - 1, share - share // 2).astype(int)
                order = np.concatenate([order[: share // 2], rest[spread]])
            points.append(self._points([configs[index] for index in order], member))
            groups.append(np.full(len(order), group))
            scores.append(warped[order])
            limit -= len(order)
        return np.concatenate(points), np.concatenate(groups), np.concatenate(scores)

    def _points(self, configs: list[Config], member: _Member) -> Any:
        return np.hstack([self._model.encoder.encode(configs), np.tile(member.place, (len(configs), 1))])

    def _modelled(self, count: int) -> Iterator[Config]:
        model, candidates = self._model, self._candidates()
        if not candidates:
            yield from itertools.islice(filter(self.is_new, self._order), count)
            return
        pending = sorted(self.pending, key=lambda config: config.text)
        # The cores are busy compiling, and BLAS's threads would only wait for each other.
        with _threads().limit(limits=1):
            results = sum(len(member.times) for member in self._family.members.values())
            if results >= max(12, 1.25 * model.learnt_from):
                model.learnt_from = results
                model.surrogate.learn(*self._evidence(_LEARNT_POINTS))
            points = self._points([*pending, *candidates], self._member)
            costs = np.concatenate([np.zeros(len(pending)), self._compile_costs(candidates)])
            # Real landscapes are rugged. So the picks take turns: far afield, and beside the leaders.
            leaders = self._points(self._member.leaders(_LEADERS), self._member)
            apart = (points[:, None, :] != leaders[None, :, :]).sum(2) + 0.3 * np.arange(len(leaders))
            local = costs + _PULL * apart.min(1, initial=4.0)
            # Exploring pays only while there are trials left to follow it up.
            calm = _LAST if self._left <= count else 1.0
            calm *= _SHARED if any(member.times for member in self._neighbours) else 1.0
            moods = [(daring * calm, local if near else costs) for daring, near in _MOODS]
            turns = [moods[(len(self.times) + len(pending) + turn) % len(moods)] for turn in range(count)]
            picks = model.surrogate.pick(self._evidence(_POINTS), points, len(pending), turns)
        yield from (candidates[index - len(pending)] for index in picks)

    def _compile_costs(self, candidates: list[Config]) -> Any:
        """A small handicap for a config that must be compiled, and more where like configs compiled slowly."""
        family = self._family
        if len(family.compile_s) < 8:
            return np.zeros(len(candidates))
        encode = self._model.encoder.encode
        known = np.hstack([encode(list(family.compile_s)), np.ones((len(family.compile_s), 1))])
        logs = np.log(np.maximum(list(family.compile_s.values()), 1e-3))
        slopes = np.linalg.solve(known.T @ known + 0.1 * np.eye(known.shape[1]), known.T @ (logs - np.median(logs)))
        relative = np.exp(np.minimum(encode(candidates) @ slopes[:-1] + slopes[-1], 2.0))
        unbuilt = [not (family.shares_binaries and config in family.compiled) for config in candidates]
        return 0.02 * relative * np.array(unbuilt)
