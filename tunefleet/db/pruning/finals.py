"""Finds the old finals, and the old times of whole operations, that nothing reads any more."""

from __future__ import annotations

import datetime
import itertools
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from tunefleet.db import operations, regressions
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among, text_digest
from tunefleet.db.pruning.plan import Plan, highest_id
from tunefleet.db.trials import ROWS_PER_FETCH
from tunefleet.db.versions import VERSIONS_OPTION
from tunefleet.wording import shown_name


class _Final(NamedTuple):
    id: int
    job: int
    created_at: datetime.datetime
    version: int
    config: str
    reason: str
    current: bool | None
    searches: tuple[int, ...]  # one for each case


class _OperationTime(NamedTuple):
    id: int
    job: int
    created_at: datetime.datetime
    parts: tuple[tuple[int, str, str], ...]  # each one's version, key digest and config


_Night = TypeVar("_Night", _Final, _OperationTime)


@dataclass(frozen=True)
class _Jobs:
    """The ids of a store's jobs, by what they were."""

    sweeps: set[int]
    released: set[int]  # those that note no versions, as with release 0.1.0


def _read_jobs(connection: sa.Connection) -> _Jobs:
    found = _Jobs(sweeps=set(), released=set())
    for id, command, options in connection.execute(sa.select(t.jobs.c.id, t.jobs.c.command, t.jobs.c.options)):
        if command == "sweep":
            found.sweeps.add(id)
        if VERSIONS_OPTION not in json.loads(options):
            found.released.add(id)
    return found


def _first_of_each(nights: Iterable[_Night], kind: Callable[[_Night], Hashable]) -> list[_Night]:
    first: dict[Hashable, _Night] = {}
    for night in nights:
        first.setdefault(kind(night), night)
    return list(first.values())


def _recent(nights: Sequence[_Night], plan: Plan, jobs: _Jobs) -> Iterator[_Night]:
    """Those after the cutoff, and those that set the time to beat. ``nights`` has the newest first."""
    yield from (night for night in nights if night.created_at >= plan.cutoff)
    yield from nights[: plan.finals_read]
    yield from [night for night in nights if night.job in jobs.sweeps][: plan.finals_read]


def _behind_exports(finals: Sequence[_Final], plan: Plan, jobs: _Jobs) -> Iterator[_Final]:
    """What tables since the horizon are made of. ``finals`` are one key's in the kept versions, the newest first."""
    yield from (final for final in finals if final.current or final.reason != "kept")
    yield from _first_of_each((each for each in finals if each.created_at < plan.cutoff), lambda each: each.version)
    # These give an entry its time: see `Shelf.winning_times`.
    by_id = sorted(finals, key=lambda final: final.id)
    released = (final for final in reversed(by_id) if final.job in jobs.released)
    for in_order in (by_id, released):
        yield from _first_of_each(in_order, lambda final: (final.searches, final.config))


def _behind_rollbacks(
    finals: Sequence[_Final], jobs: _Jobs, fingerprints: dict[int, str], kept_versions: set[int]
) -> Iterator[_Final]:
    """Those that show which configs won a key, and in what order. ``finals`` has the newest first."""
    sweeps = _first_of_each(
        (each for each in finals if each.job in jobs.sweeps), lambda each: fingerprints[each.version]
    )
    last_sweep = {fingerprints[final.version]: final for final in sweeps}

    def kind(final: _Final) -> Hashable:
        # A rollback prefers the winners of the present code, and of code that was swept, to those of experiments.
        is_swept = fingerprints[final.version] in last_sweep
        return final.config, is_swept, final.version if final.version in kept_versions else None

    for final in _first_of_each(finals, kind):
        yield final
        yield last_sweep.get(fingerprints[final.version], final)
    yield from (final for final in finals if final.reason == "rollback")


def _by_key(connection: sa.Connection, tag: str, versions: Iterable[int]) -> Iterator[tuple[str, list[_Final]]]:
    """Each key's digest with its finals, the newest first."""
    winner, times = t.winners.c, t.winner_times.c
    columns = (winner.id, winner.job_id, winner.created_at, winner.version_id, winner.config, winner.reason)
    query = sa.select(*columns, winner.current, times.search_id, winner.key_digest).join_from(t.winners, t.winner_times)
    query = query.where(winner.tag == tag, is_among(winner.version_id, versions))
    query = query.order_by(winner.key_digest, winner.created_at.desc(), winner.id.desc(), times.position)
    rows = connection.execute(query.execution_options(yield_per=ROWS_PER_FETCH))
    for key_digest, of_key in itertools.groupby(rows, key=operator.itemgetter(-1)):
        finals = []
        for _, group in itertools.groupby(of_key, key=operator.itemgetter(0)):
            of_final = list(group)
            finals.append(_Final._make([*of_final[0][:-2], tuple(row[-2] for row in of_final)]))
        yield key_digest, finals


