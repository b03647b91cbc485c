"""A connection to a store. It runs whole transactions, and retries them while the store is locked or restarting."""

from __future__ import annotations

import datetime
import enum
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import sqlalchemy as sa

from tunefleet.db import schema
from tunefleet.db.address import Address
from tunefleet.db.tables import REVISIONS
from tunefleet.errors import BadInput, Unavailable

Result = TypeVar("Result")

OUTAGE_S = 120.0  # how long a transaction is retried
_REPORT_OUTAGE_AFTER_S = 1.0
_FIRST_PAUSE_S = 0.02  # The pause between retries doubles each time.
_LONGEST_PAUSE_S = 1.0
_CONNECT_TIMEOUT_S = 10
_SQLITE_BUSY_TIMEOUT_S = 30
_WRITE_PERMISSION_BITS = 0o222
_UNWRITABLE = re.compile(r"readonly|read-only|permission denied|unable to open database", re.IGNORECASE)


class _Access(enum.Enum):
    """What a piece of work does to the store, which decides how SQLite begins its transaction."""

    READ = enum.auto()
    WRITE = enum.auto()
    CONFIGURE = enum.auto()  # a PRAGMA that SQLite accepts only outside a transaction


def now() -> datetime.datetime:
    """The time in UTC without a time zone, which is how the store keeps times."""
    return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)


def shown_time(moment: datetime.datetime) -> str:
    return moment.isoformat(timespec="seconds") + "Z"


def clean(text: str) -> str:
    """Escapes NUL characters and lone surrogates, so that both databases accept the text."""
    return text.replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()


