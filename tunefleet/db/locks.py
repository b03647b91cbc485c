"""A named lock on a store, which is released if its holder dies.

It is a file lock beside a SQLite store, and an advisory lock on PostgreSQL.
"""

from __future__ import annotations

import contextlib
import fcntl
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from tunefleet.db.database import Database
from tunefleet.errors import BadInput, Unavailable

_RENEW_S = 5.0
_ADVISORY_KEY_DIGITS = 15  # the most hexadecimal digits that always fit PostgreSQL's signed 64-bit key
_FILE_NAME_DIGITS = 12


def locked(database: Database, name: str) -> contextlib.AbstractContextManager[bool]:
    """Tries the lock without waiting, and yields whether it was acquired. ``name`` is a hexadecimal digest."""
    path = database.address.path
    if path is None:
        return _on_server(database, int(name[:_ADVISORY_KEY_DIGITS], 16))
    path = path.resolve()
    return _on_file(path.with_name(f"{path.name}-{name[:_FILE_NAME_DIGITS]}.lock"))


@contextlib.contextmanager
def _on_file(path: Path) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # An existing file is opened for reading only, since another user's sweep may have created it.
            file = stack.enter_context(path.open("r" if path.exists() else "a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            acquired = True
        except BlockingIOError:
            acquired = False
        except OSError as error:
            raise BadInput(f"can't lock {path}: {error.strerror}") from None
        yield acquired


@contextlib.contextmanager
def _on_server(database: Database, lock_key: int) -> Iterator[bool]:
    connection: sa.Connection

    def connect_and_lock() -> tuple[sa.Connection, bool]:
        connection = database.connect()
        # With these, the server notices within a minute that the holder's host has vanished.
        for setting, value in (("idle", 30), ("interval", 10), ("count", 3)):
            connection.exec_driver_sql(f"SET tcp_keepalives_{setting} = {value}")
        return connection, bool(connection.scalar(sa.select(sa.func.pg_try_advisory_lock(lock_key))))

    def renew() -> None:
        """A restart of the server drops the lock, so its holder keeps taking it again.

        If another sweep took it in between, both go on: they then repeat some work, but the store stays right. A
        caller that never got the lock leaves at once, before the first renewal.
        """
        nonlocal connection
        while not released.wait(_RENEW_S):
            try:
                connection.scalar(sa.select(sa.func.pg_try_advisory_lock(lock_key)))
            except sa.exc.SQLAlchemyError:
                with contextlib.suppress(sa.exc.SQLAlchemyError):
                    connection.invalidate()
                    connection, _ = connect_and_lock()

    try:
        connection, acquired = connect_and_lock()
    except sa.exc.DBAPIError as error:
        raise Unavailable(
            f"can't use the store {database.address}: {database.address.scrub(str(error.orig))}"
        ) from None
    released = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield acquired
    finally:
        released.set()
        renewer.join(1.0)
        connection.invalidate()  # Closes it for good: a connection that went back to the pool would keep the lock.
