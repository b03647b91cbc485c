"""A named lock on a store, which its holder's death releases."""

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


def locked(database: Database, name: str) -> contextlib.AbstractContextManager[bool]:
    """Gives whether the lock was had, without waiting. ``name`` is a hexadecimal digest."""
    path = database.address.path
    if path is None:
        return _on_server(database, int(name[:15], 16))
    path = path.resolve()
    return _on_file(path.with_name(f"{path.name}-{name[:12]}.lock"))


@contextlib.contextmanager
def _on_file(path: Path) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Opened for reading, so that a file which another user's sweep left will do.
            file = stack.enter_context(path.open("r" if path.exists() else "a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            had = True
        except BlockingIOError:
            had = False
        except OSError as error:
            raise BadInput(f"can't lock {path}: {error.strerror}") from None
        yield had


@contextlib.contextmanager
def _on_server(database: Database, number: int) -> Iterator[bool]:
    connection: sa.Connection

    def take() -> tuple[sa.Connection, bool]:
        connection = database.connect()
        # With these, the server notices within a minute that the holder's host has vanished.
        for setting, value in (("idle", 30), ("interval", 10), ("count", 3)):
            connection.exec_driver_sql(f"SET tcp_keepalives_{setting} = {value}")
        return connection, bool(connection.scalar(sa.select(sa.func.pg_try_advisory_lock(number))))

    def renew() -> None:
        """A restart of the server drops the lock."""
        nonlocal connection
        while not over.wait(_RENEW_S):
            try:
                connection.scalar(sa.select(sa.func.pg_try_advisory_lock(number)))
            except sa.exc.SQLAlchemyError:
                with contextlib.suppress(sa.exc.SQLAlchemyError):
                    connection.invalidate()
                    connection, _ = take()

    try:
        connection, had = take()
    except sa.exc.DBAPIError as error:
        raise Unavailable(
            f"can't use the store {database.address}: {database.address.scrub(str(error.orig))}"
        ) from None
    over = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield had
    finally:
        over.set()
        renewer.join(1.0)
        connection.invalidate()  # Back in the pool, it would keep the lock.
