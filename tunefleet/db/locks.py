"""A named lock on a store, which is released if its holder dies.

It is a file lock beside a SQLite store. On PostgreSQL it is the advisory lock of a transaction that stays open, since a
pooler keeps no session for its client.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

import sqlalchemy as sa

from tunefleet import lock_files
from tunefleet.db.database import Database
from tunefleet.db.outage import Outage, TryAgain
from tunefleet.db.server import Server
from tunefleet.errors import BadInput, Unavailable

_RENEW_S = 5.0
_LEASE_S = 60  # The server ends the transaction of a holder that it has not heard from for this long.
_ANSWER_TIMEOUT_S = 10.0
_RELEASE_TIMEOUT_S = 1.0
_ADVISORY_KEY_DIGITS = 15  # the most hexadecimal digits that always fit PostgreSQL's signed 64-bit key
_FILE_NAME_DIGITS = 12
# The lease replaces the server's own limits, for this transaction alone. `transaction_timeout` is new in version 17.
_TAKE_LEASE = f"""
    SELECT set_config('idle_in_transaction_session_timeout', '{_LEASE_S}s', true),
        (SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout')
"""


def locked(database: Database, name: str) -> contextlib.AbstractContextManager[bool]:
    """Tries the lock without waiting, and yields whether it was acquired. ``name`` is a hexadecimal digest."""
    if isinstance(database.backend, Server):
        return _on_server(database, database.backend, int(name[:_ADVISORY_KEY_DIGITS], 16))
    assert database.address.path is not None
    path = database.address.path.resolve()
    return _on_file(path.with_name(f"{path.name}-{name[:_FILE_NAME_DIGITS]}.lock"))


@contextlib.contextmanager
def _on_file(path: Path) -> Iterator[bool]:
    def refuse_to_wait() -> None:
        raise BlockingIOError

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_files.holding(path, if_busy=refuse_to_wait))
            acquired = True
        except BlockingIOError:
            acquired = False
        except OSError as error:
            raise BadInput(f"can't lock {path}: {error.strerror}") from None
        yield acquired


@contextlib.contextmanager
def _on_server(database: Database, server: Server, lock_key: int) -> Iterator[bool]:
    holder = _Holder(database, server, lock_key)
    thread = threading.Thread(target=holder.run, daemon=True)
    thread.start()
    try:
        acquired = holder.acquired.result()
        if acquired:
            _check_for_second_connection(database, server)
        yield acquired
    finally:
        holder.released.set()
        thread.join(_RELEASE_TIMEOUT_S)


def _check_for_second_connection(database: Database, server: Server) -> None:
    """Behind a pooler, the lock may have taken the connection that the job would then wait for."""
    outage = Outage(lambda: _ANSWER_TIMEOUT_S)
    with contextlib.suppress(sa.exc.DBAPIError, TryAgain), server.reading(outage, snapshot=False):
        return
    if outage.lasted_s >= _ANSWER_TIMEOUT_S:
        raise Unavailable(
            f"the store {database.address} gave no second connection in {_ANSWER_TIMEOUT_S:g} s. Each sweep keeps one "
            "for its lock, so a pooler's pool must be larger than the number of sweeps that run at once."
        )


class _Holder:
    """Takes a lock and keeps it, in a thread of its own. That thread sets ``acquired``, and its owner ``released``."""

    def __init__(self, database: Database, server: Server, lock_key: int) -> None:
        self.acquired: Future[bool] = Future()
        self.released = threading.Event()
        self._database = database
        self._server = server
        self._lock_key = lock_key

    def run(self) -> None:
        """A restart or a failover drops the lock, so its holder keeps taking it again.

        If another sweep took it in between, both go on: they then repeat some work, but the store stays right.
        """
        try:
            self._database.retry(self._first_hold, verb="lock")
        except Exception as error:
            self.acquired.set_exception(error)
            return
        while self.acquired.result() and not self.released.wait(_RENEW_S):
            with contextlib.suppress(sa.exc.SQLAlchemyError, TryAgain):
                self._hold(Outage(lambda: _LEASE_S))

    def _first_hold(self, outage: Outage) -> None:
        """Raises only if the server has not said whether the lock was free."""
        try:
            self._hold(outage)
        except (sa.exc.SQLAlchemyError, TryAgain):
            if not self.acquired.done():
                raise

    def _hold(self, outage: Outage) -> None:
        """Returns at once if another has the lock, and otherwise when it is released or has to move."""
        with self._server.holding(outage) as connection:
            # A statement with parameters would leave a portal open, whose snapshot would hold back vacuum.
            connection.exec_driver_sql(_TAKE_LEASE)
            acquired = connection.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({self._lock_key})").scalar()
            if not self.acquired.done():
                self.acquired.set_result(bool(acquired))
            while acquired and not self.released.wait(_RENEW_S):
                if connection.exec_driver_sql("SHOW default_transaction_read_only").scalar() == "on":
                    connection.invalidate()  # The server was demoted, and other sweeps will ask the new primary.
                    return
