"""Notices that a PostgreSQL server lacks commits which an earlier one confirmed.

An asynchronous replica may be promoted without the last commits. It then gives the ids of the lost rows to other rows,
so a process that went on with the ids that it holds would file its results under another job or kernel.
"""

from __future__ import annotations

import collections
import datetime
from typing import Any

import sqlalchemy as sa

from tunefleet.errors import Unavailable

_IDS_SEEN = "tunefleet_ids_seen"  # a key of `Connection.info`
_IDS_PER_QUERY = 2000
_THIS_TRANSACTION = sa.text("SELECT txid_current_if_assigned() AS xid, clock_timestamp() AS ending_at")
# A server that never saw a transaction gives its xid to another. Then its replay has stopped before that one ended.
_IS_LOST = sa.text("""
    SELECT CASE
        WHEN :xid >= txid_snapshot_xmax(txid_current_snapshot()) THEN true
        ELSE txid_status(:xid) <> 'committed' OR pg_last_xact_replay_timestamp() < :ending_at
    END
""")


def note_id(connection: sa.Connection, table: sa.Table, row_id: int, digest: str) -> None:
    """Notes that this process has learnt a row's id, which it may use in later transactions."""
    if _IDS_SEEN in connection.info:
        connection.info[_IDS_SEEN].append((table, row_id, digest))


class Receipts:
    """What one process has been told is stored: its last commit, and the digest behind each id that it holds.

    ``Server`` calls ``begin`` in each transaction, and ``before_commit`` and ``after_commit`` in each that writes.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._server: datetime.datetime | None = None  # when the server that is known to have all this was started
        self._last_commit: sa.Row[Any] | None = None
        self._digests: dict[sa.Table, dict[int, str]] = collections.defaultdict(dict)
        self._pending_commit: sa.Row[Any] | None = None
        self._pending_ids: list[tuple[sa.Table, int, str]] = []

    def begin(self, connection: sa.Connection, server: datetime.datetime) -> None:
        """Raises ``Unavailable`` if commits are lost.

        While an id is wrong it raises every time. Otherwise it raises once, so that a job can store what it holds.
        """
        self._pending_ids = connection.info[_IDS_SEEN] = []
        if server == self._server:
            return
        if not self._ids_hold(connection):
            raise self._loss()
        last = self._last_commit
        is_lost = last is not None and connection.scalar(_IS_LOST, last._asdict())
        self._server = server
        if is_lost:
            self._last_commit = None
            raise self._loss()

    def before_commit(self, connection: sa.Connection) -> None:
        self._pending_commit = connection.execute(_THIS_TRANSACTION).one()

    def after_commit(self) -> None:
        if self._pending_commit is not None and self._pending_commit.xid is not None:  # It has changed something.
            self._last_commit = self._pending_commit
        for table, row_id, digest in self._pending_ids:
            self._digests[table][row_id] = digest

    def _ids_hold(self, connection: sa.Connection) -> bool:
        for table, digests in self._digests.items():
            ids = list(digests)
            for start in range(0, len(ids), _IDS_PER_QUERY):
                some = ids[start : start + _IDS_PER_QUERY]
                rows = connection.execute(sa.select(table.c.id, table.c.digest).where(table.c.id.in_(some)))
                if {row.id: row.digest for row in rows} != {row_id: digests[row_id] for row_id in some}:
                    return False
        return True

    def _loss(self) -> Unavailable:
        return Unavailable(
            f"the store {self._address} has lost this command's last commits, as after a failover to a replica that "
            "was behind. Run the command again: it redoes only what is missing."
        )
