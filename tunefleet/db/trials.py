"""Searches and their trials."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.database import clean, find_or_add, insert, now
from tunefleet.model import (
    Basis,
    Case,
    Config,
    Fields,
    Key,
    Outcome,
    Record,
    Search,
    Status,
    Target,
    TrialSummary,
    digest,
)


@dataclass(frozen=True)
class Trial(Record):
    id: int
    kernel: str
    case: Fields
    key: Key
    config: Config
    target: Target
    status: str
    message: str
    time_us: float | None
    spread_us: float | None
    samples: int | None
    timer: str | None
    registers: int | None
    spills: int | None
    shared_bytes: int | None
    compile_s: float | None
    workload: str
    fingerprint: str
    verified: bool
    job: int
    search: int


@functools.lru_cache(maxsize=65536)
def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.lru_cache(maxsize=1024)
def _target(device: str, arch: str, toolchain: str) -> Target:
    return Target(device, arch, Fields.parse(toolchain))


def target_of(row: Any) -> Target:
    return _target(row.device, row.arch, row.toolchain)


def version_digest(kernel: str, fingerprint: str, target: Target) -> str:
    return digest(kernel, fingerprint, target.to_json())


def search_digest(search: Search) -> str:
    basis = [getattr(search.basis, field.name) for field in dataclasses.fields(search.basis)]
    return digest(version_digest(search.kernel, search.fingerprint, search.target), search.key, basis, search.timer)


def add_version(connection: sa.Connection, search: Search) -> int:
    target = search.target
    columns = dict(device=target.device, arch=target.arch, toolchain=target.toolchain.text)
    target_id = find_or_add(connection, t.targets, digest(target.to_json()), columns)
    values = dict(kernel=search.kernel, fingerprint=search.fingerprint, target_id=target_id)
    return find_or_add(connection, t.versions, version_digest(search.kernel, search.fingerprint, target), values)


def add_searches(connection: sa.Connection, searches: Sequence[Search]) -> list[int]:
    versions: dict[tuple[str, str, Target], int] = {}
    ids = []
    for search in searches:
        version = (search.kernel, search.fingerprint, search.target)
        if version not in versions:
            versions[version] = add_version(connection, search)
        basis = search.basis
        values = dict(
            version_id=versions[version],
            key=search.key.text,
            key_digest=text_digest(search.key.text),
            workload=search.case.workload,
            given=search.case.params.text,
            params=basis.params.text,
            inputs=basis.inputs,
            function=basis.function,
            reference=basis.reference,
            tolerance=basis.tolerance.text,
            timer=search.timer,
            flops=search.flops,
            bytes=search.bytes,
        )
        ids.append(find_or_add(connection, t.searches, search_digest(search), values))
    return ids


def find_search(connection: sa.Connection, search: Search) -> int | None:
    return connection.scalar(sa.select(t.searches.c.id).where(t.searches.c.digest == search_digest(search)))


@dataclass(frozen=True)
class SearchRow:
    id: int
    fingerprint: str
    target: Target
    key: Key
    case: Case
    basis: Basis
    timer: str


def searches_of(connection: sa.Connection, kernel: str) -> list[SearchRow]:
    """Every search of a kernel, on every version and target, oldest first."""
    device = (t.targets.c.device, t.targets.c.arch, t.targets.c.toolchain)
    query = sa.select(t.searches, t.versions.c.fingerprint, *device).where(t.versions.c.kernel == kernel)
    rows = connection.execute(query.select_from(t.searches.join(t.versions).join(t.targets)).order_by(t.searches.c.id))
    return [
        SearchRow(
            r.id,
            r.fingerprint,
            target_of(r),
            Key.parse(r.key),
            Case(r.workload, Fields.parse(r.given)),
            Basis(Fields.parse(r.params), r.inputs, r.function, r.reference, Fields.parse(r.tolerance)),
            r.timer,
        )
        for r in rows
    ]


def history(connection: sa.Connection, search: int) -> dict[Config, TrialSummary]:
    c = t.trials.c
    query = sa.select(c.config, c.status, c.time_us, c.timer, c.timeout_s).where(c.search_id == search)
    rows = connection.execute(query.order_by(c.id))
    return {
        Config.parse(config): TrialSummary(Status(status), us, timer, limit_s, True)
        for config, status, us, timer, limit_s in rows
    }


def mean_costs(connection: sa.Connection, kernel: str) -> tuple[float, float] | None:
    """The mean seconds that a kernel's trials took on the device, and to compile."""
    c = t.trials.c
    query = sa.select(sa.func.avg(c.device_s), sa.func.avg(c.compile_s)).where(t.versions.c.kernel == kernel)
    device_s, compile_s = connection.execute(query.select_from(t.trials.join(t.searches).join(t.versions))).one()
    return None if device_s is None else (device_s, compile_s or 0.0)


