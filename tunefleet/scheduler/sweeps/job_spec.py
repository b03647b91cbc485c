"""Turns a sweep file's entries into cases, once workers have told what parameters each workload takes."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.findings import Finding
from tunefleet.model import Case, Fields, Key, Target, plain
from tunefleet.naming.summaries import name_in_label
from tunefleet.scheduler.job_spec import JobKind, JobSpec, SearchSettings
from tunefleet.scheduler.sweeps.file import SweepEntry
from tunefleet.workers import protocol as p

MAX_MISSES = 200  # the commonest, for each entry and device model


class SweepSpec(JobSpec):
    """A sweep's entries, and what came of them on each target. ``cases`` fills that in, once for each target.

    A *miss* is a key that a program called and that its table had no exact answer for.
    """

    kind = JobKind.SWEEP

    def __init__(
        self,
        entries: Sequence[tuple[str, SweepEntry]],
        threshold: float,
        last_answered: Mapping[tuple[str, Case], datetime.datetime],
    ) -> None:
        """``entries`` come with their workloads' addresses."""
        self._entries = entries
        self.threshold = threshold
        self.last_answered = last_answered
        self.workloads = list(dict.fromkeys(address for address, _ in entries))
        self._settings: dict[Target, dict[Case, SearchSettings]] = {}
        # The kernels and keys of the misses that each case was made for.
        self.missed: dict[tuple[Target, Case], list[tuple[str, Key]]] = collections.defaultdict(list)
        self.skipped: list[Finding] = []  # misses of which no case could be made

    def settings(self, target: Target, case: Case) -> SearchSettings | None:
        return self._settings[target][case]

    def cases(
        self, target: Target, signatures: Mapping[str, p.Signature]
    ) -> tuple[Sequence[Case], list[p.WorkloadError]]:
        settings = self._settings[target] = {}
        errors = []
        rank_in_entry: dict[Case, int] = {}  # the heaviest first
        for address, entry in self._entries:
            if address not in signatures:
                continue
            try:
                weighted = list(self._weighted_cases(target, entry, signatures[address]))
            except BadInput as error:
                errors.append(p.WorkloadError(Case(address, Fields()), str(error)))
                continue
            for rank, (case, weight) in enumerate(sorted(weighted, key=lambda pair: -pair[1])):
                # A case that is listed more than once keeps its first settings, and its weights add up.
                so_far = settings.get(case, dataclasses.replace(entry.settings, weight=0.0))
                settings[case] = dataclasses.replace(so_far, weight=so_far.weight + weight * entry.settings.weight)
                rank_in_entry.setdefault(case, rank)

        def urgency(case: Case) -> tuple[datetime.datetime, int]:
            """What has waited longest goes first, so that a short budget reaches every case in a few sweeps."""
            return self.last_answered.get((target.device, case), datetime.datetime.min), rank_in_entry[case]

        return sorted(settings, key=urgency), errors

    def _weighted_cases(
        self, target: Target, entry: SweepEntry, signature: p.Signature
    ) -> Iterator[tuple[Case, float]]:
        rows = list(entry.cases)
        if entry.shapes:
            rows += entry.shapes.cases(signature)
        for name in entry.grid:
            if any(name in row for row in rows):
                sheet = entry.shapes.name if entry.shapes else None
                raise BadInput(f"{name} is in both {sheet} and the grid: keep one")
        points = [dict(zip(entry.grid, values, strict=True)) for values in itertools.product(*entry.grid.values())]
        listed = [{**row, **point} for row in rows or [{}] for point in points]

        # What is only there to fill in for misses, such as a dtype, is no case by itself.
        lists_whole_cases = bool(rows or entry.grid) and signature.required <= listed[0].keys()
        if entry.misses is None or lists_whole_cases:
            for params in listed:
                weight = 1.0 if "weight" in signature.parameters else params.pop("weight", 1.0)
                _check_parameters(params, signature)
                for case in signature.cases(plain(params)):
                    yield case, weight
        yield from self._cases_from_misses(target, entry.misses or (), signature, defaults=listed[0])

    def _cases_from_misses(
        self, target: Target, misses: Sequence[Mapping[str, Any]], signature: p.Signature, defaults: Mapping[str, Any]
    ) -> Iterator[tuple[Case, float]]:
        """A key's fields become the parameters of the same names, and ``defaults`` gives the rest."""
        ours = [
            miss
            for miss in misses
            if miss["kernel"] in signature.kernels
            and miss.get("arch", target.arch) == target.arch
            and miss["count"] > 0
        ]
        commonest = sorted(ours, key=lambda miss: -miss["count"])[:MAX_MISSES]
        mean_count = statistics.fmean(miss["count"] for miss in commonest) if commonest else 1.0
        for miss in commonest:
            key = Key(miss["key"])
            given = {**defaults, **{name: _as_parameter(value) for name, value in key.items()}}
            params = {name: value for name, value in given.items() if name in signature.parameters}
            if lacking := sorted(signature.required - params.keys()):
                why = f"this miss does not give {', '.join(lacking)} for {signature.workload}: add a case that does"
                self.skipped.append(Finding("skipped", miss["kernel"], key, device=target.device, message=why))
                continue
            case = Case(signature.workload, Fields(params))
            self.missed[target, case].append((miss["kernel"], key))
            yield case, miss["count"] / mean_count


def _as_parameter(field: Any) -> Any:
    """A key's field as a case gives it. A function argument is given by its name."""
    return (isinstance(field, str) and name_in_label(field)) or field


def _check_parameters(params: Mapping[str, Any], signature: p.Signature) -> None:
    unknown = params.keys() - set(signature.parameters)
    if unknown and not signature.open_ended:
        name = next(iter(unknown))
        hint = suggest(name, (*signature.parameters, "weight"))
        raise BadInput(f"{signature.workload} has no parameter {name}. {hint}")
