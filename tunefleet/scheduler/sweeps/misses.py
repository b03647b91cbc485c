"""Chooses the cases that a sweep makes of misses: all that earlier runs took, and the commonest new ones.

An entry takes the misses of the kernels that its workload calls. Reading the workload's code shows most of those, but
not one behind a module, a custom op or a registry. So a few misses of any other kernel are *probes*: their cases are
discovered before the rest are listed, which shows what the workload really calls.
"""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.errors import NoAnswer
from tunefleet.findings import Finding
from tunefleet.model import Case, Fields, Key, Target, key_family, key_position
from tunefleet.naming.summaries import name_in_label
from tunefleet.scheduler.sweeps import miss_findings
from tunefleet.scheduler.sweeps.miss_findings import Omission
from tunefleet.scheduler.sweeps.miss_history import Miss, MissHistory, TakenMiss, spellings
from tunefleet.workers import protocol as p

# These are for each entry and device model.
MAX_NEW = 200  # cases in one run
MAX_KEPT = 5000  # misses in all
_PROBES_PER_KERNEL = 4
_MAX_PROBES = 16
_MAX_FIRST_PROBES = 100  # of kernels that no entry's code shows, which have no other way to be tuned

_GROWTH_TO_STORE = 1.1  # A count is stored again once it has grown by this factor, so that quiet nights store nothing.

Log = Sequence[Mapping[str, Any]]


@dataclass(eq=False)
class Entry:
    """One entry of the sweep, and its misses on one target. Only ``TargetMisses`` changes it."""

    signature: p.Signature
    log: Log | None
    defaults: Mapping[str, Any]  # its first case, which gives the parameters that a key does not
    listed: Collection[Case]  # the cases that the file gives it
    position: int = 0  # among the entries with the same workload
    logged: Mapping[Miss, int] = field(default_factory=dict)  # the log's counts, the commonest first
    earlier: dict[Miss, TakenMiss] = field(default_factory=dict)  # what earlier runs took
    calls: set[str] = field(default_factory=set)  # the kernels that its workload is known to call
    probes: dict[str, list[Case]] = field(default_factory=dict)  # by kernel

    def case_of(self, key: Key) -> Case:
        """A key's fields become the parameters of the same names. A function argument is given by its name."""
        fields = {name: (isinstance(value, str) and name_in_label(value)) or value for name, value in key.items()}
        given = {**self.defaults, **fields}
        params = {name: value for name, value in given.items() if name in self.signature.parameters}
        return Case(self.signature.workload, Fields(params))

    def lacking(self, key: Key) -> list[str]:
        return sorted(self.signature.required - key.keys() - self.defaults.keys())

    def has_kept(self, miss: Miss) -> bool:
        """A case that could not be set up is not kept: it has no search, so it could never be retired."""
        return miss in self.earlier and self.earlier[miss].params is not None

    def count_of(self, miss: Miss) -> int:
        """A log that was rotated starts from nothing, and a key that has been tuned is hardly counted again."""
        return max(self.logged.get(miss, 0), self.earlier[miss].count if miss in self.earlier else 0)


