"""Fits the lookup's ``Rule`` to a kernel's own results, by leave-one-out cross-validation.

A rule says how the tuned shapes near an untuned one are weighted to pick its config. To score a rule, tuned shapes
are held out one at a time, and the configs that their neighbours pick are looked up in their own measurements.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tunefleet.model import Key, key_position
from tunefleet.runtime.lookup import Entry, Rule, Section, family_name, ranked
from tunefleet.runtime.nearest import PointIndex

_MIN_SHAPES = 6  # With fewer shapes, any fit would be luck.
_MAX_HELD_OUT = 48
_CANDIDATE_NEIGHBOURS = 24  # A rule picks a held-out shape's neighbours from this many of the nearest.
_MAX_FITTED_SIZES = 8
_PICKS_SCORED = 3  # Scoring more than the first pick steadies a loss that rests on few shapes.
_MAX_SLOWDOWN = 2.0  # what a failed, missing or very slow pick counts as
_MIN_GAIN_IN_STANDARD_ERRORS = 2

# The values that are tried for a rule's fields.
_NEIGHBOURS = (2, 4, 6, 8)
_POWERS = (1.0, 3.0)
_SCALES = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class _HeldOut:
    """A tuned shape that is treated as untuned, and the tuned shapes around it."""

    entry: Entry
    neighbours: list[Entry]
    offsets: list[list[float]]  # of each neighbour from it, along each size, on a log scale

    def loss(self, rule: Rule) -> float:
        """The mean log slowdown, on this shape, of the configs that a rule picks for it."""
        distances = (math.hypot(*map(float.__mul__, offset, rule.scales)) for offset in self.offsets)
        nearest = sorted(zip(distances, range(len(self.neighbours)), strict=True))[: rule.neighbours]
        weights = rule.weights([distance for distance, _ in nearest])
        weighted = [(self.neighbours[index], weight) for (_, index), weight in zip(nearest, weights, strict=True)]
        picks = [text for _, text in ranked(weighted)[:_PICKS_SCORED]]
        if not picks:
            return math.log(_MAX_SLOWDOWN)
        slowdowns = [min(self.entry.slowdowns.get(text, self.entry.untried), _MAX_SLOWDOWN) for text in picks]
        return sum(map(math.log, slowdowns)) / len(slowdowns)


def fit_rules(section: Section) -> dict[str, Rule]:
    """A rule for each family of keys that has enough shapes, by the family's name."""
    return {family_name(keys[0]): _fit(section, keys) for keys in section.families() if len(keys) >= _MIN_SHAPES}


def _fit(section: Section, keys: Sequence[Key]) -> Rule:
    """Starts from the default rule, fits the scale of each size in turn, and then the neighbours and the power."""
    positions = list(map(key_position, keys))
    held_out = _hold_out(section, keys, positions)
    best = Rule(scales=(1.0,) * len(positions[0]))
    losses = [shape.loss(best) for shape in held_out]
    varying = [axis for axis, column in enumerate(zip(*positions, strict=True)) if len(set(column)) > 1]
    # Scales weigh one size against another, so they mean nothing if only one size varies.
    if len(varying) > 1:
        for axis in varying[:_MAX_FITTED_SIZES]:
            candidates = [_with_scale(best, axis, scale) for scale in _SCALES]
            best, losses = _improve(best, losses, candidates=candidates, held_out=held_out)
    candidates = [
        dataclasses.replace(best, neighbours=neighbours, power=power)
        for neighbours, power in itertools.product(_NEIGHBOURS, _POWERS)
    ]
    best, _ = _improve(best, losses, candidates=candidates, held_out=held_out)
    return best


def _hold_out(section: Section, keys: Sequence[Key], positions: list[tuple[float, ...]]) -> list[_HeldOut]:
    """An evenly spread sample of the keys, each with its neighbours."""
    index = PointIndex(positions)
    held_out = []
    for own in range(0, len(keys), math.ceil(len(keys) / _MAX_HELD_OUT)):
        around = [other for _, other in index.nearest(positions[own], _CANDIDATE_NEIGHBOURS + 1) if other != own]
        entry, *neighbours = section.entries([keys[own], *(keys[other] for other in around)])
        offsets = [[a - b for a, b in zip(positions[other], positions[own], strict=True)] for other in around]
        held_out.append(_HeldOut(entry, neighbours, offsets))
    return held_out


def _with_scale(rule: Rule, axis: int, scale: float) -> Rule:
    return dataclasses.replace(rule, scales=(*rule.scales[:axis], scale, *rule.scales[axis + 1 :]))


def _improve(
    rule: Rule, losses: list[float], *, candidates: Sequence[Rule], held_out: Sequence[_HeldOut]
) -> tuple[Rule, list[float]]:
    """The best candidate and its loss on each shape, if it clearly beats ``rule``. Otherwise ``rule`` and its own."""
    scored = ((candidate, [shape.loss(candidate) for shape in held_out]) for candidate in candidates)
    best, best_losses = min(scored, key=lambda pair: sum(pair[1]))
    gains = [before - after for before, after in zip(losses, best_losses, strict=True)]
    # The best of several rules gains something by luck alone, so the gain must be well above its noise.
    standard_error = statistics.stdev(gains) / math.sqrt(len(gains))
    if statistics.fmean(gains) > _MIN_GAIN_IN_STANDARD_ERRORS * standard_error:
        return best, best_losses
    return rule, losses