def insert(connection: sa.Connection, table: sa.Table) -> Any:
    """An INSERT in the connection's own dialect, since SQLAlchemy's generic one has no ON CONFLICT."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def find_or_add(connection: sa.Connection, table: sa.Table, digest: str, values: Mapping[str, Any]) -> int:
    """The id of the row with this digest, which is inserted with ``values`` if it is missing."""
    find = sa.select(table.c.id).where(table.c.digest == digest)
    found = connection.scalar(find)
    if found is None:
        row = {name: clean(value) if isinstance(value, str) else value for name, value in values.items()}
        connection.execute(insert(connection, table).on_conflict_do_nothing(), {**row, "digest": digest})
        found = connection.scalar(find)
    return int(found)


class Database:
    """An open store: its address, its connection pool and the revision of its schema.

    Opening changes nothing, since the tables are made by the first write. ``writing`` checks early that a write is
    possible. A caller may set ``on_outage`` and ``patience_s``.
    """

    def __init__(self, store: str | os.PathLike[str] | None, writing: bool = False) -> None:
        self.address = Address.parse(store)
        self.on_outage: Callable[[str], None] = lambda message: None  # called once for each long outage
        self.patience_s = 0.0  # how long to retry through an outage; none until the store has answered once
        self.revision: str | None = None  # None while the store has no tables
        self._prepared = False
        self._engine = self._make_engine()
        path = self.address.path
        if path is not None:
            self._check_path(writing)
        if path is None or path.exists():
            self.revision = self._run(lambda connection: schema.revision(connection, str(self.address)), _Access.READ)
        self.patience_s = OUTAGE_S
        if writing and (self.revision is None or (path is not None and self.revision != REVISIONS[-1])):
            schema.load_migrator()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.dispose()

    def connect(self) -> sa.Connection:
        """A connection of the caller's own, outside any transaction."""
        return self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")

    def _make_engine(self) -> sa.Engine:
        if self.address.path is None:
            timeout = {} if "connect_timeout" in self.address.url.query else {"connect_timeout": _CONNECT_TIMEOUT_S}
            try:
                return sa.create_engine(self.address.url, pool_pre_ping=True, connect_args=timeout)
            except (ImportError, sa.exc.NoSuchModuleError) as error:
                raise Unavailable(
                    f"PostgreSQL needs its driver: install tunefleet's postgres extra ({error})"
                ) from None
        # The sqlite3 module's implicit transactions are turned off, so that ours can start with BEGIN IMMEDIATE
        # and can include CREATE TABLE.
        settings = {"isolation_level": None, "timeout": _SQLITE_BUSY_TIMEOUT_S}
        return sa.create_engine(self.address.url, connect_args=settings)

    def _check_path(self, writing: bool) -> None:
        """Raises ``BadInput`` if the SQLite file can't be used, before a job spends any time."""
        path = self.address.path
        assert path is not None
        try:
            if path.is_dir():
                raise BadInput(f"the store {path} is a folder: name a file, such as {path / 'store.db'}")
            folder = next(parent for parent in path.parents if parent.exists())
            read_only = path.exists() and not (
                os.access(path, os.W_OK) and path.stat().st_mode & _WRITE_PERMISSION_BITS
            )
        except OSError as error:
            raise BadInput(f"can't open the store {path}: {error.strerror}") from None
        if not writing:
            return
        if "runtime_resources" in path.parts:
            raise BadInput(
                f"the store {path} is in Ray's copy of the working folder, which is temporary and never comes back. "
                "Give an absolute path on the head node, or a PostgreSQL URL in TUNEFLEET_STORE."
            )
        if not folder.is_dir():
            raise BadInput(f"can't write the store {path}: {folder} is not a folder")
        if read_only or not os.access(folder, os.W_OK):
            raise BadInput(f"can't write the store {path}: permission denied. Choose another --store.")

    def read(self, work: Callable[[sa.Connection], Result], empty: Any, snapshot: bool = False) -> Result:
        """Runs ``work`` in a transaction, or returns ``empty`` if the store has no tables yet.

        With ``snapshot``, all its queries see the store as it was at one moment. On SQLite they always do.
        Reading never upgrades a store, which may be read-only or still in use by an earlier release.
        """
        if self.revision is None:
            return cast(Result, empty)

        def isolated(connection: sa.Connection) -> Result:
            if snapshot and self.address.path is None:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            return work(connection)

        return self._run(isolated, _Access.READ)

    def write(self, work: Callable[[sa.Connection], Result]) -> Result:
        """Runs ``work`` in a transaction. It must be idempotent: it may be retried, even after it has committed."""
        self.prepare()
        return self._run(work, _Access.WRITE)

    def prepare(self, upgrading: bool = False) -> None:
        """Creates or upgrades the tables. A server's store is only upgraded on request, since others may use it."""
        path = self.address.path
        if self._prepared or (path is None and self.revision is not None and not upgrading):
            return
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise BadInput(f"can't write the store {path}: {error.strerror}") from None
            self._run(lambda connection: connection.exec_driver_sql("PRAGMA journal_mode=WAL").all(), _Access.CONFIGURE)
        if self.revision != REVISIONS[-1]:
            self._run(lambda connection: schema.upgrade(connection, str(self.address)), _Access.WRITE)
        self.revision = REVISIONS[-1]
        self._prepared = True

    def _run(self, work: Callable[[sa.Connection], Result], access: _Access) -> Result:
        """Runs ``work``, and retries it for as long as the error may be temporary."""
        started = time.monotonic()
        pause_s = _FIRST_PAUSE_S
        reported = False
        while True:
            try:
                return self._run_once(work, access)
            except sa.exc.DBAPIError as error:
                cause = self.address.scrub(" ".join(str(error.orig).split()))
                temporary = isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError)
            # These are raised outside the handler, so that the driver's error, which may hold the password,
            # is not chained to them.
            if "not a database" in cause:
                raise BadInput(f"{self.address} is not a tunefleet store: {cause}. Choose another --store.")
            if _UNWRITABLE.search(cause):
                verb = "read" if access is _Access.READ else "write"
                raise BadInput(f"can't {verb} the store {self.address}: {cause}")
            locked = "locked" in cause
            if self.address.path is not None:
                temporary = locked or "disk is full" in cause
            waited_s = time.monotonic() - started
            limit_s = OUTAGE_S if locked else self.patience_s
            if not temporary or waited_s >= limit_s:
                raise Unavailable(f"can't use the store {self.address}: {cause}")
            if waited_s > _REPORT_OUTAGE_AFTER_S and not reported:
                reported = True
                self.on_outage(f"the store is not answering ({cause}): holding results for up to {OUTAGE_S:g} s")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _run_once(self, work: Callable[[sa.Connection], Result], access: _Access) -> Result:
        on_sqlite = self.address.path is not None
        with self._engine.begin() as connection:
            if on_sqlite and access is _Access.WRITE:
                connection.exec_driver_sql("PRAGMA synchronous=NORMAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif on_sqlite and access is _Access.READ:
                connection.exec_driver_sql("BEGIN")
            return work(connection)