class TargetMisses:
    """The misses of one run on one target: which entry took which, and why the others were left out.

    The sweep's spec calls ``probes``, then ``cases`` for each entry, and ``on_discovered`` with each answer.
    """

    def __init__(self, target: Target, by_number: Mapping[int, Entry], history: MissHistory) -> None:
        """``by_number`` has the entries that may have misses, by their places in the file."""
        self._target = target
        self._by_number = by_number
        self._entries = entries = list(by_number.values())
        self._history = history
        self._by_workload: dict[str, list[Entry]] = collections.defaultdict(list)
        self._listed = {case for entry in entries for case in entry.listed}
        self._tuned_before = {
            (each.case.workload, miss)
            for each in history.tuned
            if each.device == target.device
            for miss in spellings(each.kernel, each.key)
        }
        self._taken: dict[Case, list[tuple[Entry, Miss]]] = collections.defaultdict(list)
        self._errors: dict[Case, str] = {}
        self._reasons: dict[Miss, str] = {}  # why an entry whose workload calls the kernel has not taken the miss
        self.to_store: list[TakenMiss] = []

        counts: dict[int, dict[Miss, int]] = {}  # Entries may share a log.
        for entry in entries:
            namesakes = self._by_workload[entry.signature.workload]
            entry.position = len(namesakes)
            namesakes.append(entry)
            entry.calls = set(entry.signature.kernels)
            if id(entry.log) not in counts:
                counts[id(entry.log)] = counts_on(target.arch, entry.log or ())
            entry.logged = counts[id(entry.log)]
        self._recall_old_runs()
        self._recall_taken()
        self._reproduced_before = {miss for each in entries for miss, was in each.earlier.items() if was.reproduced}

    # What earlier runs took

    def _recall_taken(self) -> None:
        """The file may have been edited since, so a miss goes to the entry that is most like the one that took it."""
        for taken in self._history.taken:
            entries = self._by_workload.get(taken.case.workload)
            if entries and taken.arch == self._target.arch:
                likeness = [
                    (each.case_of(taken.miss.key) == taken.case, each.position == taken.position) for each in entries
                ]
                earlier = entries[likeness.index(max(likeness))].earlier
                # One device model's failure does not take a case from the others of its architecture.
                if taken.params is not None or taken.miss not in earlier:
                    earlier[taken.miss] = taken

    def _recall_old_runs(self) -> None:
        """A case of release 0.1.0 is taken for a miss if the file does not list it, and a miss could have made it."""
        seen = set(self._listed)
        for old in self._history.of_old_runs:
            if old.arch != self._target.arch or old.case in seen:
                continue
            for entry in self._by_workload.get(old.case.workload, ()):
                made = entry.case_of(old.key)
                if entry.log is not None and old.case.params.items() <= made.params.items():
                    miss = Miss(old.kernel, old.key)
                    # It counts as reproduced only once this run has seen that, which is what gets it stored.
                    entry.earlier[miss] = TakenMiss(
                        miss, old.arch, made, position=entry.position, count=0, params=old.params, reproduced=False
                    )
                    seen.add(old.case)
                    break

    # Finding out what workloads call

    def probes(self) -> list[Case]:
        """The cases to discover first. The smallest lead, as another kernel's sizes may be too much for a workload."""
        seen_in_code = {kernel for entry in self._entries if entry.log is not None for kernel in entry.calls}
        sizes: dict[Case, float] = {}
        for entry in self._entries:
            keys_by_kernel = collections.defaultdict(list)
            for miss in entry.logged:
                is_open = miss.kernel not in entry.calls and miss not in self._reproduced_before
                is_retired = miss in entry.earlier and self._is_retired(entry, miss)
                if is_open and not is_retired and not entry.lacking(miss.key):
                    keys_by_kernel[miss.kernel].append(miss.key)
            # Every kernel gets one probe before any gets two, and those that no entry is seen to call come first.
            kernels = sorted(keys_by_kernel, key=lambda kernel: kernel in seen_in_code)
            samples = [[(kernel, key) for key in _samples(keys_by_kernel[kernel])] for kernel in kernels]
            chosen: set[Case] = set()
            for kernel, key in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*samples))):
                case = entry.case_of(key)
                is_first = kernel not in entry.probes and kernel not in seen_in_code
                if case in chosen or len(chosen) < (_MAX_FIRST_PROBES if is_first else _MAX_PROBES):
                    chosen.add(case)
                    entry.probes.setdefault(kernel, []).append(case)
                    sizes[case] = _size(case.params)
        return sorted(sizes, key=sizes.__getitem__)

    def on_discovered(self, case: Case, answer: p.Discovered | p.WorkloadError) -> None:
        called = set()
        if isinstance(answer, p.Discovered):
            self._errors.pop(case, None)
            called = {
                miss for each in answer.kernels for miss in spellings(each.kernel_key.kernel, each.kernel_key.key)
            }
            for entry in self._by_workload.get(case.workload, ()):
                entry.calls |= {miss.kernel for miss in called}
        else:
            self._errors[case] = answer.message
            if answer.exit_code == NoAnswer.exit_code:
                return  # The budget ended first, so it is as new tomorrow as it was tonight.
        params = answer.basis.params if isinstance(answer, p.Discovered) else None
        for entry, miss in self._taken.get(case, ()):
            before = entry.earlier.get(miss)
            now = TakenMiss(
                miss,
                self._target.arch,
                case,
                position=entry.position,
                count=entry.count_of(miss),
                params=params,
                reproduced=miss in called or (before is not None and before.reproduced),
            )
            if before is None or _is_news(before, now):
                self.to_store.append(now)

    # Choosing

    def cases(self, number: int) -> list[tuple[Case, float]]:
        """An entry's cases from misses. A case has a weight for each of its misses, and those average 1."""
        entry = self._by_number.get(number)
        if entry is None:
            return []
        cases = self._possible_cases(entry)
        workload = entry.signature.workload
        known = {case for miss, case in cases.items() if entry.has_kept(miss) or (workload, miss) in self._tuned_before}
        # Those that have failed before go last, or they would keep their places for ever.
        waiting = [miss for miss, case in cases.items() if case not in known and case not in self._listed]
        waiting.sort(key=lambda miss: (miss in entry.earlier, -entry.count_of(miss)))
        new = set(itertools.islice(dict.fromkeys(cases[miss] for miss in waiting), MAX_NEW))
        for miss in waiting:
            if cases[miss] not in new:
                self._reasons[miss] = f"an entry takes {MAX_NEW} new cases a night, so a later sweep will get to it"
                del cases[miss]

        commonest = sorted(cases, key=lambda miss: -entry.count_of(miss))
        for miss in commonest[MAX_KEPT:]:
            self._reasons[miss] = f"an entry keeps its {MAX_KEPT:,} commonest misses: retire some to make room"
        counts = {miss: entry.count_of(miss) for miss in commonest[:MAX_KEPT]}
        mean_count = statistics.fmean([count for count in counts.values() if count] or [1])
        for miss in counts:
            self._taken[cases[miss]].append((entry, miss))
        return [(cases[miss], count / mean_count or 1.0) for miss, count in counts.items()]

    def _possible_cases(self, entry: Entry) -> dict[Miss, Case]:
        workload = entry.signature.workload
        kept = [miss for miss in entry.earlier if entry.has_kept(miss)]
        cases = {}
        for miss in dict.fromkeys([*kept, *(miss for miss in entry.logged if miss.kernel in entry.calls)]):
            if self._is_retired(entry, miss):
                continue
            if lacking := entry.lacking(miss.key):
                reason = f"its key does not give {', '.join(lacking)} for {workload}: add a case that does"
                self._reasons.setdefault(miss, reason)
            else:
                cases[miss] = entry.case_of(miss.key)
        return cases

    def _is_retired(self, entry: Entry, miss: Miss) -> bool:
        retired = self._history.retired
        if not retired:
            return False
        before = entry.earlier.get(miss)
        if before is not None and before.params is not None and Case(before.case.workload, before.params) in retired:
            return True
        return entry.case_of(miss.key) in retired

    # Saying what was left out

    def omissions(self, logs: Iterable[Log], tuned: Collection[Miss]) -> Iterator[Omission]:
        """``logs`` include those of entries that could not be loaded. ``tuned`` has the keys of the run's studies."""
        counts: dict[Miss, int] = {}
        for entry in self._entries:
            counts.update({miss: entry.count_of(miss) for miss in entry.earlier if miss in self._reasons})
        for log in logs:
            counts.update(counts_on(self._target.arch, log))
        cases = {miss: case for case, taken in self._taken.items() for _, miss in taken}
        for miss, count in counts.items():
            # An edit may rename a kernel or a function in its key, and the log still has the line from before.
            if miss in tuned or (miss in cases and miss in self._reproduced_before):
                continue
            reason, detail = self._why_not(miss, cases.get(miss))
            yield Omission(miss, self._target.device, calls=count, reason=reason, detail=detail)

    def _why_not(self, miss: Miss, case: Case | None) -> tuple[str, str]:
        """The reason and its detail, from the entry that came closest to tuning the miss."""
        if case in self._errors:
            return "its case was not set up", str(case)
        if case is not None:
            return "its case does not call the kernel with this key", str(case)
        if miss in self._reasons:
            return self._reasons[miss], ""
        entries = [entry for entry in self._entries if miss in entry.logged]
        if not entries:
            return "the entries that read this log are broken", ""
        for entry in entries:
            if (miss.kernel in entry.calls or miss in entry.earlier) and self._is_retired(entry, miss):
                return "its case is retired: list it in the file, or tune it, to bring it back", ""
        reason = "no workload that reads this log was seen to call the kernel: add an entry for one that does"
        for entry in entries:
            for probe in entry.probes.get(miss.kernel, ()):
                if probe in self._errors:
                    return reason, f"trying {probe} gave: {_last_line(self._errors[probe])}"
        for entry in entries:
            if lacking := entry.lacking(miss.key):
                return reason, f"to try {entry.signature.workload}, add a case that gives {', '.join(lacking)}"
            if miss.kernel not in entry.probes:
                return reason, f"{entry.signature.workload} was not run on it: the log has too many other kernels"
        return reason, ""


