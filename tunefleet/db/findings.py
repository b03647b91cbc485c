"""Stores and reads the findings of jobs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.database import clean, insert
from tunefleet.findings import Finding
from tunefleet.model import Key, canonical, digest


def save(connection: sa.Connection, uid: str, job: int, findings: Iterable[Finding]) -> None:
    """``uid`` is the job's. A finding that the job has already saved is not added again."""
    rows = {
        digest(uid, found.to_json()): dict(
            job_id=job,
            kind=found.kind,
            kernel=clean(found.kernel),
            key=found.key.text,
            device=clean(found.device),
            message=clean(found.message),
            changed=canonical(found.changed),
        )
        for found in findings
    }
    if rows:
        statement = insert(connection, t.findings).on_conflict_do_nothing()
        connection.execute(statement, [{**row, "digest": row_digest} for row_digest, row in rows.items()])


def of_jobs(connection: sa.Connection, jobs: Sequence[int]) -> list[Finding]:
    rows = connection.execute(
        sa.select(t.findings).where(is_among(t.findings.c.job_id, jobs)).order_by(t.findings.c.id)
    )
    return list(map(finding_of, rows))


def finding_of(row: sa.Row) -> Finding:
    return Finding(
        kind=row.kind,
        kernel=row.kernel,
        key=Key.parse(row.key),
        device=row.device,
        message=row.message,
        changed=tuple(json.loads(row.changed)),
    )