def add_finals(connection: sa.Connection, plan: Plan) -> None:
    """Adds to the plan the finals that can go, of every tag but the gates'."""
    jobs = _read_jobs(connection)
    versions = sa.select(t.versions.c.id, t.versions.c.kernel, t.versions.c.fingerprint, t.targets.c.device)
    lineages: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)  # the fingerprints, by version
    for id, kernel, fingerprint, device in connection.execute(versions.join(t.targets).where(~t.is_gates_version)):
        lineages[kernel, device][id] = fingerprint
    highest = highest_id(connection, t.winners)
    for tag, kept_versions in plan.kept_versions.items():
        unclosed = regressions.unclosed_subjects(connection, tag)
        disputed = {(kernel, device, text_digest(key.text)) for kernel, key, device in unclosed}
        for (kernel, device), fingerprints in lineages.items():
            last_of_job: dict[tuple[int, int], _Final] = {}  # for each of the plan's `dated_visits`
            spare: dict[int, tuple[int, ...]] = {}  # their searches, by the ids of the finals
            for key_digest, finals in _by_key(connection, tag, fingerprints):
                of_kept = [final for final in finals if final.version in kept_versions]
                needed = {final.id for final in _recent(finals, plan, jobs)} | {highest}
                needed.update(final.id for final in _behind_exports(of_kept, plan, jobs))
                needed.update(final.id for final in _behind_rollbacks(finals, jobs, fingerprints, kept_versions))
                for final in (each for each in of_kept if (each.version, each.job) in plan.dated_visits[tag]):
                    last = last_of_job.setdefault((final.version, final.job), final)
                    if final.created_at > last.created_at:
                        last_of_job[final.version, final.job] = final
                for final in finals:
                    if final.id in needed or (kernel, device, key_digest) in disputed:
                        plan.timed_searches.update(final.searches)
                    else:
                        spare[final.id] = final.searches
            for final in last_of_job.values():
                plan.timed_searches.update(spare.pop(final.id, ()))
            plan.history.winners += spare
            plan.counts.update(winners=len(spare), winner_times=sum(map(len, spare.values())))


def add_operations(connection: sa.Connection, plan: Plan) -> None:
    """Adds to the plan the times of whole operations that can go. Those of gates go by their age alone."""
    if not operations.have_tables(connection):
        return
    jobs = _read_jobs(connection)
    disputed = {
        (tag, name, key.text, device)
        for tag in plan.kept_versions
        for name, key, device in regressions.unclosed_subjects(connection, tag)
    }
    operation, part = t.operations.c, t.operation_parts.c
    subject = (operation.tag, operation.workload, operation.params, t.targets.c.device)
    query = sa.select(*subject, operation.id, operation.job_id, operation.created_at, operation.given)
    query = query.add_columns(part.version_id, part.key_digest, part.config)
    query = query.select_from(t.operations.join(t.targets).join(t.operation_parts))
    query = query.order_by(*subject, operation.created_at.desc(), operation.id.desc(), part.position)
    rows = connection.execute(query.execution_options(yield_per=ROWS_PER_FETCH))
    in_use = plan.versions_in_use()
    for (tag, workload, _, device), of_subject in itertools.groupby(rows, key=lambda row: row[: len(subject)]):
        times = []
        is_disputed = False
        for _, group in itertools.groupby(of_subject, key=lambda row: row.id):
            first, *others = group
            parts = tuple((row.version_id, row.key_digest, row.config) for row in (first, *others))
            times.append(_OperationTime(first.id, first.job_id, first.created_at, parts))
            is_disputed |= (tag, shown_name(workload), first.given, device) in disputed
        if is_disputed:
            continue
        if tag in plan.kept_versions:
            needed = {time.id for time in _recent(times, plan, jobs)}
        else:
            needed = {time.id for time in times if time.created_at >= plan.cutoff}
        # `best` shows the last time that was taken with the present winners, and a rollback may bring those back.
        possible = (time for time in times if all(version in in_use for version, _, _ in time.parts))
        needed.update(time.id for time in _first_of_each(possible, lambda time: time.parts))
        spare = [time for time in times if time.id not in needed]
        plan.history.operations += (time.id for time in spare)
        plan.counts.update(operations=len(spare), operation_parts=sum(len(time.parts) for time in spare))
