"""Ranks the kernels of each recording and operation by their share of its time, and by the time that tuning saves."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.db import details, trials, winners
from tunefleet.model import Config, Key, Record


@dataclass(frozen=True)
class Share(Record):
    """One kernel within one program, summed over its keys and calls."""

    program: str  # a recording, or a workload and its case
    device: str
    kernel: str
    calls: float
    time_us: float  # with its winners
    share: float  # of the time in all the program's tuned kernels
    saved_us: float | None  # against its default, or else its first config; None if that was not timed


def _times_us(connection: Any, row: Any, stored: winners.StoredWinner) -> tuple[float, float | None] | None:
    """The winner's time on the row's search, and the untuned config's. None if the winner has not run on it."""
    tried = {config: result.time_us for config, result in trials.history(connection, row.search_id).items()}
    trial_us = tried.get(stored.winner.config)
    final = next((case for case in stored.winner.times if case.search == row.search_id), None)
    time_us = final.timing.time_us if final else trial_us
    if time_us is None:
        return None
    if final and final.default_us:
        return time_us, final.default_us
    # Trials and finals read differently, so the untuned config's trial is set against the winner's trial.
    untuned_us = tried.get(Config.parse(row.untuned_config)) if row.untuned_config else None
    return time_us, time_us * (untuned_us / trial_us) if untuned_us and trial_us else None


def gather(connection: Any, tag: str, heads: Sequence[winners.Head]) -> list[Share]:
    """The programs that take the most time come first, and so do each program's kernels."""
    counts = details.latest_call_counts(connection, [head.version for head in heads])
    current = {
        (version, stored.key): stored
        for version in {row.version_id for row in counts}
        for stored in winners.find_winners(connection, tag, version=version)
    }
    by_program: dict[tuple[str, str], dict[str, list[Any]]] = collections.defaultdict(dict)
    for row in counts:
        stored = current.get((row.version_id, Key.parse(row.key)))
        if stored is not None and (times_us := _times_us(connection, row, stored)):
            time_us, untuned_us = times_us
            repeats = row.calls / row.timed_calls
            saved_us = None if untuned_us is None else repeats * (untuned_us - time_us)
            parts = by_program[row.program, row.device].setdefault(stored.kernel, [])
            parts.append((row.calls, repeats * time_us, saved_us))
    programs = []
    for (program, device), kernels in sorted(by_program.items()):
        total_us = sum(time_us for parts in kernels.values() for _, time_us, _ in parts)
        own = []
        for kernel, parts in kernels.items():
            calls, each_us, savings_us = zip(*parts, strict=True)
            known_us = [each for each in savings_us if each is not None]
            saved_us = sum(known_us) if known_us else None
            own.append(Share(program, device, kernel, sum(calls), sum(each_us), sum(each_us) / total_us, saved_us))
        programs.append(sorted(own, key=lambda each: -each.time_us))
    programs.sort(key=lambda shares: -sum(each.time_us for each in shares))
    return [each for shares in programs for each in shares]
