"""The guided search: a model of all that is known of a kernel picks what to try next, until gains stop.

It is Bayesian optimization, with the Gaussian process of ``surrogate.py``. A search proposes, in this order:

1. its hints, any values that a stored search of this key never tried, and the best configs of the nearest shapes;
2. random configs, while there are too few results to model;
3. the model's picks, until many trials in a row have brought no gain;
4. the configs one step away from its best ones. A gain there takes it back to 3.

The model predicts a mean and a standard deviation for each config's score, where lower is better. It picks the config
with the lowest ``mean - kappa * deviation``, so a large kappa explores and a small one trusts the prediction.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tunefleet.model import Config, canonical, is_size
from tunefleet.search_spaces.family import Family, Member, SpaceModel
from tunefleet.search_spaces.space import Space
from tunefleet.search_spaces.strategy import Capacity, Strategy, shuffled
from tunefleet.search_spaces.surrogate import Acquisition, Array

# The `auto` strategy tries all the rest of a space if that will take no longer than this, or if this few are left.
EXHAUST_WITHIN_S = 5.0
_EXHAUST_LAST_CONFIGS = 8
_MIN_TRIALS_TO_KNOW_COST = 8

# When to stop, unless a number of trials was asked for.
_MIN_GAIN = 1.01  # A trial is a gain if it is this many times faster than the best so far.
_PATIENCE_PER_DOUBLING = 3.2  # trials in a row that may bring no gain, for each doubling of the space
_PATIENCE_FACTOR_ALL_FAILED = 8  # while no config has passed
_MAX_SHARE_OF_SPACE = 0.42
_MIN_TRIAL_CAP = 32  # the cap on trials where that share would be less

# The share of the window that must be free before a batch is picked, and before the last batch is.
_MIN_FREE_WINDOW = 0.5
_MIN_FREE_WINDOW_LAST = 0.75

# A search's neighbours are the other searches of its family whose shapes are nearest.
_NEIGHBOURS_MODELLED = 8
_NEIGHBOURS_COPIED = 4  # The best configs of this many are tried here as they are.

# The start.
_MIN_RESULTS_TO_MODEL = 8
_CENTRAL_CONFIGS = 64  # the number of random configs that lean toward the middle of the space
_DRAWS_PER_CENTRAL_CONFIG = 6
_MAX_SPACE_TO_SCAN = 50_000  # for values that a stored search never tried
_MAX_VALUES_PER_AXIS = 8  # that are tried one by one, at the start or at the end

# The configs that the model chooses among.
_MAX_CANDIDATES = 1500  # A larger space is sampled, around the best configs and at random.
_OWN_PARENTS = 8  # how many of its best configs are mutated for that sample
_NEIGHBOUR_PARENTS = 2  # and how many of each neighbour's
_AXES_TO_MUTATE = (1, 1, 2, 3)  # One of these numbers is drawn.

# The two acquisitions.
_GLOBAL_KAPPA = 4.0
_LOCAL_KAPPA = 2.0
_LOCAL_CENTRES = 3  # The local one stays near this many of the best configs.
_LOCAL_PENALTY = 0.3  # added to a score for each unit of distance from the nearest of them
_DISTANCE_PER_RANK = 0.3  # The second best counts as this much further away than the best, and so on.
_MAX_LOCAL_DISTANCE = 4.0
_KAPPA_FACTOR_LAST_BATCH = 0.3  # Exploring pays only while there are trials left to follow it up.
_KAPPA_FACTOR_WITH_NEIGHBOURS = 0.5  # Other shapes do part of the exploring.

# The checks at the end.
_REFINED_ALONE = 3  # how many of its best configs a search with no neighbours steps away from
_NEIGHBOUR_BEST_ALWAYS = 2  # This many of a neighbour's best configs are always tried,
_NEIGHBOUR_BEST_AT_MOST = 6  # and up to this many
_NEIGHBOUR_BEST_SLOWDOWN = 1.05  # if they are within this factor of its best.

_thread_controller = functools.cache(ThreadpoolController)  # Making one scans every loaded library.


class GuidedStrategy(Strategy):
    """The search of one case. Beside what ``Strategy`` holds, it has its random state and its count toward stopping.

    The scheduler changes it through ``ask``, ``tell`` and ``drop``. The rest of its family only reads its trials.
    """

    patient = False

    def __init__(
        self,
        space: Space,
        known: Mapping[Config, float | None],
        hints: Iterable[Config] = (),
        limit: int | None = None,
        seed: int = 0,
        *,
        family: Family,
        position: tuple[float, ...],
        may_exhaust: bool = False,
    ) -> None:
        """``position`` is its key's ``key_position``. With ``may_exhaust`` it tries every config if that is cheap."""
        super().__init__(space, known, hints=hints, limit=limit, seed=seed)
        self.family: Family = family
        self._member = Member((*position, 0.0), self.times, self.pending)
        family.members[self] = self._member
        self._may_exhaust = may_exhaust
        self._exhausting = False
        self._fixed_trials = limit is not None  # A number of trials was asked for, so all of them are spent.
        self._rng = random.Random(f"{self.seed} {position}")
        self._order = shuffled(self.space, self._rng)
        self._best_us = math.inf
        self._trials_since_gain = 0
        for time_us in self.times.values():
            self._note_result(time_us)
        self._may_have_new_values = bool(self.times)  # It resumes a stored search, whose space may have been smaller.

    @functools.cached_property
    def _model(self) -> SpaceModel:
        models = self.family.models
        if self.space.digest not in models:
            models[self.space.digest] = SpaceModel(self.space, shape_columns=len(self._member.position))
        return models[self.space.digest]

    @functools.cached_property
    def _neighbours(self) -> list[Member]:
        """The nearest first."""
        here = self._member.position
        others = (member for member in self.family.members.values() if member is not self._member)
        return heapq.nsmallest(_NEIGHBOURS_MODELLED, others, key=lambda member: math.dist(member.position, here))

    @property
    def _patience(self) -> int:
        """How many trials in a row may bring no gain. It grows slowly with the space."""
        return round(_PATIENCE_PER_DOUBLING * math.log2(self.space.size + 1))

    @property
    def _trials_left(self) -> int:
        """How many more may be started. Once a config has passed, an open-ended search is held to part of the space."""
        if self._fixed_trials or self._best_us == math.inf:
            cap = self.limit
        else:
            cap = max(_MIN_TRIAL_CAP, round(_MAX_SHARE_OF_SPACE * self.space.size))
        return cap - len(self.times) - len(self.pending)

    @property
    def expected(self) -> int:
        if self._fixed_trials or self._exhausting:
            return super().expected
        still_to_start = max(0, min(self._trials_left, self._patience - self._trials_since_gain))
        return min(super().expected, len(self.times) + len(self.pending) + still_to_start)

    def _note_result(self, time_us: float | None) -> None:
        if time_us is not None and time_us * _MIN_GAIN < self._best_us:
            self._trials_since_gain = 0
        else:
            self._trials_since_gain += 1
        self._best_us = min(self._best_us, time_us or math.inf)

    def tell(self, config: Config, time_us: float | None, compile_s: float | None = None) -> None:
        super().tell(config, time_us)
        self._note_result(time_us)
        if compile_s is not None:
            self.family.note_compile(config, compile_s)

    def ask(self, count: int, capacity: Capacity) -> list[Config]:
        if self._may_exhaust and self.limit == self.space.size and not self._exhausting:
            self._exhausting = self._rest_is_cheap(capacity)
        if not self._exhausting:
            count = min(count, self._batch_room(capacity))
        picked = super().ask(count, capacity)
        self.family.compiled.update(picked)
        return picked

    def _rest_is_cheap(self, capacity: Capacity) -> bool:
        untried = self.space.size - len(self.times)
        if untried <= _EXHAUST_LAST_CONFIGS:
            return True
        if capacity.seconds_per_config is None or len(self.times) < _MIN_TRIALS_TO_KNOW_COST:
            return False
        return untried * capacity.seconds_per_config <= EXHAUST_WITHIN_S

    def _batch_room(self, capacity: Capacity) -> int:
        """How many configs may be picked now. Consulting the model is slow, so it waits until there is room for many.

        The last batch waits longer, so that more results inform it.
        """
        room = capacity.window - len(self.pending)
        is_last_batch = bool(self.pending) and self._trials_left <= room
        min_free = _MIN_FREE_WINDOW_LAST if is_last_batch else _MIN_FREE_WINDOW
        if self.times and room < capacity.window * min_free:
            return 0
        return room

    def _propose(self, count: int, capacity: Capacity) -> Iterator[Config]:
        if self._exhausting:
            yield from super()._propose(count, capacity)
            return
        while self._hints:
            yield self._hints.popleft()
        yield from self._configs_with_new_values()
        pending_before = len(self.pending)
        for neighbour in self._neighbours[:_NEIGHBOURS_COPIED]:
            yield from self.in_space(neighbour.fastest(1))
        count -= len(self.pending) - pending_before  # `ask` has made each one that it took pending.
        if not self._fixed_trials:
            count = min(count, self._trials_before_stopping(capacity), self._trials_left)
        if count > 0:
            results = sum(len(member.times) for member in (self._member, *self._neighbours))
            if results >= _MIN_RESULTS_TO_MODEL and self._model.encoder.axis_count:
                yield from self._model_picks(count)
            else:
                yield from self._random_picks(count)
        elif not self._fixed_trials and not self.pending:
            yield from self._first_new(self._closing_checks(), max(self._trials_left, 0))

    def _trials_before_stopping(self, capacity: Capacity) -> int:
        """How many more may be started, if none of them and none that is pending brings a gain."""
        patience = self._patience
        if self._best_us == math.inf:
            patience *= _PATIENCE_FACTOR_ALL_FAILED
        if self._trials_since_gain == 0:
            patience = max(patience, capacity.window)  # At the start and after a gain, keep all the workers busy.
        return patience - self._trials_since_gain - len(self.pending)

    def _first_new(self, configs: Iterable[Config], count: int) -> Iterator[Config]:
        return itertools.islice(filter(self.is_new, configs), count)

    # The start

    def _configs_with_new_values(self) -> Iterator[Config]:
        """For each value that a resumed search has never tried, the config with it that is most like the best one."""
        if not self._may_have_new_values or self.space.size > _MAX_SPACE_TO_SCAN:
            return
        (best,) = self._member.fastest(1) or [Config()]

        def likeness(config: Config) -> int:
            return sum(config.get(name) == value for name, value in best.items())

        for name, values in self._model.axes.items():
            tried = {canonical(config.get(name)) for config in (*self.times, *self.pending)}
            untried = [text for text in map(canonical, values) if text not in tried]
            for text in untried[:_MAX_VALUES_PER_AXIS]:
                yield max((config for config in self.space if canonical(config.get(name)) == text), key=likeness)
        self._may_have_new_values = False

    def _random_picks(self, count: int) -> Iterator[Config]:
        """Up to half are configs that the family has asked for already, so that its searches share those compiles."""
        compiled = sorted(self.family.compiled, key=lambda config: config.text)
        self._rng.shuffle(compiled)
        configs = itertools.chain(self.in_space(compiled[: count // 2]), self._central_configs())
        return self._first_new(configs, count)

    def _central_configs(self) -> Iterator[Config]:
        """Random configs that lean toward the middle of the space: people build a grid around what they expect to work.

        Each is the most central of several draws. After those come all the others, in random order.
        """
        encoder = self._model.encoder
        for _ in range(_CENTRAL_CONFIGS):
            drawn = [self._random_config() for _ in range(_DRAWS_PER_CENTRAL_CONFIG)]
            squared_distances = ((encoder.encode(drawn) - encoder.centre) ** 2).sum(1)
            yield drawn[int(squared_distances.argmin())]
        yield from self._rest_in_order()

    def _random_config(self) -> Config:
        return self.space[self._rng.randrange(self.space.size)]

    # The model's picks

    def _model_picks(self, count: int) -> Iterator[Config]:
        model = self._model
        candidates = self._candidates()
        if not candidates:
            return self._first_new(self._order, count)
        pending = sorted(self.pending, key=lambda config: config.text)
        members = [self._member, *self._neighbours]
        # The cores are busy compiling, and BLAS's threads would only wait for each other.
        with _thread_controller().limit(limits=1):
            family_results = sum(len(member.times) for member in self.family.members.values())
            model.refit_if_due(members, family_results)
            points = model.points([*pending, *candidates], self._member)
            compile_penalties = self.family.compile_penalties(candidates, model.encoder)
            penalties = np.concatenate([np.zeros(len(pending)), compile_penalties])
            picks = model.surrogate.pick(
                evidence=model.evidence(members),
                candidates=points,
                pending=len(pending),
                acquisitions=self._acquisitions(count, points, penalties),
            )
        return (candidates[index - len(pending)] for index in picks)

    def _acquisitions(self, count: int, points: Array, penalties: Array) -> list[Acquisition]:
        """One for each pick. Real times are less smooth than the model, so global picks alternate with local ones."""
        centres = self._model.points(self._member.fastest(_LOCAL_CENTRES), self._member)
        differing_columns = (points[:, None, :] != centres[None, :, :]).sum(2)
        distances = differing_columns + _DISTANCE_PER_RANK * np.arange(len(centres))
        local_penalties = penalties + _LOCAL_PENALTY * distances.min(1, initial=_MAX_LOCAL_DISTANCE)
        kappa_factor = 1.0
        if self._trials_left <= count:
            kappa_factor *= _KAPPA_FACTOR_LAST_BATCH
        if any(neighbour.times for neighbour in self._neighbours):
            kappa_factor *= _KAPPA_FACTOR_WITH_NEIGHBOURS
        kinds = [
            Acquisition(kappa=_GLOBAL_KAPPA * kappa_factor, penalties=penalties),
            Acquisition(kappa=_LOCAL_KAPPA * kappa_factor, penalties=local_penalties),
        ]
        started = len(self.times) + len(self.pending)
        return [kinds[trial % len(kinds)] for trial in range(started, started + count)]

    def _candidates(self) -> list[Config]:
        """The new configs that the model chooses among."""
        if self.space.size <= _MAX_CANDIDATES:
            return list(filter(self.is_new, self.space))
        parents = self._member.fastest(_OWN_PARENTS)
        for neighbour in self._neighbours:
            parents += neighbour.fastest(_NEIGHBOUR_PARENTS)
        mutations = []
        if parents:
            mutations = [self._mutated(self._rng.choice(parents)) for _ in range(_MAX_CANDIDATES // 2)]
        drawn = [self._random_config() for _ in range(_MAX_CANDIDATES // 4)]
        distinct = dict.fromkeys([*self.in_space([*parents, *mutations]), *drawn])
        return list(filter(self.is_new, distinct))

    def _mutated(self, config: Config) -> Config:
        """A config with a few parameters moved along their axes. Short moves are the likeliest, and they wrap round."""
        rng = self._rng
        axes = self._model.axes
        changed = {}
        for name in rng.sample(list(axes), min(len(axes), rng.choice(_AXES_TO_MUTATE))):
            values = axes[name]
            index = values.index(config[name]) if config.get(name) in values else 0
            direction = rng.choice((-1, 1))
            steps = math.ceil(len(values) ** rng.random() / 2)
            changed[name] = values[(index + direction * steps) % len(values)]
        return Config({**config, **changed})

    # The checks at the end

    def _closing_checks(self) -> Iterator[Config]:
        """What a search tries before it stops, in case the model has missed something near the best configs."""
        # The lookup answers for an untuned shape by comparing configs across the tuned shapes around it.
        # So whatever may win on a neighbour needs a time here too.
        for neighbour in self._neighbours[:_NEIGHBOURS_COPIED]:
            yield from self.in_space(_near_winners(neighbour))
        for config in self._member.fastest(1 if self._neighbours else _REFINED_ALONE):
            yield from self.in_space(self._single_steps(config))
        # Two sizes often help only if both change, as a tile and its warps do. With neighbours, their trials show that.
        if not self._neighbours:
            for config in self._member.fastest(_REFINED_ALONE):
                yield from self.in_space(self._paired_steps(config))

    def _single_steps(self, config: Config) -> Iterator[Config]:
        """Changes of one parameter: a number to the next value down and up, and anything else to its other values."""
        for name, values in self._model.axes.items():
            if all(map(is_size, values)):
                values = [self._next_value(config, name, down=True), self._next_value(config, name, down=False)]
            for value in values[:_MAX_VALUES_PER_AXIS]:
                yield Config({**config, name: value})

    def _paired_steps(self, config: Config) -> Iterator[Config]:
        """Changes of two numbers, both to the next value down or both to the next value up."""
        for down in (True, False):
            steps = [(name, self._next_value(config, name, down=down)) for name in self._model.axes]
            possible = [(name, value) for name, value in steps if value is not None]
            for pair in itertools.combinations(possible, 2):
                yield Config({**config, **dict(pair)})

    def _next_value(self, config: Config, name: str, down: bool) -> Any:
        """The value after the config's along a numeric axis. None at its end, and for any other axis."""
        values = self._model.axes[name]
        current = config.get(name)
        if not is_size(current) or not all(map(is_size, values)):
            return None
        if down:
            return max((value for value in values if value < current), default=None)
        return min((value for value in values if value > current), default=None)


def _near_winners(member: Member) -> list[Config]:
    """A search's best few configs, and those after them that are nearly as fast as its best."""
    fastest = member.fastest(_NEIGHBOUR_BEST_AT_MOST)
    if not fastest:
        return []
    limit_us = _NEIGHBOUR_BEST_SLOWDOWN * (member.times[fastest[0]] or 0)
    close = [config for config in fastest[_NEIGHBOUR_BEST_ALWAYS:] if (member.times[config] or 0) <= limit_us]
    return fastest[:_NEIGHBOUR_BEST_ALWAYS] + close
