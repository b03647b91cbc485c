"""The times of whole operations, each with the winners that it ran with.

A store that release 0.1.0 made has no tables for them until it is upgraded, and reads as if they were empty.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among, is_of_kernel, is_of_keys, text_digest
from tunefleet.db.database import clean, find_or_add, insert, now
from tunefleet.db.trials import TARGET_COLUMNS, target_of, version_digest
from tunefleet.model import Case, Config, Fields, Key, Target, Timing, canonical
from tunefleet.operations import OperationTime, Part

_MOST_CASES_IN_A_QUERY = 500  # Databases limit the number of values in a statement.


@dataclass(frozen=True)
class StoredOperation:
    """One row of an operation's history."""

    time: OperationTime
    job: int
    command: str  # the command of its job
    current: bool  # Each config that it ran with is still its key's winner, in its kernel's current version.

    @property
    def target(self) -> Target:
        return self.time.target

    @property
    def alarm(self) -> str:
        return self.time.alarm

    @property
    def what_ran(self) -> object:
        """Equal for rows of the same code, toolchain and configs."""
        return self.time.function, self.time.target, frozenset(self.time.parts)


def have_tables(connection: sa.Connection) -> bool:
    return sa.inspect(connection).has_table(t.operations.name)


def any_stored(connection: sa.Connection) -> bool:
    return have_tables(connection) and connection.scalar(sa.select(t.operations.c.id).limit(1)) is not None


def save(
    connection: sa.Connection, *, uid: str, job: int, tag: str, time: OperationTime, of_gate: bool = False
) -> None:
    """Its kernels' searches must be in the store. A second call with the same ``uid`` adds nothing."""
    digests = (version_digest(part.kernel, part.fingerprint, time.target, of_gate) for part in time.parts)
    versions = [connection.execute(sa.select(t.versions).where(t.versions.c.digest == each)).one() for each in digests]
    values = dict(
        job_id=job,
        target_id=versions[0].target_id,
        tag=tag,
        workload=time.case.workload,
        given=time.case.params.text,
        params=time.params.text,
        inputs=time.inputs,
        function=time.function,
        job_timer=time.job_timer,
        time_us=time.timing.time_us,
        spread_us=time.timing.spread_us,
        samples=time.timing.samples,
        timer=time.timing.timer,
        controls_us=canonical(time.controls_us),
        card=time.card,
        alarm=time.alarm,
        baseline_us=time.baseline_us,
        default_us=time.default_us,
        created_at=now(),
    )
    operation_id = find_or_add(connection, t.operations, digest=uid, values=values)
    rows = [
        dict(
            operation_id=operation_id,
            position=position,
            version_id=version.id,
            key=part.key.text,
            key_digest=text_digest(part.key.text),
            config=part.config.text,
        )
        for position, (part, version) in enumerate(zip(time.parts, versions, strict=True))
    ]
    connection.execute(insert(connection, t.operation_parts).on_conflict_do_nothing(), rows)


def history(
    connection: sa.Connection, tag: str, *, latest: int, workload: str | None = None, params: Collection[Fields] = ()
) -> list[StoredOperation]:
    """The newest ``latest`` times of each case on each device model, the oldest first.

    Given a ``workload``, and perhaps the ``params`` of some of its cases, it may leave out the others.
    """
    if not have_tables(connection):
        return []
    operation = t.operations.c
    conditions = [operation.tag == clean(tag)]
    if workload is not None:
        conditions.append(operation.workload == clean(workload))
    if 0 < len(params) <= _MOST_CASES_IN_A_QUERY:
        conditions.append(operation.params.in_([each.text for each in params]))
    return _find(connection, tag, conditions, latest=latest)


def current_with(connection: sa.Connection, tag: str, kernel: str, keys: Collection[Key]) -> list[StoredOperation]:
    """For each case that calls a kernel with one of these keys, its newest time with the present winners."""
    if not have_tables(connection):
        return []
    part = t.operation_parts
    calling = sa.select(part.c.operation_id, t.operations.c.tag).join_from(part, t.operations)
    rows = connection.execute(calling.where(is_of_kernel(part, kernel), is_of_keys(part, keys)))
    ids = {id for id, its_tag in rows if its_tag == clean(tag)}
    return _find(connection, tag, [is_among(t.operations.c.id, ids), _is_current(tag)], latest=1) if ids else []


def _is_current(tag: str) -> sa.ColumnElement[bool]:
    """Whether no part of an operation has lost its place as a winner."""
    part, winner, head = t.operation_parts.alias(), t.winners.c, t.heads.c
    is_winner = sa.exists().where(
        winner.version_id == part.c.version_id,
        winner.tag == clean(tag),
        winner.key_digest == part.c.key_digest,
        winner.current == sa.true(),
        winner.config == part.c.config,
    )
    in_a_head = part.c.version_id.in_(sa.select(head.version_id).where(head.tag == clean(tag)))
    outdated = sa.exists().where(part.c.operation_id == t.operations.c.id, ~sa.and_(in_a_head, is_winner))
    return ~outdated.correlate(t.operations)


def _find(connection: sa.Connection, tag: str, conditions: Sequence[Any], *, latest: int) -> list[StoredOperation]:
    operation, part = t.operations.c, t.operation_parts.c
    age = sa.func.row_number().over(
        partition_by=(operation.workload, operation.params, t.targets.c.device),
        order_by=(operation.created_at.desc(), operation.id.desc()),
    )
    matching = sa.select(operation.id, age.label("age")).join_from(t.operations, t.targets)
    ages = matching.where(*conditions).subquery()
    query = sa.select(
        t.operations,
        *TARGET_COLUMNS,
        t.jobs.c.command,
        t.versions.c.kernel,
        t.versions.c.fingerprint,
        part.key,
        part.config,
        _is_current(tag).label("current"),
    )
    joined = t.operations.join(ages, ages.c.id == operation.id).join(t.targets).join(t.jobs).join(t.operation_parts)
    query = query.select_from(joined.join(t.versions, t.versions.c.id == part.version_id)).where(ages.c.age <= latest)
    rows = connection.execute(query.order_by(operation.created_at, operation.id, part.position))
    return [_stored_operation(list(group)) for _, group in itertools.groupby(rows, key=lambda row: row.id)]


def _stored_operation(rows: list[Any]) -> StoredOperation:
    """Builds one operation's time from its joined rows, of which there is one for each part."""
    first = rows[0]
    time = OperationTime(
        case=Case(first.workload, Fields.parse(first.given)),
        target=target_of(first),
        params=Fields.parse(first.params),
        inputs=first.inputs,
        function=first.function,
        job_timer=first.job_timer,
        parts=tuple(Part(row.kernel, row.fingerprint, Key.parse(row.key), Config.parse(row.config)) for row in rows),
        timing=Timing(first.time_us, first.spread_us, first.samples, first.timer),
        baseline_us=first.baseline_us,
        default_us=first.default_us,
        controls_us=tuple(json.loads(first.controls_us)),
        card=first.card,
        alarm=first.alarm,
    )
    return StoredOperation(time, job=first.job_id, command=first.command, current=bool(first.current))
