"""Fits the lookup's rule to a kernel's own data, by leaving each tuned shape out in turn."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence

from tunefleet.model import Key, key_position
from tunefleet.runtime.lookup import Entry, Rule, Section, family_name, ranked
from tunefleet.runtime.nearest import PointIndex

_SHAPES = 48  # left out, at most
_AROUND = 24
_FEWEST = 6  # With fewer shapes, any fit would be luck.
_COUNTS, _POWERS, _SCALES = (2, 4, 6, 8), (1.0, 3.0), (0.5, 1.0, 2.0)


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

    def losses(rule: Rule) -> list[float]:
        found = []
        for entry, others, offsets in cases:
            distances = (math.hypot(*map(float.__mul__, offset, rule.scales)) for offset in offsets)
            near = sorted(zip(distances, range(len(others)), strict=True))[: rule.neighbours]
            weights = rule.weights([distance for distance, _ in near])
            # The first few picks are all scored, which steadies a loss that rests on few shapes.
            picks = ranked([(others[other], weight) for (_, other), weight in zip(near, weights, strict=True)])[:3]
            slowdowns = [min(entry.slowdowns.get(text, entry.untried), 2.0) for _, text in picks] or [2.0]
            found.append(sum(map(math.log, slowdowns)) / len(slowdowns))
        return found

    best = Rule(scales=(1.0,) * len(positions[0]))
    least = losses(best)
    varying = [axis for axis, column in enumerate(zip(*positions, strict=True)) if len(set(column)) > 1]
    for step in (*varying[: 8 * (len(varying) > 1)], None):
        if step is None:
            rules = [dataclasses.replace(best, neighbours=n, power=p) for n, p in itertools.product(_COUNTS, _POWERS)]
        else:
            rules = [
                dataclasses.replace(best, scales=(*best.scales[:step], s, *best.scales[step + 1 :])) for s in _SCALES
            ]
        trial, rule = min(((losses(rule), rule) for rule in rules), key=lambda pair: sum(pair[0]))
        gains = [before - after for before, after in zip(least, trial, strict=True)]
        # The best of several rules gains something by luck alone, so the gain must stand clear of its noise.
        if statistics.fmean(gains) > 2 * statistics.stdev(gains) / math.sqrt(len(gains)):
            least, best = trial, rule
    return best
