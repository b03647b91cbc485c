"""Winners, their history, and which version of each kernel is the current one."""

from __future__ import annotations

import datetime
import itertools
import json
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among, is_of_kernel, is_of_keys, may_have, text_digest
from tunefleet.db.database import clean, find_or_add, insert, now
from tunefleet.db.trials import TARGET_COLUMNS, add_version, target_of
from tunefleet.model import (
    OUTSIDE_SPACE,
    Answer,
    Case,
    CaseTime,
    Config,
    Fields,
    Key,
    Search,
    Target,
    Timing,
    Winner,
    canonical,
)
from tunefleet.runtime.keys import has_fields


@dataclass(frozen=True)
class Head:
    """The current version of a kernel on one device model."""

    kernel: str
    version: int
    fingerprint: str
    target: Target
    default: Config | None  # the kernel's default config
    rules: str | None  # the fitted lookup rules, as JSON
    updated_at: datetime.datetime


@dataclass(frozen=True)
class StoredWinner:
    """One row of a key's history: a winner, what it is the winner of, and the job that chose it."""

    id: int
    kernel: str
    version: int
    fingerprint: str
    target: Target
    key: Key
    winner: Winner
    flops: float | None
    bytes: float | None
    current: bool  # It has not been replaced or withdrawn within its version.
    reason: str  # new, kept, replaced, rollback or ban
    job: int
    command: str  # the command of its job
    created_at: datetime.datetime

    @property
    def time_us(self) -> float:
        """The winner's time on the key's first case."""
        return self.winner.times[0].timing.time_us

    @property
    def alarm(self) -> str:
        return self.winner.alarm

    @property
    def what_ran(self) -> object:
        """Equal for finals of the same code, toolchain and winner."""
        return self.version, self.winner.config

    def answer(self) -> Answer:
        return exact_answer(self.kernel, self.key, self.target, winner=self.winner, flops=self.flops, size=self.bytes)


def exact_answer(kernel: str, key: Key, target: Target, winner: Winner, flops: Any, size: Any) -> Answer:
    """The answer for a key that was tuned. Its times, ``flops`` and ``size`` (in bytes) are of the key's first case."""
    first = winner.times[0]
    time_us = first.timing.time_us
    return Answer(
        kernel=kernel,
        key=key,
        config=winner.config,
        match="exact",
        verified=winner.verified,
        time_us=time_us,
        target=target,
        spread_us=first.timing.spread_us,
        timer=first.timing.timer,
        baseline_us=first.baseline_us,
        default_us=first.default_us,
        tflops=flops / time_us / 1e6 if flops else None,
        gbps=size / time_us / 1e3 if size else None,
        flags=winner.flags,
        why="this key was tuned on this device model",
    )


def set_head(connection: sa.Connection, tag: str, search: Search, default: Config | None) -> int:
    """Makes the search's version the current one, and returns its id. The head is locked until the transaction ends."""
    version = add_version(connection, search)
    values = dict(version_id=version, default_config=None if default is None else default.text, updated_at=now())
    where = dict(tag=clean(tag), kernel=clean(search.kernel), device=clean(search.target.device))
    statement = insert(connection, t.heads).values(**where, **values)
    rules = sa.case((t.heads.c.version_id == version, t.heads.c.rules))  # Those of another version are dropped.
    connection.execute(statement.on_conflict_do_update(index_elements=list(where), set_=dict(values, rules=rules)))
    return version


def promote(
    connection: sa.Connection, uid: str, job: int, tag: str, version: int, key: Key, winner: Winner, reason: str
) -> None:
    """Replaces the key's winner, and keeps the old one as history. A second call with the same ``uid`` does nothing."""
    # Locking the version's row makes jobs that promote at the same time take turns.
    connection.execute(sa.select(t.versions.c.id).where(t.versions.c.id == version).with_for_update(key_share=True))
    if connection.scalar(sa.select(t.winners.c.id).where(t.winners.c.digest == uid)) is not None:
        return
    withdraw(connection, tag, version=version, key=key)
    values = dict(
        version_id=version,
        job_id=job,
        tag=tag,
        key=key.text,
        key_digest=text_digest(key.text),
        config=winner.config.text,
        flags=canonical(winner.flags),
        reason=reason,
        verified=winner.verified,
        edges=canonical(winner.edges),
        card=winner.card,
        alarm=winner.alarm,
        device_s=winner.device_s,
        current=True,
        signature=winner.signature,
        created_at=now(),
    )
    winner_id = find_or_add(connection, t.winners, digest=uid, values=values)
    rows = [
        dict(
            winner_id=winner_id,
            position=position,
            search_id=case.search,
            time_us=case.timing.time_us,
            spread_us=case.timing.spread_us,
            samples=case.timing.samples,
            timer=case.timing.timer,
            baseline_us=case.baseline_us,
            default_us=case.default_us,
            previous_us=case.previous_us,
            controls_us=canonical(case.controls_us),
        )
        for position, case in enumerate(winner.times)
    ]
    connection.execute(sa.insert(t.winner_times), rows)


