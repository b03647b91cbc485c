"""What a sweep remembers of the misses that it has taken.

Once a miss is tuned it is a hit, which no program logs again, so the log can't be that memory. Each run stores what it
has newly taken in its job's options, and a later run reads those of all runs of the same file name and tag.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunefleet.db import cases, sweeps
from tunefleet.db.database import Database
from tunefleet.model import Case, Fields, Key
from tunefleet.naming.kernels import plain_name
from tunefleet.naming.summaries import name_in_label

OPTION = "misses"  # Every run has it among its options, except those of release 0.1.0.


class Miss(NamedTuple):
    """A key that a program called, and that its table had no exact answer for."""

    kernel: str
    key: Key


def spellings(kernel: str, key: Key) -> set[Miss]:
    """How logs may list a key. One from release 0.1.0 has no suffix on a kernel's name, and no function in a key."""
    older_key = Key({name: value for name, value in key.items() if not name_in_label(str(value))})
    return {Miss(kernel, key), Miss(plain_name(kernel), older_key)}


@dataclass(frozen=True)
class TakenMiss:
    """A miss of which an entry has made a case, and what came of that."""

    miss: Miss
    arch: str
    case: Case
    position: int  # of its entry, among those with the same workload
    count: int  # the highest that a log has shown; 0 if that is not known
    params: Fields | None  # the case's, with the workload's defaults filled in; None if it could not be set up
    reproduced: bool  # The case called the kernel with this very key.

    def to_json(self) -> dict[str, Any]:
        return dict(
            kernel=self.miss.kernel,
            key=self.miss.key,
            arch=self.arch,
            workload=self.case.workload,
            case=self.case.params,
            position=self.position,
            count=self.count,
            params=self.params,
            reproduced=self.reproduced,
        )

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> TakenMiss:
        return TakenMiss(
            miss=Miss(fields["kernel"], Key(fields["key"])),
            arch=fields["arch"],
            case=Case(fields["workload"], Fields(fields["case"])),
            position=fields["position"],
            count=fields["count"],
            params=None if fields["params"] is None else Fields(fields["params"]),
            reproduced=fields["reproduced"],
        )


@dataclass(frozen=True)
class MissHistory:
    """What the store held when a sweep began."""

    taken: Sequence[TakenMiss] = ()  # the oldest first
    tuned: Sequence[sweeps.TunedCase] = ()  # by any job
    # The cases that only runs of release 0.1.0 have tuned. Those did not store which of them came from misses.
    of_old_runs: Sequence[sweeps.TunedCase] = ()
    retired: Collection[Case] = frozenset()  # each as it was given, and with its workload's defaults filled in


def read(database: Database, *, file_name: str, tag: str, has_log: bool) -> MissHistory:
    history: MissHistory = database.read(
        functools.partial(_read, file_name=file_name, tag=tag, has_log=has_log), MissHistory()
    )
    return history


def _read(connection: Any, *, file_name: str, tag: str, has_log: bool) -> MissHistory:
    runs = sweeps.options_of_runs(connection, file_name, tag)
    taken = [TakenMiss.from_json(fields) for options in runs.values() for fields in options.get(OPTION, ())]
    if not taken and not has_log:
        return MissHistory()

    of_old_runs = []
    if old_runs := {job for job, options in runs.items() if OPTION not in options}:
        tuned_since = {(each.arch, each.case) for each in sweeps.tuned_by(connection, runs.keys() - old_runs)}
        of_old_runs = [
            each for each in sweeps.tuned_by(connection, old_runs) if (each.arch, each.case) not in tuned_since
        ]
    retired = cases.retired(connection)
    if retired:
        retired |= {Case(case.workload, params) for case, params in cases.stored(connection) if case in retired}
    return MissHistory(taken, sweeps.with_current_winners(connection, tag), of_old_runs=of_old_runs, retired=retired)
