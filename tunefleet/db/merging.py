"""Merges one store into another. Rows are matched by their digests, so doing it twice changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from tunefleet.db import bans, details, gates, operations, trials
from tunefleet.db import tables as t
from tunefleet.db.database import Database, find_or_add, insert
from tunefleet.errors import BadInput

_ROWS_PER_TRANSACTION = 2000
# The table that each foreign key refers to.
_FOREIGN_KEYS = {
    "target_id": "targets",
    "version_id": "versions",
    "search_id": "searches",
    "job_id": "jobs",
    "winner_id": "winners",
    "operation_id": "operations",
}


class _Merge:
    """One copy from a source to a destination.

    The two stores number their rows differently, so it records the destination's id of each row as it copies it.
    """

    def __init__(self, source: sa.Connection, destination: Database) -> None:
        self._source = source
        self._destination = destination
        # By table name, and then by the id in the source.
        self._new_ids: dict[str, dict[int, int]] = {name: {} for name in t.metadata.tables}

    def run(self) -> None:
        # Each table comes after those that it refers to.
        steps = [
            (t.jobs, self._copy_by_digest),
            (t.targets, self._copy_by_digest),
            (t.versions, self._copy_by_digest),
            (t.searches, self._copy_by_digest),
            (t.winners, self._copy_winners),
            (t.winner_times, self._copy_missing),
            (t.trials, self._copy_trials),
            (t.heads, self._copy_heads),
            (t.bans, self._copy_bans),
            (t.findings, self._copy_by_digest),
        ]
        if operations.any_stored(self._source):
            self._require(operations.have_tables, "the times of whole operations")
            steps += [(t.operations, self._copy_by_digest), (t.operation_parts, self._copy_missing)]
        if details.any_stored(self._source):
            self._require(details.have_tables, "the times of runners-up and the counts of calls")
            steps += [(t.runners_up, self._copy_missing), (t.call_counts, self._copy_call_counts)]
        for table, copy in steps:
            query = sa.select(table).order_by(*table.primary_key).execution_options(yield_per=_ROWS_PER_TRANSACTION)
            for rows in self._source.execute(query).partitions():
                self._destination.write(functools.partial(copy, table, rows))
        self._destination.write(gates.delete_adopted)
        # A failure or a ban from one store may apply to a winner from the other.
        self._destination.write(trials.revoke_failed)
        self._destination.write(bans.revoke_banned)

    def _require(self, have_tables: Callable[[sa.Connection], bool], what: str) -> None:
        if not self._destination.write(have_tables):
            raise BadInput(
                f"{self._destination.address} has an older schema, with no place for {what}: "
                "run `tunefleet db upgrade` on it first. Nothing was copied."
            )

    def _values_for_destination(self, row: Any) -> dict[str, Any]:
        """A source row without its id, and with the destination's ids in its foreign keys."""
        values = {}
        for column, value in row._mapping.items():
            if column in _FOREIGN_KEYS:
                values[column] = self._new_ids[_FOREIGN_KEYS[column]][value]
            elif column != "id":
                values[column] = value
        return values

    def _copy_by_digest(self, table: sa.Table, rows: Sequence[Any], connection: sa.Connection) -> None:
        for row in rows:
            values = self._values_for_destination(row)
            self._new_ids[table.name][row.id] = find_or_add(connection, table, digest=row.digest, values=values)

    def _copy_trials(self, table: sa.Table, rows: Sequence[Any], connection: sa.Connection) -> None:
        trials.save(connection, [self._values_for_destination(row) for row in rows])

    def _copy_missing(self, table: sa.Table, rows: Sequence[Any], connection: sa.Connection) -> None:
        statement = insert(connection, table).on_conflict_do_nothing()
        connection.execute(statement, [self._values_for_destination(row) for row in rows])

    def _copy_call_counts(self, table: sa.Table, rows: Sequence[Any], connection: sa.Connection) -> None:
        details.upsert_call_counts(connection, [self._values_for_destination(row) for row in rows])

    def _copy_winners(self, table: sa.Table, rows: Sequence[Any], connection: sa.Connection) -> None:
        """Where both stores have a current winner for one key, the later stays current."""
        for row in rows:
            values = self._values_for_destination(row)
            if row.current and connection.scalar(sa.select(table.c.id).where(table.c.digest == row.digest)) is None:
                current_for_key = sa.and_(
                    table.c.version_id == values["version_id"],
                    table.c.tag == row.tag,
                    table.c.key_digest == row.key_digest,
                    table.c.current,
                )
                older = table.c.created_at < row.created_at
                connection.execute(sa.update(table).where(current_for_key, older).values(current=None))
                later_winner = connection.scalar(sa.select(table.c.id).where(current_for_key))
                values["current"] = None if later_winner else True
            self._new_ids[table.name][row.id] = find_or_add(connection, table, digest=row.digest, values=values)

    def _copy_bans(self, table: sa.Table, rows: Sequence[Any], connection: sa.Connection) -> None:
        """A ban that either store has lifted ends up lifted."""
        self._copy_by_digest(table, rows, connection)
        for row in rows:
            if row.lifted_at:
                connection.execute(sa.update(table).where(table.c.digest == row.digest).values(lifted_at=row.lifted_at))

    def _copy_heads(self, table: sa.Table, rows: Sequence[Any], connection: sa.Connection) -> None:
        """The version that was tuned last, in either store, becomes the current one."""
        for row in rows:
            values = self._values_for_destination(row)
            older = table.c.updated_at < values["updated_at"]
            statement = insert(connection, table).values(values)
            connection.execute(
                statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=values, where=older)
            )


def _counts(connection: sa.Connection) -> dict[str, int]:
    counted = (t.jobs, t.trials, t.winners)
    return {
        table.name: connection.execute(sa.select(sa.func.count()).select_from(table)).scalar_one() for table in counted
    }


def merge(source: Database, destination: Database) -> dict[str, int]:
    """Returns how many jobs, trials and winners the destination gained."""
    before = destination.write(_counts)

    def copy(connection: sa.Connection) -> None:
        _Merge(connection, destination).run()

    source.read(copy, empty=None, snapshot=True)
    return {name: count - before[name] for name, count in destination.write(_counts).items()}