def withdraw(connection: sa.Connection, tag: str, version: int, key: Key) -> None:
    """Leaves a key without a current winner. The old one stays as history."""
    statement = sa.update(t.winners).where(_is_current(tag, version), t.winners.c.key_digest == text_digest(key.text))
    connection.execute(statement.values(current=None))


def _is_current(tag: str, version: int) -> sa.ColumnElement[bool]:
    return sa.and_(t.winners.c.version_id == version, t.winners.c.tag == clean(tag), t.winners.c.current)


def unverify_outdated(connection: sa.Connection, tag: str, version: int, search: Search) -> None:
    """Marks as unverified the winners that ``search``'s workload checked with other inputs, code or tolerances.

    They stay current, but lose their signatures, so that the next job to cover their keys searches them again.
    """
    stored = t.searches.c
    basis = search.basis
    present_check = (basis.inputs, basis.function, basis.reference or "", basis.tolerance.text)
    stored_check = sa.tuple_(stored.inputs, stored.function, sa.func.coalesce(stored.reference, ""), stored.tolerance)
    outdated = sa.select(stored.id).where(
        stored.version_id == version, stored.workload == search.case.workload, stored_check != present_check
    )
    outdated_ids = connection.scalars(outdated).all()
    if not outdated_ids:
        return
    times = t.winner_times.c
    # The sum keeps the database from starting at the searches, each of which has a time for every night.
    is_outdated = sa.exists().where(times.winner_id == t.winners.c.id, is_among(times.search_id + 0, outdated_ids))
    statement = sa.update(t.winners).where(_is_current(tag, version), t.winners.c.verified, is_outdated)
    flag = "its workload's inputs or check have changed since"
    flags = sa.case(
        (t.winners.c.flags.contains(OUTSIDE_SPACE), canonical([flag, OUTSIDE_SPACE])), else_=canonical([flag])
    )
    connection.execute(statement.values(verified=False, signature=None, flags=flags))


def heads(connection: sa.Connection, tag: str, kernel: str | None = None) -> list[Head]:
    """The current version of a kernel, or of every kernel, on each device model."""
    head = t.heads.c
    query = sa.select(
        head.kernel,
        head.version_id,
        head.default_config,
        head.rules,
        head.updated_at,
        t.versions.c.fingerprint,
        t.targets,
    )
    query = query.select_from(t.heads.join(t.versions).join(t.targets)).where(head.tag == clean(tag))
    if kernel:
        query = query.where(head.kernel == kernel)
    return [
        Head(
            kernel=row.kernel,
            version=row.version_id,
            fingerprint=row.fingerprint,
            target=target_of(row),
            default=Config.parse(row.default_config) if row.default_config else None,
            rules=row.rules,
            updated_at=row.updated_at,
        )
        for row in connection.execute(query.order_by(head.kernel, head.device))
    ]


def current_keys(connection: sa.Connection, tag: str, version: int, wanted: Key) -> list[Key]:
    """The keys of a version that have a winner and the wanted fields, in the order of their digests."""
    winner = t.winners.c
    query = sa.select(winner.key_digest, winner.key).where(_is_current(tag, version), may_have(wanted, winner.key))
    keys = (Key.parse(text) for _, text in sorted(connection.execute(query), key=operator.itemgetter(0)))
    return [key for key in keys if has_fields(key, wanted)] if wanted else list(keys)


def find_winners(
    connection: sa.Connection,
    tag: str,
    kernel: str | None = None,
    version: int | None = None,
    keys: Collection[Key] | None = None,
    current: bool = True,
) -> list[StoredWinner]:
    """The winners that match every filter that is given, oldest first. ``current=False`` includes past winners."""
    winner = t.winners.c
    conditions = [winner.tag == clean(tag)]
    if kernel is not None:
        conditions.append(is_of_kernel(t.winners, kernel))
    if version is not None:
        conditions.append(winner.version_id == version)
    if keys is not None:
        conditions.append(is_of_keys(t.winners, keys))
    if current:
        conditions.append(winner.current)
    return _select(connection, conditions)


