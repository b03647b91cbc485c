"""Carries out a prune's plan in short transactions, after any of which the store gives the same answers."""

from __future__ import annotations

import functools
import time
import uuid
from collections import Counter
from collections.abc import Sequence

import sqlalchemy as sa

from tunefleet.db import details, prunes
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.database import Database, now
from tunefleet.db.pruning.plan import Plan, Rows, job_count, running_jobs

_ROWS_PER_TRANSACTION = 5000
_PAUSE_S = 0.1  # SQLite has no queue for its lock. A writer that is waiting looks this often.
_LONGEST_TURN_S = 1.0
# Each table comes before those that it refers to. Beside it is the column by which its own dependent rows refer to it.
_TABLES = (
    (t.winners, t.winner_times.c.winner_id),
    (t.operations, t.operation_parts.c.operation_id),
    (t.trials, None),
    (t.searches, None),
    (t.findings, None),
)
TABLE_NAMES = ("winners", "winner_times", "operations", "operation_parts", "trials", "searches", "findings")


class Deletion:
    """One run of a plan. It counts what it has deleted."""

    def __init__(self, database: Database, plan: Plan) -> None:
        self._database = database
        self._plan = plan
        self._uid = uuid.uuid4().hex
        self._turn_began = time.monotonic()
        self.counts: Counter[str] = Counter()

    def begin(self, subject: str) -> bool:
        """Records the prune, and withdraws the winners of the versions that go.

        Returns False, with nothing changed, if a job has begun since the plan was made and may be using them.
        """
        plan = self._plan

        def write(connection: sa.Connection) -> bool:
            if plan.withdrawn and not self._is_alone(connection):
                return False
            digests = {row.id: row.digest for row in connection.execute(sa.select(t.versions))}
            heirs = {}
            for tag, of_tag in plan.withdrawn.items():
                heirs[tag] = {digests[version]: digests[heir] for version, heir in of_tag.items()}
                winner = t.winners.c
                statement = sa.update(t.winners).where(winner.tag == tag, is_among(winner.version_id, of_tag))
                # Without its signature, no final passes for the end of a search whose trials have gone.
                statement = statement.where(winner.current | winner.signature.is_not(None))
                connection.execute(statement.values(current=None, signature=None))
            prunes.record(connection, self._uid, subject=subject, horizon=plan.horizon, heirs=heirs)
            return True

        return self._database.write(write)

    def delete_history(self) -> None:
        self._delete(self._plan.history, needs_to_be_alone=False)

    def delete_reusable(self) -> bool:
        """Returns False if it stopped because a job has begun."""
        return self._delete(self._plan.reusable, needs_to_be_alone=True)

    def _delete(self, rows: Rows, *, needs_to_be_alone: bool) -> bool:
        def write(
            table: sa.Table, dependent: sa.Column[int] | None, ids: Sequence[int], connection: sa.Connection
        ) -> dict[str, int] | None:
            if needs_to_be_alone and not self._is_alone(connection):
                return None
            details.delete_with(connection, table, ids)
            counts = {}
            for column in (table.c.id,) if dependent is None else (dependent, table.c.id):
                counts[column.table.name] = connection.execute(
                    sa.delete(column.table).where(is_among(column, ids))
                ).rowcount
            return counts

        for table, dependent in _TABLES:
            ids = sorted(getattr(rows, table.name))
            for start in range(0, len(ids), _ROWS_PER_TRANSACTION):
                batch = ids[start : start + _ROWS_PER_TRANSACTION]
                counts = self._database.write(functools.partial(write, table, dependent, batch))
                if counts is None:
                    return False
                self.counts.update(counts)
                self._let_others_write()
        return True

    def _let_others_write(self) -> None:
        if time.monotonic() - self._turn_began > _LONGEST_TURN_S:
            time.sleep(_PAUSE_S)
            self._turn_began = time.monotonic()

    def _is_alone(self, connection: sa.Connection) -> bool:
        """Whether no job has begun since the plan. If so, none can until this transaction ends.

        A job adds its row before it reads the trials that it will reuse.
        """
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("LOCK TABLE jobs IN SHARE ROW EXCLUSIVE MODE")
        own = sa.select(sa.func.count()).where(t.jobs.c.digest == self._uid)
        has_no_new_job = job_count(connection) - connection.execute(own).scalar_one() == self._plan.job_count
        return has_no_new_job and not running_jobs(connection, now())


def file_bytes(database: Database) -> int | None:
    """The size of a SQLite store with its write-ahead log. None for a server."""
    path = database.address.path
    if path is None:
        return None
    path = path.resolve()
    return sum(each.stat().st_size for each in (path, path.with_name(f"{path.name}-wal")) if each.exists())


def compact(database: Database) -> str:
    """Gives a SQLite file's free pages back to the file system. Returns why it could not, or else nothing."""
    if not database.read(lambda connection: connection.exec_driver_sql("PRAGMA freelist_count").scalar(), 0):
        return ""
    if database.read(lambda connection: running_jobs(connection, now()), []):
        return "a job is running, and would have to wait for it"
    try:
        with database.connect() as connection:
            connection.exec_driver_sql("VACUUM")
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
    except sa.exc.DBAPIError as error:
        return str(error.orig)
    return ""