def findings_of(
    targets: Mapping[Target, TargetMisses], logs: Iterable[Log], tuned: Iterable[tuple[Target, p.KernelKey]]
) -> list[Finding]:
    """Names the misses that no entry has tuned. ``tuned`` has each study of the run."""
    logs = list({id(log): log for log in logs}.values())
    tuned_on: dict[Target, set[Miss]] = collections.defaultdict(set)
    for target, kernel_key in tuned:
        tuned_on[target] |= spellings(kernel_key.kernel, kernel_key.key)
    omissions = [each for target, misses in targets.items() for each in misses.omissions(logs, tuned_on[target])]
    archs = {target.arch for target in targets}
    for log in logs:
        elsewhere = collections.defaultdict(list)
        for line in log:
            if line.get("arch") and str(line["arch"]) not in archs:
                elsewhere[str(line["arch"])].append(line)
        for arch, lines in elsewhere.items():
            reason = "this sweep ran on no device of that architecture"
            omissions += [Omission(miss, arch, count, reason) for miss, count in counts_on(arch, lines).items()]
    return list(miss_findings.findings_of(omissions))


def counts_on(arch: str, log: Log) -> dict[Miss, int]:
    """The commonest first. A key has a line for each device model, and a line that names no architecture is for all."""
    counts: collections.Counter[Miss] = collections.Counter()
    for line in log:
        if str(line.get("arch") or arch) == arch and line["count"] > 0:
            counts[Miss(line["kernel"], Key(line["key"]))] += line["count"]
    return dict(counts.most_common())


def _last_line(message: str) -> str:
    return message.strip().rpartition("\n")[2]


def _size(fields: Fields) -> float:
    return sum(key_position(fields))


def _samples(keys: Sequence[Key]) -> list[Key]:
    """The commonest, the smallest, the largest, and then those with other options: each may take another path."""
    by_family: dict[Any, Key] = {}
    for key in keys:
        by_family.setdefault(key_family(key), key)
    samples = dict.fromkeys([keys[0], min(keys, key=_size), max(keys, key=_size), *by_family.values(), *keys])
    return list(samples)[:_PROBES_PER_KERNEL]


def _is_news(before: TakenMiss, now: TakenMiss) -> bool:
    if now.params is None:
        return False  # A case that is kept stays so while its workload is broken.
    changed = (before.case, before.params, before.reproduced) != (now.case, now.params, now.reproduced)
    return changed or now.count > _GROWTH_TO_STORE * before.count
