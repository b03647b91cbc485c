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
from tunefleet.db.trials import add_version, target_of, text_digest
from tunefleet.model import (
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
    default: Config | None
    rules: str | None
    updated_at: datetime.datetime


@dataclass(frozen=True)
class StoredWinner:
    id: int
    kernel: str
    version: int
    fingerprint: str
    target: Target
    key: Key
    winner: Winner
    flops: float | None
    bytes: float | None
    current: bool
    reason: str
    job: int
    command: str  # its job's
    created_at: datetime.datetime

    def answer(self) -> Answer:
        return exact_answer(self.kernel, self.key, self.target, self.winner, self.flops, self.bytes)


def exact_answer(kernel: str, key: Key, target: Target, winner: Winner, flops: Any, size: Any) -> Answer:
    """The times are those of the key's first case."""
    first = winner.times[0]
    time_us = first.timing.time_us
    return Answer(
        kernel,
        key,
        winner.config,
        "exact",
        winner.verified,
        time_us,
        target,
        first.timing.spread_us,
        first.timing.timer,
        first.baseline_us,
        first.default_us,
        flops / time_us / 1e6 if flops else None,
        size / time_us / 1e3 if size else None,
        winner.flags,
        "this key was tuned on this device model",
    )


def set_head(connection: sa.Connection, tag: str, search: Search, default: Config | None) -> int:
    """Makes the search's version the current one, and locks it until the transaction ends."""
    version = add_version(connection, search)
    values = dict(version_id=version, default_config=default and default.text, updated_at=now())
    where = dict(tag=clean(tag), kernel=clean(search.kernel), device=clean(search.target.device))
    statement = insert(connection, t.heads).values(**where, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=list(where), set_=values))
    return version


def promote(
    connection: sa.Connection, uid: str, job: int, tag: str, version: int, key: Key, winner: Winner, reason: str
) -> None:
    """Replaces the key's winner in one step. The old one stays as history."""
    w = t.winners.c
    connection.execute(sa.select(t.versions.c.id).where(t.versions.c.id == version).with_for_update(key_share=True))
    if connection.scalar(sa.select(w.id).where(w.digest == uid)) is not None:
        return
    withdraw(connection, tag, version, key)
    values = dict(version_id=version, job_id=job, tag=tag, key=key.text, key_digest=text_digest(key.text))
    values.update(config=winner.config.text, flags=canonical(winner.flags), reason=reason, verified=winner.verified)
    values.update(edges=canonical(winner.edges), card=winner.card, alarm=winner.alarm, device_s=winner.device_s)
    values.update(current=True, signature=winner.signature, created_at=now())
    winner_id = find_or_add(connection, t.winners, uid, values)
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
    w = t.winners.c
    mine = (w.version_id == version, w.tag == clean(tag), w.key_digest == text_digest(key.text), w.current)
    connection.execute(sa.update(t.winners).where(*mine).values(current=None))


def doubt_older(connection: sa.Connection, tag: str, version: int, search: Search) -> None:
    """Winners that a workload checked in another way than it now does stay, but are no longer called verified."""
    s, w, basis = t.searches.c, t.winners.c, search.basis
    now_ = (basis.inputs, basis.function, basis.reference or "", basis.tolerance.text)
    then = sa.tuple_(s.inputs, s.function, sa.func.coalesce(s.reference, ""), s.tolerance)
    older = sa.select(t.winner_times.c.winner_id).join_from(t.searches, t.winner_times)
    older = older.where(s.version_id == version, s.workload == search.case.workload, then != now_)
    doubted = sa.update(t.winners).where(
        w.version_id == version, w.tag == clean(tag), w.current, w.verified, w.id.in_(older)
    )
    flags = canonical(["its workload's inputs or check have changed since"])
    connection.execute(doubted.values(verified=False, signature=None, flags=flags))


def heads(connection: sa.Connection, tag: str, kernel: str | None = None) -> list[Head]:
    h, v = t.heads.c, t.versions.c
    query = sa.select(h.kernel, h.version_id, h.default_config, h.rules, h.updated_at, v.fingerprint, t.targets)
    query = query.select_from(t.heads.join(t.versions).join(t.targets)).where(h.tag == clean(tag))
    rows = connection.execute(query.where(*([h.kernel == kernel] if kernel else [])).order_by(h.kernel, h.device))
    return [
        Head(
            row.kernel,
            row.version_id,
            row.fingerprint,
            target_of(row),
            Config.parse(row.default_config) if row.default_config else None,
            row.rules,
            row.updated_at,
        )
        for row in rows
    ]