def trial_row(job: int, search: int, config: Config, outcome: Outcome, timeout_s: float) -> dict[str, Any]:
    timing, used = outcome.timing, outcome.resources
    return dict(
        search_id=search,
        job_id=job,
        config=config.text,
        config_digest=text_digest(config.text),
        status=outcome.status.value,
        message=clean(outcome.message),
        time_us=timing and timing.time_us,
        spread_us=timing and timing.spread_us,
        samples=timing and timing.samples,
        timer=timing and timing.timer,
        registers=used.registers,
        spills=used.spills,
        shared_bytes=used.shared_bytes,
        compile_s=used.compile_s,
        device_s=outcome.device_s,
        timeout_s=timeout_s,
        overturned=False,
        created_at=now(),
    )


def save(connection: sa.Connection, rows: Sequence[dict[str, Any]], tag: str | None = None) -> None:
    """One row for each config of a search. A failure replaces a pass, and only a longer wait replaces a timeout."""
    c = t.trials.c
    statement = insert(connection, t.trials)
    new = statement.excluded
    replaces = ((c.status == "ok") & (new.status != "ok")) | ((c.status == "timeout") & (new.timeout_s > c.timeout_s))
    kept = ("registers", "spills", "shared_bytes", "compile_s")
    changes = {name: sa.func.coalesce(new[name], c[name]) if name in kept else new[name] for name in rows[0]}
    changes["overturned"] = c.status == "ok"
    upsert = statement.on_conflict_do_update(
        index_elements=["search_id", "config_digest"], set_=changes, where=replaces
    )
    # One statement may not touch a row twice, and all writers must take their locks in one order.
    latest = {(row["search_id"], row["config_digest"]): row for row in rows}
    connection.execute(upsert, [latest[key] for key in sorted(latest)])
    if failed := {row["search_id"] for row in rows if row["status"] != "ok"}:
        revoke_failed(connection, failed, tag)


def revoke_failed(connection: sa.Connection, searches: set[int] | None = None, tag: str | None = None) -> None:
    """A winner stops being one, under every tag, when it fails the very check that it won by.

    Under ``tag`` it also does when it is wrong on any other case of its key, even if the job ends there.
    """
    s, c, w, times = t.searches.c, t.trials.c, t.winners.c, t.winner_times.c
    same_key = (w.version_id == s.version_id) & (w.key_digest == s.key_digest) & w.current
    joined = t.searches.join(t.winners, same_key).join(t.trials, (c.search_id == s.id) & (c.config == w.config))
    won_by = sa.exists().where(times.winner_id == w.id, times.search_id == s.id)
    wrong = (w.tag == clean(tag or "")) & c.status.in_([Status.WRONG.value, Status.CRASHED.value])
    query = sa.select(w.id).select_from(joined).where(c.status != "ok", won_by | wrong)
    if fallen := connection.scalars(query.where(*([s.id.in_(searches)] if searches else []))).all():
        connection.execute(sa.update(t.winners).where(w.id.in_(fallen)).values(current=None))


def select_trials(connection: sa.Connection, *conditions: Any) -> Iterator[Trial]:
    c, s, v = t.trials.c, t.searches.c, t.versions.c
    about = (s.given, s.key, s.workload, s.reference, v.kernel, v.fingerprint)
    query = sa.select(t.trials, *about, t.targets.c.device, t.targets.c.arch, t.targets.c.toolchain)
    query = query.select_from(t.trials.join(t.searches).join(t.versions).join(t.targets))
    for row in connection.execute(query.where(*conditions).order_by(c.id).execution_options(yield_per=2000)):
        yield Trial(
            row.id,
            row.kernel,
            Fields.parse(row.given),
            Key.parse(row.key),
            Config.parse(row.config),
            target_of(row),
            row.status,
            row.message,
            row.time_us,
            row.spread_us,
            row.samples,
            row.timer,
            row.registers,
            row.spills,
            row.shared_bytes,
            row.compile_s,
            row.workload,
            row.fingerprint,
            row.reference is not None,
            row.job_id,
            row.search_id,
        )


def find_trials(
    connection: sa.Connection,
    kernel: str | None = None,
    job: int | None = None,
    status: str | None = None,
    searches: Iterable[int] | None = None,
    id: int | None = None,
    failed: bool = False,
) -> list[Trial]:
    c = t.trials.c
    wanted = [(t.versions.c.kernel, kernel), (c.job_id, job), (c.status, status), (c.id, id)]
    conditions = [column == value for column, value in wanted if value is not None]
    conditions += [c.status != "ok"] if failed else []
    conditions += [c.search_id.in_(list(searches))] if searches is not None else []
    return list(select_trials(connection, *conditions))


def job_options(connection: sa.Connection, job: int) -> dict[str, Any]:
    return dict(json.loads(connection.execute(sa.select(t.jobs.c.options).where(t.jobs.c.id == job)).scalar_one()))
