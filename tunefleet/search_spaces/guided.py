"""The guided search: a model of all that is known of a kernel picks what to try next, until gains stop.

It is Bayesian optimization, with the Gaussian process of ``surrogate.py``. A search proposes, in this order:

1. its hints, any values that a stored search of this key never tried, and the winners of the nearest stored searches;
2. random configs, usual ones first, while there are too few results to model;
3. the model's picks, by turns from anywhere and from near its best configs, until many in a row have brought no gain;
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

import numpy as np
from threadpoolctl import ThreadpoolController

from tunefleet.model import Config, canonical
from tunefleet.search_spaces import moves
from tunefleet.search_spaces.encoding import is_unusual
from tunefleet.search_spaces.family import Family, Member, SpaceModel
from tunefleet.search_spaces.space import Space
from tunefleet.search_spaces.strategy import Capacity, Strategy, shuffled
from tunefleet.search_spaces.surrogate import Acquisition

# The `auto` strategy tries all the rest of a space if that will take no longer than this, or if this few are left.
EXHAUST_WITHIN_S = 5.0
_EXHAUST_LAST_CONFIGS = 8
_MIN_TRIALS_TO_KNOW_COST = 8

# When to stop, unless a number of trials was asked for.
_MIN_GAIN = 1.01  # A trial is a gain if it is this many times faster than the best so far.
_PATIENCE = 1.3  # This many times the square root of the space's size may bring no gain in a row,
_MAX_PATIENCE = 100  # up to this many.
_PATIENCE_FACTOR_ALL_FAILED = 8  # while no config has passed
_MAX_SHARE_OF_SPACE = 0.42
_MIN_TRIAL_CAP = 32  # the cap on trials where that share would be less

_MIN_FREE_WINDOW = 0.5  # the share of the window that must be free before a batch is picked

# A search's neighbours are the other searches of its family whose shapes are nearest.
_NEIGHBOURS_MODELLED = 8
_NEIGHBOURS_COPIED = 4  # how many stored winners are tried first, and how many neighbours' winners at the end

_MIN_RESULTS_TO_MODEL = 8
_MAX_SPACE_TO_SCAN = 50_000  # for values that a stored search never tried
_MAX_NEW_VALUES = 8  # of one parameter, that are tried for that reason

_CENTRAL_DRAWS = 12  # Half of the random configs are each the most central of this many.

_MAX_CANDIDATES = 1500  # The model chooses among these. A larger space is sampled, near the best and at random.
_PARENTS = 8  # how many of a search's best configs that sample is drawn around
_LEADERS = 3  # how many of them a near pick and the closing checks look around

_FAR_KAPPA = 4.0
_FAR_KAPPA_WITH_NEIGHBOURS = 1.0  # A far pick then always tries what no other shape has, which explores enough.
_NEAR_KAPPA = 2.0
_STEP_PENALTY = 0.1  # added to a near pick's score for each parameter that differs from the nearest leader's
_MAX_STEPS_PENALIZED = 4
_FAILED_NEARBY_PENALTY = 1.0  # the whole range of scores
_LAST_RESORT_PENALTY = 10.0  # more than any uncertainty makes up for

_NEAR_WINNERS = 6  # Up to this many of a neighbour's best configs are tried at the end,
_NEAR_WINNER_SLOWDOWN = 1.05  # if they are within this factor of its best.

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
        self._member = Member(position, self.times)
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
        return heapq.nsmallest(_NEIGHBOURS_MODELLED, self._others(), key=lambda other: math.dist(other.position, here))

    def _others(self) -> Iterator[Member]:
        """The searches that it may learn from. A model would trust remote ones even where they mislead."""
        return (other for other in self.family.members.values() if other is not self._member and not other.is_remote)

    @functools.cached_property
    def _stored_winners(self) -> list[Config]:
        return self.family.stored_winners(self._member.position, _NEIGHBOURS_COPIED)

    @property
    def _patience(self) -> int:
        """How many trials in a row may bring no gain. Neighbours share the exploring, so they halve it."""
        patience = min(_PATIENCE * math.sqrt(self.space.size), _MAX_PATIENCE)
        return round(patience / 2 if any(self._others()) else patience)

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
        """How many configs may be picked now. Consulting the model is slow, so it waits for room for many."""
        room = capacity.window - len(self.pending)
        return 0 if self.times and room < capacity.window * _MIN_FREE_WINDOW else room

    def _propose(self, count: int, capacity: Capacity) -> Iterator[Config]:
        if self._exhausting:
            yield from super()._propose(count, capacity)
            return
        while self._hints:
            yield self._hints.popleft()
        yield from self._configs_with_new_values()
        pending_before = len(self.pending)
        yield from self.in_space(self._stored_winners)
        count -= len(self.pending) - pending_before  # `ask` has made each one that it took pending.
        if not self._fixed_trials:
            count = min(count, self._trials_before_stopping(capacity), self._trials_left)
        if count > 0:
            results = sum(len(member.times) for member in (self._member, *self._neighbours))
            if results >= _MIN_RESULTS_TO_MODEL and self._model.encoder.feature_count:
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
            for text in untried[:_MAX_NEW_VALUES]:
                yield max((config for config in self.space if canonical(config.get(name)) == text), key=likeness)
        self._may_have_new_values = False

    def _random_picks(self, count: int) -> Iterator[Config]:
        """Up to half are configs that the family has asked for already, so that its searches share those compiles."""
        compiled = sorted(self.family.compiled, key=lambda config: config.text)
        self._rng.shuffle(compiled)
        configs = itertools.chain(self.in_space(compiled[: count // 2]), self._starting_configs())
        return self._first_new(configs, count)

    def _starting_configs(self) -> Iterator[Config]:
        """Random configs, those with the fewest unusual sizes first. By turns, two are central and two are not.

        The ends of a range are seldom best, and often fail, so central configs teach the model more. The others find
        the spaces in which that is wrong.
        """
        encoder = self._model.encoder
        drawn = list(dict.fromkeys(self._random_config() for _ in range(_MAX_CANDIDATES)))
        drawn.sort(key=_unusual_sizes)
        for draws in itertools.cycle((_CENTRAL_DRAWS, _CENTRAL_DRAWS, 1, 1)):
            if not drawn:
                break
            group = [config for config in drawn[:draws] if _unusual_sizes(config) == _unusual_sizes(drawn[0])]
            drawn = drawn[len(group) :]
            yield group.pop(encoder.most_central(group))
            drawn += group  # Those passed over wait at the end.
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
            model.refit_if_due(members, len(self.times) + sum(len(other.times) for other in self._others()))
            picks = model.surrogate.pick(
                evidence=model.evidence(members),
                pending=model.points(pending, self._member),
                candidates=model.points(candidates, self._member),
                acquisitions=self._acquisitions(count, candidates),
            )
        return (candidates[index] for index in picks)

    def _acquisitions(self, count: int, candidates: list[Config]) -> list[Acquisition]:
        """One for each pick. Real times are less smooth than the model, so far picks alternate with near ones."""
        encoder = self._model.encoder
        failed_nearby = {config for other in self._neighbours for config, time_us in other.times.items() if not time_us}
        penalties = self.family.compile_penalties(candidates, encoder)
        penalties += _FAILED_NEARBY_PENALTY * np.array([config in failed_nearby for config in candidates])

        steps = encoder.differences(candidates, self._member.fastest(_LEADERS)).min(1, initial=_MAX_STEPS_PENALIZED)
        near = Acquisition(_NEAR_KAPPA, penalties + _STEP_PENALTY * steps)
        if any(neighbour.times for neighbour in self._neighbours):
            # Shapes that share a model would otherwise all try the same configs, and settle in the same wrong region.
            asked_for = np.array([config in self.family.compiled for config in candidates])
            far = Acquisition(_FAR_KAPPA_WITH_NEIGHBOURS, penalties + _LAST_RESORT_PENALTY * asked_for)
        else:
            far = Acquisition(_FAR_KAPPA, penalties)
        started = len(self.times) + len(self.pending)
        return [near if trial % 2 else far for trial in range(started, started + count)]

    def _candidates(self) -> list[Config]:
        """The new configs that the model chooses among."""
        if self.space.size <= _MAX_CANDIDATES:
            return list(filter(self.is_new, self.space))
        axes = self._model.axes
        parents = self._member.fastest(_PARENTS)
        parents += [config for member in self._neighbours for config in member.fastest(_LEADERS)]
        near = list(parents)
        if parents:
            near += [moves.mutated(self._rng.choice(parents), axes, self._rng) for _ in range(_MAX_CANDIDATES // 2)]
        for best in self._member.fastest(1):
            near += moves.single_changes(best, axes)
        drawn = [self._random_config() for _ in range(_MAX_CANDIDATES // 2)]
        return list(filter(self.is_new, dict.fromkeys([*self.in_space(near), *drawn])))

    # The checks at the end

    def _closing_checks(self) -> Iterator[Config]:
        """What a search tries before it stops, in case the model has missed something near the best configs."""
        # The lookup answers for an untuned shape by comparing configs across the tuned shapes around it.
        # So whatever may win on a neighbour needs a time here too.
        for neighbour in self._neighbours[:_NEIGHBOURS_COPIED]:
            yield from self.in_space(_near_winners(neighbour))
        for config in self._member.fastest(1 if self._neighbours else _LEADERS):
            yield from self.in_space(moves.single_steps(config, self._model.axes))
        # The best config is often the largest that fits, in shared memory for example.
        failed = {config for config, time_us in self.times.items() if not time_us}
        for config in self._member.fastest(1):
            yield from self.in_space(moves.trades(config, self._model.axes, failed))
        # Two sizes often help only if both change, as a tile and its warps do. With neighbours, their trials show that.
        if not self._neighbours:
            for config in self._member.fastest(_LEADERS):
                yield from self.in_space(moves.paired_steps(config, self._model.axes))


def _unusual_sizes(config: Config) -> int:
    return sum(map(is_unusual, config.values()))


def _near_winners(member: Member) -> list[Config]:
    """A search's best config, and those after it that are nearly as fast."""
    times = {config: member.times[config] or math.inf for config in member.fastest(_NEAR_WINNERS)}
    return [config for config in times if times[config] <= _NEAR_WINNER_SLOWDOWN * min(times.values())]