def current_keys(connection: sa.Connection, tag: str, version: int) -> list[Key]:
    w = t.winners.c
    texts = connection.scalars(sa.select(w.key).where(w.version_id == version, w.tag == clean(tag), w.current))
    return list(map(Key.parse, texts))


def find_winners(
    connection: sa.Connection,
    tag: str,
    kernel: str | None = None,
    version: int | None = None,
    keys: Sequence[Key] | None = None,
    current: bool = True,
    latest: int | None = None,
) -> list[StoredWinner]:
    """Oldest first. With ``current=False`` the history too, or its ``latest`` rows for each key and device model."""
    w, v, times, s = t.winners.c, t.versions.c, t.winner_times.c, t.searches.c
    device = (t.targets.c.device, t.targets.c.arch, t.targets.c.toolchain)
    query = sa.select(t.winners, t.winner_times, v.kernel, v.fingerprint, s.flops, s.bytes, t.jobs.c.command, *device)
    joined = t.winners.join(t.versions).join(t.targets).join(t.winner_times).join(t.jobs, t.jobs.c.id == w.job_id)
    query = query.select_from(joined.join(t.searches, s.id == times.search_id)).where(w.tag == clean(tag))
    conditions = [
        column == value for column, value in ((v.kernel, kernel), (w.version_id, version)) if value is not None
    ]
    conditions += [w.key_digest.in_([text_digest(key.text) for key in keys])] if keys is not None else []
    conditions += [w.current] if current else []
    if latest is not None:
        newest_first = (w.created_at.desc(), w.id.desc())
        of_key = (v.kernel, t.targets.c.device, w.key_digest)
        age = sa.func.row_number().over(partition_by=of_key, order_by=newest_first).label("age")
        aged = sa.select(w.id, age).select_from(t.winners.join(t.versions).join(t.targets))
        ages = aged.where(w.tag == clean(tag), *conditions).subquery()
        conditions.append(w.id.in_(sa.select(ages.c.id).where(ages.c.age <= latest)))
    rows = connection.execute(query.where(*conditions).order_by(w.created_at, w.id, times.position))
    return [_stored(list(group)) for _, group in itertools.groupby(rows, key=lambda row: row.id)]


def _listed(text: str) -> tuple[Any, ...]:
    return () if text == "[]" else tuple(json.loads(text))


def _stored(rows: list[Any]) -> StoredWinner:
    times = tuple(
        CaseTime(
            r.search_id,
            Timing(r.time_us, r.spread_us, r.samples, r.timer),
            r.baseline_us,
            r.default_us,
            r.previous_us,
            _listed(r.controls_us),
        )
        for r in rows
    )
    row = rows[0]
    about = (_listed(row.edges), row.card, row.device_s, row.alarm)
    winner = Winner(Config.parse(row.config), times, row.verified, _listed(row.flags), row.signature, *about)
    return StoredWinner(
        row.id,
        row.kernel,
        row.version_id,
        row.fingerprint,
        target_of(row),
        Key.parse(row.key),
        winner,
        row.flops,
        row.bytes,
        bool(row.current),
        row.reason,
        row.job_id,
        row.command,
        row.created_at,
    )


def release(connection: sa.Connection, ids: Sequence[int]) -> None:
    """Has the next job search these winners' keys again."""
    for id_ in ids:
        connection.execute(sa.update(t.winners).where(t.winners.c.id == id_).values(signature=None))


def last_answered(connection: sa.Connection, tag: str) -> dict[tuple[str, Case], datetime.datetime]:
    """When each case last had a final, by device model."""
    s, w, device = t.searches.c, t.winners.c, t.targets.c.device
    joined = t.winners.join(t.versions).join(t.targets).join(t.winner_times)
    query = sa.select(device, s.workload, s.given, sa.func.max(w.created_at))
    query = query.select_from(joined.join(t.searches, s.id == t.winner_times.c.search_id))
    rows = connection.execute(query.where(w.tag == clean(tag), w.current).group_by(device, s.workload, s.given))
    return {(model, Case(workload, Fields.parse(given))): at for model, workload, given, at in rows}


def kernel_names(connection: sa.Connection) -> list[str]:
    return list(connection.scalars(sa.select(t.versions.c.kernel).distinct().order_by(t.versions.c.kernel)))


def kernel_totals(connection: sa.Connection) -> dict[str, tuple[int, int]]:
    """How many versions and trials each kernel has."""
    v = t.versions.c
    query = sa.select(v.kernel, sa.func.count(v.fingerprint.distinct()), sa.func.count(t.trials.c.id))
    query = query.select_from(t.versions.outerjoin(t.searches).outerjoin(t.trials)).group_by(v.kernel)
    return {kernel: (versions, trials) for kernel, versions, trials in connection.execute(query)}
