"""The part of a job's summary that is about ``--start-from``."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from tunefleet.api.starts import StartingPoint
from tunefleet.cli import output
from tunefleet.labels import Labels
from tunefleet.model import geomean
from tunefleet.starting_points.matching import Unused
from tunefleet.wording import cause_of, compared, count, micros, short_config

_ROWS_SHOWN = 200
_REASONS_SHOWN = 10


def show_table(started: Sequence[StartingPoint]) -> None:
    if not started:
        return
    labels = Labels(started)
    one_device = len({each.target.device for each in started}) == 1
    rows = [
        (
            "" if labels.is_one_kernel else labels.kernel(each),
            "" if one_device else each.target.device,
            labels.key(each),
            os.path.basename(each.file),
            short_config(each.config),
            micros(each.time_us),
            None if each.gain is None else compared(1, 1 + each.gain),
            "; ".join(_remarks(each)),
        )
        for each in started[:_ROWS_SHOWN]
    ]
    output.show("Starting points:")
    output.table(
        ("kernel", "device", "key", "file", "config", "time", "winner is", "note"), rows, right=("time", "winner is")
    )
    if len(started) > _ROWS_SHOWN:
        output.show(f"and {len(started) - _ROWS_SHOWN:,} more: see --json")


def _remarks(start: StartingPoint) -> list[str]:
    remarks = [] if start.status in ("ok", "planned") else [start.status]
    if start.match != "exact":
        remarks.append("for an unknown key" if start.match == "unknown" else start.match)
    if not start.in_space:
        remarks.append("outside the space")
    return [*remarks, *start.changes]


def show_gains(started: Sequence[StartingPoint], tell: Callable[[str], None]) -> None:
    """A line for each path. Where it gave a key several configs, the fastest counts."""
    speedups: dict[str, dict[object, float]] = defaultdict(dict)
    for each in started:
        if each.gain is not None:
            by_key, key = speedups[each.source], (each.kernel, each.key, each.target)
            by_key[key] = min(1 + each.gain, by_key.get(key, 1 + each.gain))
    for source, by_key in speedups.items():
        ratios = list(by_key.values())
        line = f"Gain over {source}: {geomean(ratios):.2f}×"
        if len(ratios) > 1:
            line += f" (geometric mean of {count(len(ratios), 'key')}, from {min(ratios):.2f}× to {max(ratios):.2f}×)"
        tell(line)


def show_unused(unused: Sequence[Unused]) -> None:
    """Files whose reasons differ only in their numbers share a line."""
    groups = defaultdict(list)
    for each in unused:
        groups[each.source, cause_of(each.reason)].append(each)
    for first, *others in list(groups.values())[:_REASONS_SHOWN]:
        more = f" ({len(others):,} more like it: see --json)" if others else ""
        output.say(f"not used: {first.file}: {first.reason}{more}")
    if len(groups) > _REASONS_SHOWN:
        output.say(f"not used: more, for {count(len(groups) - _REASONS_SHOWN, 'other reason')}: see --json")
