"""Transactions on a PostgreSQL store.

Each may run in another session, as behind PgBouncer, or on another server, as after a failover. So nothing is kept in a
session, and each begins by asking where it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from tunefleet.db.address import Address
from tunefleet.db.outage import Outage, ReadOnly
from tunefleet.db.receipts import Receipts
from tunefleet.errors import BadInput, Unavailable

_CONNECT_TIMEOUT_S = 10
_WHERE_AM_I = """
    SELECT pg_backend_pid() AS pid, now() AS began_at, pg_postmaster_start_time() AS server,
        current_setting('transaction_read_only') = 'on' AS read_only
"""


class Server:
    """Holds the engine of one database, and the receipts of what this process has written to it.

    With ``writing`` even reads go only to a server that takes writes, since any other may be behind.
    """

    def __init__(self, address: Address, writing: bool) -> None:
        self._writing = writing
        self._receipts = Receipts(str(address))
        defaults = {"connect_timeout": str(_CONNECT_TIMEOUT_S)}
        if writing and len(address.hosts) > 1:
            defaults["target_session_attrs"] = "read-write"
        url = address.url.set(query={**defaults, **address.url.query})
        try:
            self.engine = sa.create_engine(url)
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            raise Unavailable(f"PostgreSQL needs its driver: install tunefleet's postgres extra ({error})") from None
        except sa.exc.ArgumentError as error:
            raise BadInput(f"the store's URL can't be read: {address.scrub(str(error))}") from None
        self._is_watched = url.get_driver_name() == "psycopg"  # A URL may name another driver.
        if self._is_watched:
            from tunefleet.db import watching

            _, self._parameters = self.engine.dialect.create_connect_args(url)
            sa.event.listen(self.engine, "do_connect", lambda *_: watching.connect(self._parameters))

    @contextlib.contextmanager
    def writing(self, outage: Outage) -> Iterator[sa.Connection]:
        with self._watched(outage) as watch, self.engine.begin() as connection:
            self._receipts.begin(connection, _locate(connection, watch, must_write=True))
            yield connection
            self._receipts.before_commit(connection)
        self._receipts.after_commit()

    @contextlib.contextmanager
    def reading(self, outage: Outage, snapshot: bool) -> Iterator[sa.Connection]:
        with self._watched(outage) as watch, self.engine.begin() as connection:
            if snapshot:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                # An export or a copy works on the rows between its queries.
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            self._receipts.begin(connection, _locate(connection, watch, must_write=self._writing))
            yield connection

    @contextlib.contextmanager
    def holding(self, outage: Outage) -> Iterator[sa.Connection]:
        """A transaction that only holds a lock, in any thread. It has no snapshot while it is idle."""
        with self._watched(outage) as watch, self.engine.begin() as connection:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            _locate(connection, watch, must_write=True)
            yield connection

    @contextlib.contextmanager
    def _watched(self, outage: Outage) -> Iterator[Any]:
        if not self._is_watched:
            yield None
            return
        from tunefleet.db import watching

        watch = watching.Watch(self._parameters, outage)
        with watch.in_force():
            yield watch


def _locate(connection: sa.Connection, watch: Any, must_write: bool) -> Any:
    """Tells the watch which backend has the transaction. Returns the time at which its server was started."""
    found = connection.exec_driver_sql(_WHERE_AM_I).one()
    if must_write and found.read_only:
        connection.invalidate()  # A new connection may lead to the new primary.
        raise ReadOnly("the server is read-only")
    if watch is not None:
        watch.transaction = {"pid": found.pid, "began_at": found.began_at}
    return found.server
