"""What the guided searches of one kernel share: each other's trials, compile times, and one model of them all."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tunefleet.model import Config
from tunefleet.search_spaces.encoding import Array, Encoder
from tunefleet.search_spaces.space import Space
from tunefleet.search_spaces.surrogate import Evidence, Surrogate, scores_of

# The model's cost is cubic in the number of trials that it is given, so that number is limited.
_MAX_TRIALS_TO_PREDICT = 320
_MAX_TRIALS_TO_FIT = 256
_MAX_OWN_TRIALS = 160  # of those, from the search that is asking
_NEIGHBOUR_TRIALS = 32  # A neighbour may give this many, even if an even share would be fewer.
_MIN_TRIALS_SHARE = 4  # A search for which there is less room than this is left out.
# The model is fitted once there are this many results, and again whenever they have grown by this factor.
_FIRST_FIT_RESULTS = 12
_REFIT_GROWTH = 1.25

_COMPILE_PENALTY = 0.02  # added to the score of a config that needs a compile of median length
_MIN_COMPILES_FOR_PENALTY = 8
_MAX_LOG_COMPILE_RATIO = 2.0  # No compile is predicted to take more than e**2 times the median.
_MIN_COMPILE_S = 1e-3
_RIDGE = 0.1  # keeps the regression of compile times solvable when there are few of them


@dataclass(eq=False)
class Member:
    """The trials of one search. A running search shares ``times`` with its strategy, which adds to it."""

    position: tuple[float, ...]  # the log2 of its key's sizes
    times: Mapping[Config, float | None]  # in µs; None for a failure
    is_remote: bool = False  # of another device model or another version of the kernel

    def fastest(self, count: int) -> list[Config]:
        passed = ((time_us, config.text, config) for config, time_us in self.times.items() if time_us)
        return [config for _, _, config in heapq.nsmallest(count, passed)]


@dataclass(eq=False)
class Family:
    """The searches of one kernel on one target whose keys differ only in size, and stored searches near them.

    The planner adds the stored searches. Each ``GuidedStrategy`` adds itself, and updates the other fields.
    """

    members: dict[Hashable, Member] = field(default_factory=dict)  # by strategy, or by a stored search's id
    compile_s: dict[Config, float] = field(default_factory=dict)  # the first time reported for each config
    compiled: set[Config] = field(default_factory=set)  # what any member has asked for
    shares_binaries: bool = True  # One compile of a config serves every shape, as far as is known.
    models: dict[str, SpaceModel] = field(default_factory=dict)  # by the digest of a space

    def add_stored(
        self, id: int, position: tuple[float, ...], times: Mapping[Config, float | None], remoteness: int
    ) -> None:
        """``remoteness`` is above 0 for a search of another version of the kernel, or on another device model."""
        self.members.setdefault(id, Member(position, times, is_remote=remoteness > 0))

    def stored_winners(self, position: tuple[float, ...], count: int) -> list[Config]:
        """Up to ``count`` configs that did best in the stored searches nearest to a position, the remote ones last.

        A remote search gives only its winner. Its runners-up are much alike, and would draw the search to their region.
        """
        stored = (member for id, member in self.members.items() if isinstance(id, int))
        nearest = heapq.nsmallest(count, stored, key=lambda m: (m.is_remote, math.dist(m.position, position)))
        winners = []
        for member in nearest:
            winners += member.fastest(1 if member.is_remote else count // len(nearest))
        return winners

    def note_compile(self, config: Config, compile_s: float) -> None:
        first_s = self.compile_s.setdefault(config, compile_s)
        if compile_s != first_s:  # Two shapes report different compiles of one config, so each has its own binary.
            self.shares_binaries = False

    def compile_penalties(self, candidates: list[Config], encoder: Encoder) -> Array:
        """A small addition to the score of each config that must be compiled, in proportion to its compile time.

        That time is predicted by a ridge regression of the logarithms of the times so far on the encoded configs.
        """
        if len(self.compile_s) < _MIN_COMPILES_FOR_PENALTY:
            return np.zeros(len(candidates))
        features = np.hstack([encoder.encode(list(self.compile_s)), np.ones((len(self.compile_s), 1))])
        log_times = np.log(np.maximum(list(self.compile_s.values()), _MIN_COMPILE_S))
        solution = np.linalg.solve(
            features.T @ features + _RIDGE * np.eye(features.shape[1]), features.T @ (log_times - np.median(log_times))
        )
        slopes, intercept = solution[:-1], solution[-1]
        ratio_to_median = np.exp(np.minimum(encoder.encode(candidates) @ slopes + intercept, _MAX_LOG_COMPILE_RATIO))
        is_built = [self.shares_binaries and config in self.compiled for config in candidates]
        return np.where(is_built, 0.0, _COMPILE_PENALTY * ratio_to_median)


class SpaceModel:
    """The model of one space. Every search of a family that has this space uses it, and any of them may refit it.

    Where a method takes ``members``, the first is the search that is asking, and the rest are its neighbours.
    """

    def __init__(self, space: Space, shape_columns: int) -> None:
        self.axes = space.values
        self.encoder = Encoder(self.axes)
        self.surrogate = Surrogate(self.encoder, shape_columns)
        self._results_at_last_fit = 0

    def points(self, configs: list[Config], member: Member) -> Array:
        """One row for each config: its encoding, followed by the member's position."""
        return np.hstack([self.encoder.encode(configs), np.tile(member.position, (len(configs), 1))])

    def refit_if_due(self, members: Sequence[Member], family_results: int) -> None:
        if family_results >= max(_FIRST_FIT_RESULTS, _REFIT_GROWTH * self._results_at_last_fit):
            self._results_at_last_fit = family_results
            self.surrogate.fit(self.evidence(members, limit=_MAX_TRIALS_TO_FIT))

    def evidence(self, members: Sequence[Member], limit: int = _MAX_TRIALS_TO_PREDICT) -> Evidence:
        """Up to ``limit`` of the members' trials. Room that one member does not use goes to those after it."""
        points, groups, scores = [], [], []
        room = limit
        for group, member in enumerate(members):
            if group == 0:
                share = min(room, _MAX_OWN_TRIALS)
            else:
                share = max(room // (len(members) - group), min(room, _NEIGHBOUR_TRIALS))
            if not member.times or share < _MIN_TRIALS_SHARE:
                continue
            configs = list(member.times)
            member_scores = scores_of(member.times.values())
            chosen = _subsample(member_scores, share)
            points.append(self.points([configs[index] for index in chosen], member))
            groups.append(np.full(len(chosen), group))
            scores.append(member_scores[chosen])
            room -= len(chosen)
        return Evidence(np.concatenate(points), np.concatenate(groups), np.concatenate(scores))


def _subsample(scores: Array, count: int) -> Array:
    """The indices of up to ``count`` scores: half of them the best, and half spread evenly over the rest."""
    order = scores.argsort(kind="stable")
    if len(order) <= count:
        return order
    best, rest = order[: count // 2], order[count // 2 :]
    spread = np.linspace(0, len(rest) - 1, count - count // 2).astype(int)
    return np.concatenate([best, rest[spread]])
