"""Merges one store into another. Rows are matched by their digests, so doing it twice changes nothing."""

from __future__ import annotations

import functools
from typing import Any

import sqlalchemy as sa

from tunefleet.db import bans, trials
from tunefleet.db import tables as t
from tunefleet.db.database import Database, find_or_add, insert

_CHUNK = 2000
_LINKS = {
    "target_id": "targets",
    "version_id": "versions",
    "search_id": "searches",
    "job_id": "jobs",
    "winner_id": "winners",
}


class _Merge:
    def __init__(self, source: sa.Connection, destination: Database) -> None:
        self._source, self._destination = source, destination
        self._ids: dict[str, dict[int, int]] = {name: {} for name in t.metadata.tables}

    def _linked(self, row: Any) -> dict[str, Any]:
        return {
            name: self._ids[_LINKS[name]][v] if name in _LINKS else v
            for name, v in row._mapping.items()
            if name != "id"
        }

    def run(self) -> None:
        steps = {t.trials: self._trials, t.winners: self._winners, t.winner_times: self._times, t.heads: self._heads}
        steps[t.bans] = self._bans
        for table in (
            t.jobs,
            t.targets,
            t.versions,
            t.searches,
            t.winners,
            t.winner_times,
            t.trials,
            t.heads,
            t.bans,
            t.findings,
        ):
            query = sa.select(table).order_by(*table.primary_key).execution_options(yield_per=_CHUNK)
            for rows in self._source.execute(query).partitions():
                self._destination.write(functools.partial(steps.get(table, self._by_digest), table, rows))
        self._destination.write(trials.revoke_failed)
        self._destination.write(bans.revoke_banned)

    def _by_digest(self, table: sa.Table, rows: Any, connection: sa.Connection) -> None:
        for row in rows:
            self._ids[table.name][row.id] = find_or_add(connection, table, row.digest, self._linked(row))

    def _trials(self, table: sa.Table, rows: Any, connection: sa.Connection) -> None:
        trials.save(connection, [self._linked(row) for row in rows])

    def _times(self, table: sa.Table, rows: Any, connection: sa.Connection) -> None:
        connection.execute(insert(connection, table).on_conflict_do_nothing(), [self._linked(row) for row in rows])

    def _winners(self, table: sa.Table, rows: Any, connection: sa.Connection) -> None:
        """Of two current winners of one key, the later stays current."""
        w = table.c
        for row in rows:
            values = self._linked(row)
            if row.current and connection.scalar(sa.select(w.id).where(w.digest == row.digest)) is None:
                rival = (
                    w.version_id == values["version_id"],
                    w.tag == row.tag,
                    w.key_digest == row.key_digest,
                    w.current,
                )
                connection.execute(sa.update(table).where(*rival, w.created_at < row.created_at).values(current=None))
                values["current"] = None if connection.scalar(sa.select(w.id).where(*rival)) else True
            self._ids["winners"][row.id] = find_or_add(connection, table, row.digest, values)

    def _bans(self, table: sa.Table, rows: Any, connection: sa.Connection) -> None:
        self._by_digest(table, rows, connection)
        for row in (row for row in rows if row.lifted_at):
            connection.execute(sa.update(table).where(table.c.digest == row.digest).values(lifted_at=row.lifted_at))

    def _heads(self, table: sa.Table, rows: Any, connection: sa.Connection) -> None:
        for values in map(self._linked, rows):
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

    source.read(copy, None, snapshot=True)
    return {name: count - before[name] for name, count in destination.write(_counts).items()}