def with_ids(connection: sa.Connection, ids: Iterable[int]) -> list[StoredWinner]:
    """The oldest comes first."""
    return _select(connection, [is_among(t.winners.c.id, ids)])


def _select(connection: sa.Connection, conditions: Sequence[Any]) -> list[StoredWinner]:
    winner, times, search = t.winners.c, t.winner_times.c, t.searches.c
    query = sa.select(
        t.winners,
        t.winner_times,
        t.versions.c.kernel,
        t.versions.c.fingerprint,
        search.flops,
        search.bytes,
        t.jobs.c.command,
        *TARGET_COLUMNS,
    )
    joined = t.winners.join(t.versions).join(t.targets).join(t.winner_times).join(t.jobs, t.jobs.c.id == winner.job_id)
    query = query.select_from(joined.join(t.searches, search.id == times.search_id))
    # Were the database to sort them by time, it might walk an index of all the finals to save itself the sorting.
    rows = connection.execute(query.where(*conditions).order_by(winner.id + 0, times.position))
    found = [_stored_winner(list(group)) for _, group in itertools.groupby(rows, key=lambda row: row.id)]
    return sorted(found, key=lambda stored: stored.created_at)


def _json_tuple(text: str) -> tuple[Any, ...]:
    # Most of these lists are empty, and the comparison is faster than the parser.
    return () if text == "[]" else tuple(json.loads(text))


def _stored_winner(rows: list[Any]) -> StoredWinner:
    """Builds one winner from its joined rows, of which there is one for each case."""
    times = tuple(
        CaseTime(
            search=row.search_id,
            timing=Timing(time_us=row.time_us, spread_us=row.spread_us, samples=row.samples, timer=row.timer),
            baseline_us=row.baseline_us,
            default_us=row.default_us,
            previous_us=row.previous_us,
            controls_us=_json_tuple(row.controls_us),
        )
        for row in rows
    )
    first = rows[0]
    winner = Winner(
        config=Config.parse(first.config),
        times=times,
        verified=first.verified,
        flags=_json_tuple(first.flags),
        signature=first.signature,
        edges=_json_tuple(first.edges),
        card=first.card,
        device_s=first.device_s,
        alarm=first.alarm,
    )
    return StoredWinner(
        id=first.id,
        kernel=first.kernel,
        version=first.version_id,
        fingerprint=first.fingerprint,
        target=target_of(first),
        key=Key.parse(first.key),
        winner=winner,
        flops=first.flops,
        bytes=first.bytes,
        current=bool(first.current),
        reason=first.reason,
        job=first.job_id,
        command=first.command,
        created_at=first.created_at,
    )


def clear_signatures(connection: sa.Connection, ids: Sequence[int]) -> None:
    """Makes the next job search these winners' keys again."""
    connection.execute(sa.update(t.winners).where(is_among(t.winners.c.id, ids)).values(signature=None))


def last_answered(connection: sa.Connection, tag: str) -> dict[tuple[str, Case], datetime.datetime]:
    """When each case last had a final, by device model and case."""
    search, winner = t.searches.c, t.winners.c
    joined = t.winners.join(t.versions).join(t.targets).join(t.winner_times)
    query = sa.select(t.targets.c.device, search.workload, search.given, sa.func.max(winner.created_at))
    query = query.select_from(joined.join(t.searches, search.id == t.winner_times.c.search_id))
    query = query.where(winner.tag == clean(tag), winner.current)
    rows = connection.execute(query.group_by(t.targets.c.device, search.workload, search.given))
    return {(device, Case(workload, Fields.parse(given))): moment for device, workload, given, moment in rows}


def kernel_names(connection: sa.Connection) -> list[str]:
    """Without those that only a gate has seen, which must not make a short name ambiguous."""
    query = sa.select(t.versions.c.kernel).where(~t.is_gates_version).distinct()
    return list(connection.scalars(query.order_by(t.versions.c.kernel)))


def kernel_totals(connection: sa.Connection) -> dict[str, tuple[int, int]]:
    """How many versions and trials each kernel has."""
    version = t.versions.c
    trials = sa.select(sa.func.count()).join_from(t.searches, t.trials).where(t.searches.c.version_id == version.id)
    query = sa.select(
        version.kernel, sa.func.count(version.fingerprint.distinct()), sa.func.sum(trials.scalar_subquery())
    )
    rows = connection.execute(query.where(~t.is_gates_version).group_by(version.kernel))
    return {kernel: (versions, int(trial_count)) for kernel, versions, trial_count in rows}
