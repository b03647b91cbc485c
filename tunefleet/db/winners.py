"""Winners, their history, and which version of each kernel is the current one."""

from __future__ import annotations

import datetime
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.database import clean, find_or_add, insert, now
from tunefleet.db.trials import TARGET_COLUMNS, add_version, target_of, text_digest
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


def last_swept_versions(connection: sa.Connection, tag: str, kernel: str) -> set[int]:
    """For each device model, the version of a kernel on which a sweep last held a final."""
    winner = t.winners.c
    joined = t.winners.join(t.versions).join(t.targets).join(t.jobs, t.jobs.c.id == winner.job_id)
    query = sa.select(t.targets.c.device, winner.version_id).select_from(joined)
    query = query.where(winner.tag == clean(tag), t.versions.c.kernel == kernel, t.jobs.c.command == "sweep")
    query = query.group_by(t.targets.c.device, winner.version_id).order_by(sa.func.max(winner.created_at))
    last_by_device = {row.device: row.version_id for row in connection.execute(query)}
    return set(last_by_device.values())


def unverify_outdated(connection: sa.Connection, tag: str, version: int, search: Search) -> None:
    """Marks as unverified the winners that ``search``'s workload checked with other inputs, code or tolerances.

    They stay current, but lose their signatures, so that the next job to cover their keys searches them again.
    """
    stored = t.searches.c
    basis = search.basis
    present_check = (basis.inputs, basis.function, basis.reference or "", basis.tolerance.text)
    stored_check = sa.tuple_(stored.inputs, stored.function, sa.func.coalesce(stored.reference, ""), stored.tolerance)
    outdated = sa.select(t.winner_times.c.winner_id).join_from(t.searches, t.winner_times)
    outdated = outdated.where(
        stored.version_id == version, stored.workload == search.case.workload, stored_check != present_check
    )
    statement = sa.update(t.winners).where(
        _is_current(tag, version), t.winners.c.verified, t.winners.c.id.in_(outdated)
    )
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


def current_keys(connection: sa.Connection, tag: str, version: int) -> list[Key]:
    """The keys of a version that have a winner."""
    texts = connection.scalars(sa.select(t.winners.c.key).where(_is_current(tag, version)))
    return list(map(Key.parse, texts))


def find_winners(
    connection: sa.Connection,
    tag: str,
    kernel: str | None = None,
    version: int | None = None,
    keys: Sequence[Key] | None = None,
    current: bool = True,
    latest: int | None = None,
    where: sa.ColumnElement[bool] | None = None,
) -> list[StoredWinner]:
    """The winners that match every filter that is given, oldest first.

    ``current=False`` includes past winners. ``latest`` keeps only that many for each key and device model.
    """
    winner, times, search = t.winners.c, t.winner_times.c, t.searches.c
    conditions = [winner.tag == clean(tag)]
    if kernel is not None:
        conditions.append(t.versions.c.kernel == kernel)
    if version is not None:
        conditions.append(winner.version_id == version)
    if keys is not None:
        conditions.append(winner.key_digest.in_([text_digest(key.text) for key in keys]))
    if where is not None:
        conditions.append(where)
    if current:
        conditions.append(winner.current)
    if latest is not None:
        conditions.append(winner.id.in_(_latest_ids(conditions, latest)))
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
    rows = connection.execute(query.where(*conditions).order_by(winner.created_at, winner.id, times.position))
    return [_stored_winner(list(group)) for _, group in itertools.groupby(rows, key=lambda row: row.id)]


def _latest_ids(conditions: Sequence[Any], count: int) -> sa.Select[Any]:
    """Selects the newest ``count`` winners of each kernel, device model and key, of those that meet the conditions."""
    age = sa.func.row_number().over(
        partition_by=(t.versions.c.kernel, t.targets.c.device, t.winners.c.key_digest),
        order_by=(t.winners.c.created_at.desc(), t.winners.c.id.desc()),
    )
    query = sa.select(t.winners.c.id, age.label("age")).select_from(t.winners.join(t.versions).join(t.targets))
    ages = query.where(*conditions).subquery()
    return sa.select(ages.c.id).where(ages.c.age <= count)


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
    for winner_id in ids:
        connection.execute(sa.update(t.winners).where(t.winners.c.id == winner_id).values(signature=None))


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
    query = sa.select(version.kernel, sa.func.count(version.fingerprint.distinct()), sa.func.count(t.trials.c.id))
    query = query.select_from(t.versions.outerjoin(t.searches).outerjoin(t.trials)).group_by(version.kernel)
    query = query.where(~t.is_gates_version)
    return {kernel: (versions, trials) for kernel, versions, trials in connection.execute(query)}
