"""Turns a sweep file's entries into cases, once workers have told what parameters each workload takes."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.findings import Finding
from tunefleet.model import Case, Fields, Target, plain
from tunefleet.scheduler.job_spec import JobKind, JobSpec, SearchSettings
from tunefleet.scheduler.sweeps import miss_history, misses
from tunefleet.scheduler.sweeps.file import SweepEntry
from tunefleet.workers import protocol as p


class SweepSpec(JobSpec):
    """A sweep's entries, and what came of them on each target. ``cases`` fills that in, once for each target."""

    kind = JobKind.SWEEP

    def __init__(
        self,
        entries: Sequence[tuple[str, SweepEntry]],
        threshold: float,
        last_answered: Mapping[tuple[str, Case], datetime.datetime],
        history: miss_history.MissHistory | None = None,
        recorded_calls: Mapping[Case, float] | None = None,
    ) -> None:
        """``entries`` come with their workloads' addresses."""
        self._entries = entries
        self.recorded_calls = recorded_calls or {}
        self.threshold = threshold
        self.last_answered = last_answered
        self.workloads = list(dict.fromkeys(address for address, _ in entries))
        self._settings: dict[Target, dict[Case, SearchSettings]] = {}
        self._history = history or miss_history.MissHistory()
        self._misses: dict[Target, misses.TargetMisses] = {}

    def settings(self, target: Target, case: Case) -> SearchSettings | None:
        return self._settings[target][case]

    def probes(self, target: Target, signatures: Mapping[str, p.Signature]) -> Sequence[Case]:
        return self._misses_on(target, signatures).probes()

    def on_discovered(self, target: Target, case: Case, answer: p.Discovered | p.WorkloadError) -> None:
        if target in self._misses:
            self._misses[target].on_discovered(case, answer)

    def options_to_store(self) -> Mapping[str, Any]:
        taken = dict.fromkeys(taken for each in self._misses.values() for taken in each.to_store)
        return {miss_history.OPTION: [each.to_json() for each in taken]}

    def misses_not_tuned(self, tuned: Iterable[tuple[Target, p.KernelKey]]) -> list[Finding]:
        return misses.findings_of(self._misses, (entry.misses or () for _, entry in self._entries), tuned)

    def _misses_on(self, target: Target, signatures: Mapping[str, p.Signature]) -> misses.TargetMisses:
        if target not in self._misses:
            with_misses = {address for address, entry in self._entries if entry.misses is not None}
            with_misses |= {taken.case.workload for taken in self._history.taken}
            entries = {}
            for number, (address, entry) in enumerate(self._entries):
                if address in with_misses and address in signatures:
                    signature = signatures[address]
                    with contextlib.suppress(BadInput):  # `cases` reports it.
                        listed = [case for case, _ in self._weighted_cases(entry, signature)]
                        defaults = _rows(entry, signature)[0]
                        entries[number] = misses.Entry(signature, entry.misses, defaults=defaults, listed=listed)
            self._misses[target] = misses.TargetMisses(target, entries, self._history)
        return self._misses[target]

    def cases(
        self, target: Target, signatures: Mapping[str, p.Signature]
    ) -> tuple[Sequence[Case], list[p.WorkloadError]]:
        settings = self._settings[target] = {}
        errors = []
        rank_in_entry: dict[Case, int] = {}  # the heaviest first
        for number, (address, entry) in enumerate(self._entries):
            if address not in signatures:
                continue
            try:
                weighted = list(self._weighted_cases(entry, signatures[address]))
            except BadInput as error:
                errors.append(p.WorkloadError(Case(address, Fields()), str(error)))
                continue
            weighted += self._misses_on(target, signatures).cases(number)
            for rank, (case, weight) in enumerate(sorted(weighted, key=lambda pair: -pair[1])):
                # A case that is listed more than once keeps its first settings, and its weights and paths add up.
                so_far = settings.get(case, dataclasses.replace(entry.settings, weight=0.0))
                total = so_far.weight + weight * entry.settings.weight
                start_from = tuple(dict.fromkeys([*so_far.start_from, *entry.settings.start_from]))
                settings[case] = dataclasses.replace(so_far, weight=total, start_from=start_from)
                rank_in_entry.setdefault(case, rank)

        def urgency(case: Case) -> tuple[datetime.datetime, int]:
            """What has waited longest goes first, so that a short budget reaches every case in a few sweeps."""
            return self.last_answered.get((target.device, case), datetime.datetime.min), rank_in_entry[case]

        return sorted(settings, key=urgency), errors

    def _weighted_cases(self, entry: SweepEntry, signature: p.Signature) -> Iterator[tuple[Case, float]]:
        listed = _rows(entry, signature)
        # What is only there to fill in for misses, such as a dtype, is no case by itself.
        lists_any = bool(entry.cases) or listed != [{}]
        if entry.misses is None or (lists_any and signature.required <= listed[0].keys()):
            for params in listed:
                weight = 1.0 if "weight" in signature.parameters else params.pop("weight", 1.0)
                _check_parameters(params, signature)
                for case in signature.cases(plain(params)):
                    yield case, weight


def _rows(entry: SweepEntry, signature: p.Signature) -> list[dict[str, Any]]:
    """The entry's cases and shapes, crossed with its grid. If it has none of those, that is one empty row."""
    rows = list(entry.cases)
    if entry.shapes:
        rows += entry.shapes.cases(signature)
    for name in entry.grid:
        if any(name in row for row in rows):
            sheet = entry.shapes.name if entry.shapes else None
            raise BadInput(f"{name} is in both {sheet} and the grid: keep one")
    points = [dict(zip(entry.grid, values, strict=True)) for values in itertools.product(*entry.grid.values())]
    return [{**row, **point} for row in rows or [{}] for point in points]


def _check_parameters(params: Mapping[str, Any], signature: p.Signature) -> None:
    unknown = params.keys() - set(signature.parameters)
    if unknown and not signature.open_ended:
        name = next(iter(unknown))
        hint = suggest(name, (*signature.parameters, "weight"))
        raise BadInput(f"{signature.workload} has no parameter {name}. {hint}")
