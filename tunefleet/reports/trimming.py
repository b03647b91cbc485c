"""Shrinks a section for export: to the slowdowns that the lookup can use, or to a few configs for all its keys."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Config, Record, geomean
from tunefleet.runtime.lookup import FAILED, Entry, Section

_NEARBY_SHAPES = 32
# Multiplies the expected slowdown of a config on a shape that it was not run on, so that one which was validated there
# is almost always preferred.
_UNTRIED_PENALTY = 10.0
_UNUSABLE_COST = 1e6  # in place of infinity, so that sums can still be compared
_MIN_IMPROVEMENT = 1e-9
_SWAPS_PER_CONFIG = 8


@dataclass(frozen=True)
class Cover(Record):
    """What keeping only a few configs costs."""

    kernel: str
    device: str
    configs: list[Config]
    mean_slowdown: float | None
    worst_slowdown: float | None
    untried_keys: int  # how many keys get a config that was validated only on other shapes


def trimmed(section: Section) -> Section:
    """The section with fewer slowdowns: each entry keeps those of its own best configs and of nearby shapes' best."""
    entries = []
    for keys, rule, index in section.index().values():
        family = section.entries(keys)
        leaders = [entry.leaders() for entry in family]
        for entry in family:
            wanted = {
                text for _, other in index.nearest(rule.place(entry.key), _NEARBY_SHAPES) for text in leaders[other]
            }
            entries.append(_keeping(entry, wanted | {*entry.leaders()}))
    return section.with_entries(entries)


def _keeping(entry: Entry, texts: set[str]) -> Entry:
    """The entry with the slowdowns of these configs only."""
    return dataclasses.replace(entry, slowdowns={text: v for text, v in entry.slowdowns.items() if text in texts})


def limit_configs(section: Section, count: int) -> tuple[Section, Cover]:
    """The section with at most ``count`` configs for all its keys, and what that costs."""
    families = [section.entries(keys) for keys in section.families()]
    entries = [entry for family in families for entry in family]
    texts = sorted(_passed(entries))
    costs = _costs(section, families, texts)
    chosen = _choose_columns(costs, count)
    chosen_texts = [texts[column] for column in chosen]
    kept = []
    measured = []  # the slowdowns of the keys on which their new config has been run
    for entry, row in zip(entries, costs[:, chosen], strict=True):
        if row.min() >= _UNUSABLE_COST:
            raise BadInput(
                f"no {count} configs of {section.kernel} are valid on all its keys, such as {entry.key}: allow more"
            )
        text = chosen_texts[int(row.argmin())]
        slowdown = entry.slowdowns.get(text)
        if slowdown:
            measured.append(slowdown)
        kept.append(
            dataclasses.replace(
                _keeping(entry, set(chosen_texts)),
                config=Config.parse(text),
                time_us=entry.time_us * slowdown if entry.time_us and slowdown else None,
                verified=entry.verified and bool(slowdown),
            )
        )
    cover = Cover(
        kernel=section.kernel,
        device=section.target.device,
        configs=[Config.parse(text) for text in sorted({entry.config.text for entry in kept})],
        mean_slowdown=geomean(measured) if measured else None,
        worst_slowdown=max(measured, default=None),
        untried_keys=len(entries) - len(measured),
    )
    return section.with_entries(kept), cover


def _passed(entries: Sequence[Entry]) -> set[str]:
    """The texts of the configs that have passed on any of these keys."""
    return {text for entry in entries for text, slowdown in entry.slowdowns.items() if slowdown < FAILED}


def _costs(section: Section, families: Sequence[Sequence[Entry]], texts: Sequence[str]) -> Any:
    """A NumPy matrix of log slowdowns, with a row for each key and a column for each config."""
    import numpy as np

    columns = {text: column for column, text in enumerate(texts)}
    rows = []
    for family in families:
        # A config is never used for a family, such as a dtype or a layout, on which it has not passed at all.
        # One from outside the space stays on the keys that it has won.
        passed = _passed(family).difference(section.outside_space)
        for entry in family:
            untried = _UNTRIED_PENALTY * entry.untried
            row = [entry.slowdowns.get(text, untried if text in passed else FAILED) for text in texts]
            for text in section.ban_index.forbidden(entry.key, texts):
                row[columns[text]] = FAILED
            rows.append(row)
    return np.minimum(np.log(np.array(rows)), _UNUSABLE_COST)


def _choose_columns(costs: Any, count: int) -> list[int]:
    """Up to ``count`` columns, chosen to minimise the sum over the rows of the least cost among them.

    They are picked greedily. Then each in turn is dropped and replaced by the best addition, which may be itself.
    """
    import numpy as np

    def best_addition(columns: list[int]) -> tuple[int, float]:
        """The column that lowers the total cost most when added to these, and that total."""
        least = costs[:, columns].min(axis=1, initial=_UNUSABLE_COST)
        totals = np.minimum(costs, least[:, None]).sum(axis=0)
        return int(totals.argmin()), float(totals.min())

    chosen: list[int] = []
    total = math.inf
    while len(chosen) < count:
        column, new_total = best_addition(chosen)
        if new_total >= total - _MIN_IMPROVEMENT:
            break
        chosen.append(column)
        total = new_total
    for _ in range(_SWAPS_PER_CONFIG * len(chosen)):
        replacement, _ = best_addition(chosen[1:])
        chosen = [*chosen[1:], replacement]
    return chosen
