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
from tunefleet.scheduler.job_spec import JobSpec, SearchSettings
from tunefleet.scheduler.sweeps.file import SweepEntry
from tunefleet.workers import protocol as p

MAX_MISSES = 200  # the commonest, for each entry and device model


class SweepSpec(JobSpec):
    def __init__(
        self,
        entries: Sequence[tuple[str, SweepEntry]],
        threshold: float,
        answered: Mapping[tuple[str, Case], datetime.datetime],
    ) -> None:
        """``entries`` come with their workloads' addresses."""
        self._entries, self.threshold, self.answered = entries, threshold, answered
        self.workloads = list(dict.fromkeys(address for address, _ in entries))
        self._terms: dict[Target, dict[Case, SearchSettings]] = {}
        self.missed: dict[tuple[Target, Case], list[tuple[str, Key]]] = collections.defaultdict(list)
        self.skipped: list[Finding] = []

    def terms(self, target: Target, case: Case) -> SearchSettings | None:
        return self._terms[target][case]

    def cases(
        self, target: Target, signatures: Mapping[str, p.Signature]
    ) -> tuple[Sequence[Case], list[p.WorkloadError]]:
        terms = self._terms[target] = {}
        mistakes, turns = [], dict[Case, int]()
        for address, entry in ((address, entry) for address, entry in self._entries if address in signatures):
            try:
                weighted = list(self._weighted(target, entry, signatures[address]))
            except BadInput as error:
                mistakes.append(p.WorkloadError(Case(address, Fields()), str(error)))
                continue
            for turn, (case, weight) in enumerate(sorted(weighted, key=lambda pair: -pair[1])):
                first = terms.get(case, dataclasses.replace(entry.terms, weight=0.0))
                terms[case] = dataclasses.replace(first, weight=first.weight + weight * entry.terms.weight)
                turns.setdefault(case, turn)

        def urgency(case: Case) -> tuple[Any, ...]:
            """What has waited longest goes first, so that a short budget reaches every case in a few nights."""
            return self.answered.get((target.device, case), datetime.datetime.min), turns[case]

        return sorted(terms, key=urgency), mistakes

    def _weighted(self, target: Target, entry: SweepEntry, signature: p.Signature) -> Iterator[tuple[Case, float]]:
        rows = [*entry.cases, *(entry.shapes.cases(signature) if entry.shapes else ())]
        for name in (name for name in entry.grid if any(name in row for row in rows)):
            raise BadInput(f"{name} is in both {entry.shapes and entry.shapes.name} and the grid: keep one")
        points = [dict(zip(entry.grid, values, strict=True)) for values in itertools.product(*entry.grid.values())]
        listed = [{**row, **point} for row in rows or [{}] for point in points]
        # What is only there to fill in for misses, such as a dtype, is no case by itself.
        partial = entry.misses is not None and not signature.required <= listed[0].keys()
        for params in listed if (rows or entry.grid or entry.misses is None) and not partial else ():
            weight = 1.0 if "weight" in signature.parameters else params.pop("weight", 1.0)
            for name in () if signature.open_ended else params.keys() - set(signature.parameters):
                raise BadInput(
                    f"{signature.workload} has no parameter {name}. {suggest(name, (*signature.parameters, 'weight'))}"
                )
            yield from ((case, weight) for case in signature.cases(plain(params)))
        yield from self._from_misses(target, entry.misses or (), signature, listed[0])

    def _from_misses(
        self, target: Target, misses: Sequence[Mapping[str, Any]], signature: p.Signature, first: Mapping[str, Any]
    ) -> Iterator[tuple[Case, float]]:
        """A key's fields become the parameters of the same names. The entry's first case gives the rest."""
        ours = (m for m in misses if m["kernel"] in signature.kernels and m.get("arch", target.arch) == target.arch)
        commonest = sorted((miss for miss in ours if miss["count"] > 0), key=lambda miss: -miss["count"])[:MAX_MISSES]
        mean = statistics.fmean(miss["count"] for miss in commonest) if commonest else 1.0
        for miss in commonest:
            key = Key(miss["key"])
            params = {name: value for name, value in {**first, **key}.items() if name in signature.parameters}
            if lacking := sorted(signature.required - params.keys()):
                why = f"this miss does not give {', '.join(lacking)} for {signature.workload}: add a case that does"
                self.skipped.append(Finding("skipped", miss["kernel"], key, target.device, why))
                continue
            case = Case(signature.workload, Fields(params))
            self.missed[target, case].append((miss["kernel"], key))
            yield case, miss["count"] / mean
