"""Fits the lookup's rule to a kernel's own data, by leaving each tuned shape out in turn."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

from tunefleet.model import Key, key_position
from tunefleet.runtime.lookup import Entry, Rule, Section, family_name, ranked
from tunefleet.runtime.nearest import PointIndex

_SHAPES = 48  # left out, at most
_AROUND = 24
_FEWEST = 6  # With fewer shapes, any fit would be luck.
_COUNTS, _POWERS, _SCALES = (2, 3, 5, 8), (1.0, 2.0, 4.0), (0.5, 1.0, 2.0)
_WORTH = 0.002  # the gain that justifies another step away from the plain rule


def fit_rules(section: Section) -> dict[str, Rule]:
    return {family_name(keys[0]): _fit(section, keys) for keys in section.families() if len(keys) >= _FEWEST}


def _fit(section: Section, keys: Sequence[Key]) -> Rule:
    positions = list(map(key_position, keys))
    index = PointIndex(positions)
    cases: list[tuple[Entry, list[Entry], list[list[float]]]] = []
    for held in range(0, len(keys), math.ceil(len(keys) / _SHAPES)):
        around = [other for _, other in index.nearest(positions[held], _AROUND + 1) if other != held]
        entry, *others = section.entries([keys[held], *(keys[other] for other in around)])
        offsets = [[a - b for a, b in zip(positions[other], positions[held], strict=True)] for other in around]
        cases.append((entry, others, offsets))

    def loss(rule: Rule) -> float:
        total = 0.0
        for entry, others, offsets in cases:
            distances = (math.hypot(*map(float.__mul__, offset, rule.scales)) for offset in offsets)
            near = sorted(zip(distances, range(len(others)), strict=True))[: rule.neighbours]
            weights = rule.weights([distance for distance, _ in near])
            # The first few picks are all scored, which steadies a loss that rests on few shapes.
            picks = ranked([(others[other], weight) for (_, other), weight in zip(near, weights, strict=True)])[:3]
            slowdowns = [min(entry.slowdowns.get(text, entry.untried), 2.0) for _, text in picks] or [2.0]
            total += sum(map(math.log, slowdowns)) / len(slowdowns)
        return total / len(cases)

    best = Rule(scales=(1.0,) * len(positions[0]))
    least = loss(best)
    varying = [axis for axis, column in enumerate(zip(*positions, strict=True)) if len(set(column)) > 1]
    for step in (*varying[: 8 * (len(varying) > 1)], None):
        if step is None:
            rules = [dataclasses.replace(best, neighbours=n, power=p) for n, p in itertools.product(_COUNTS, _POWERS)]
        else:
            rules = [
                dataclasses.replace(best, scales=(*best.scales[:step], s, *best.scales[step + 1 :])) for s in _SCALES
            ]
        found, rule = min(((loss(rule), rule) for rule in rules), key=lambda pair: pair[0])
        if found < least - _WORTH:
            least, best = found, rule
    return best
