"""Cuts a store's section down to what a table needs, or to a few configs."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from tunefleet.errors import BadInput
from tunefleet.model import Config, Record, geomean
from tunefleet.runtime.lookup import FAILED, Entry, Section

_AROUND = 32  # An entry keeps its slowdowns for the leaders of this many shapes around it.
_UNTRIED = 10.0  # So that a config that was validated on a shape is all but always preferred there.


@dataclass(frozen=True)
class Cover(Record):
    """What keeping only a few configs costs."""

    kernel: str
    device: str
    configs: list[Config]
    mean_slowdown: float | None
    worst_slowdown: float | None
    untried_keys: int  # get a config that was only validated on other shapes


def trimmed(section: Section) -> Section:
    entries = []
    for keys, rule, index in section.index().values():
        family = section.entries(keys)
        leaders = [entry.leaders() for entry in family]
        for entry in family:
            wanted = {text for _, other in index.nearest(rule.place(entry.key), _AROUND) for text in leaders[other]}
            entries.append(_keeping(entry, wanted | {*entry.leaders()}))
    return section.with_entries(entries)


def _keeping(entry: Entry, texts: set[str]) -> Entry:
    return dataclasses.replace(entry, slowdowns={text: v for text, v in entry.slowdowns.items() if text in texts})


def covered(section: Section, count: int) -> tuple[Section, Cover]:
    """The section with at most ``count`` configs: picked greedily, then swapped while that lowers the mean slowdown."""
    import numpy as np

    families = [section.entries(keys) for keys in section.families()]
    entries = [entry for family in families for entry in family]
    texts = sorted({text for entry in entries for text, slowdown in entry.slowdowns.items() if slowdown < FAILED})
    rows = []
    for family in families:
        # A config is never carried to a dtype or a layout that it has not passed on.
        passed = {text for entry in family for text, slowdown in entry.slowdowns.items() if slowdown < FAILED}
        rows += [[e.slowdowns.get(t, _UNTRIED * e.untried if t in passed else FAILED) for t in texts] for e in family]
    for row, entry in zip(rows, entries, strict=True) if section.bans else ():
        row[:] = (FAILED if section.forbids(entry.key, Config.parse(t)) else v for t, v in zip(texts, row, strict=True))
    costs = np.minimum(np.log(np.array(rows)), 1e6)

    def best_addition(chosen: list[int]) -> tuple[float, int]:
        totals = np.minimum(costs, costs[:, chosen].min(1, initial=1e6)[:, None]).sum(0)
        return float(totals.min()), int(totals.argmin())

    chosen: list[int] = []
    total = math.inf
    while len(chosen) < count and (step := best_addition(chosen))[0] < total - 1e-9:
        total, chosen = step[0], [*chosen, step[1]]
    for _ in range(8 * len(chosen)):
        total, replacement = best_addition(chosen[1:])
        chosen = [*chosen[1:], replacement]
    kept, measured = [], []
    for entry, row in zip(entries, costs[:, chosen], strict=True):
        if row.min() >= 1e6:
            raise BadInput(
                f"no {count} configs of {section.kernel} are valid on all its keys, such as {entry.key}: allow more"
            )
        text = texts[chosen[int(row.argmin())]]
        slowdown = entry.slowdowns.get(text)
        measured += [slowdown] if slowdown else []
        time_us = entry.time_us * slowdown if entry.time_us and slowdown else None
        narrowed = _keeping(entry, {texts[index] for index in chosen})
        kept.append(
            dataclasses.replace(
                narrowed, config=Config.parse(text), time_us=time_us, verified=entry.verified and bool(slowdown)
            )
        )
    cover = Cover(
        section.kernel,
        section.target.device,
        [Config.parse(text) for text in sorted({entry.config.text for entry in kept})],
        geomean(measured) if measured else None,
        max(measured, default=None),
        len(entries) - len(measured),
    )
    return section.with_entries(kept), cover
