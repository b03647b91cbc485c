"""A connection to a store. It runs whole transactions, and retries them while the store is locked or restarting."""

from __future__ import annotations

import datetime
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast

import sqlalchemy as sa

from tunefleet.db import receipts, schema
from tunefleet.db.address import Address
from tunefleet.db.conditions import is_among
from tunefleet.db.outage import Outage, ReadOnly, TryAgain
from tunefleet.db.server import Server
from tunefleet.db.sqlite_file import SqliteFile
from tunefleet.db.tables import REVISIONS
from tunefleet.errors import BadInput, TunefleetError, Unavailable

Result = TypeVar("Result")

OUTAGE_S = 120.0  # how long a transaction is retried
_FIRST_PAUSE_S = 0.02  # The pause between retries doubles each time.
_LONGEST_PAUSE_S = 1.0
_UNWRITABLE = re.compile(r"readonly database|permission denied|unable to open database", re.IGNORECASE)
_MISREADINGS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_READ_ONLY_SQLSTATE = "25006"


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
    return find_or_add_all(connection, table, {digest: values})[digest]


def find_or_add_all(
    connection: sa.Connection, table: sa.Table, rows: Mapping[str, Mapping[str, Any]]
) -> dict[str, int]:
    """The same for many rows, by their digests. Those that are missing are inserted in their order."""
    ids = find_ids(connection, table, rows)
    missing = {
        digest: {name: clean(value) if isinstance(value, str) else value for name, value in values.items()}
        for digest, values in rows.items()
        if digest not in ids
    }
    if missing:
        statement = insert(connection, table).on_conflict_do_nothing()
        connection.execute(statement, [{**row, "digest": digest} for digest, row in missing.items()])
        ids |= find_ids(connection, table, missing)
    for digest, row_id in ids.items():
        receipts.note_id(connection, table, row_id, digest)
    return ids


def find_ids(connection: sa.Connection, table: sa.Table, digests: Iterable[str]) -> dict[str, int]:
    """By digest, for the rows that the table has."""
    rows = connection.execute(sa.select(table.c.digest, table.c.id).where(is_among(table.c.digest, digests)))
    return {row.digest: row.id for row in rows}


class Database:
    """An open store: its address, its connection pool and the revision of its schema.

    Opening changes nothing, since the tables are made by the first write. ``writing`` checks early that a write is
    possible. A caller may set ``on_outage`` and ``patience_s``, and a signal handler may shorten a wait by the second.
    """

    last_opened: ClassVar[Database | None] = None  # for a command that fails on what it has read, after closing it

    def __init__(self, store: str | os.PathLike[str] | None, writing: bool = False) -> None:
        self.address = Address.parse(store)
        self.on_outage: Callable[[str], None] = lambda message: None  # called once for each long outage
        self.patience_s = 0.0  # how long to retry through an outage; none until the store has answered once
        self.revision: str | None = None  # None while the store has no tables
        self._prepared = False
        self._was_writable = False  # If so, a server that is read-only has been demoted, and another may take over.
        path = self.address.path
        self.backend = Server(self.address, writing) if path is None else SqliteFile(path, writing)
        if path is None or path.exists():
            self.revision = self._read(lambda connection: schema.revision(connection, str(self.address)))
        self._was_writable = writing
        Database.last_opened = self
        self.patience_s = OUTAGE_S
        if writing and (self.revision is None or (path is not None and self.revision != REVISIONS[-1])):
            schema.load_migrator()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self.raise_if_damage_explains(error)
        finally:
            self.backend.engine.dispose()

    def raise_if_damage_explains(self, error: BaseException) -> None:
        """An error that is not raised on purpose is a bug, unless the store holds something that can't be read."""
        if isinstance(error, _MISREADINGS) and not isinstance(error, TunefleetError):
            from tunefleet.db import damage

            if place := self.read(damage.first_damaged_value, None):
                advice = "Correct or delete that row, or restore the store from a copy."
                raise BadInput(f"the store {self.address} is damaged: {place}. {advice}") from None

    def connect(self) -> sa.Connection:
        """A connection of the caller's own, outside any transaction."""
        return self.backend.engine.connect().execution_options(isolation_level="AUTOCOMMIT")

    def read(self, work: Callable[[sa.Connection], Result], empty: Any, snapshot: bool = False) -> Result:
        """Runs ``work`` in a transaction, or returns ``empty`` if the store has no tables yet.

        With ``snapshot``, all its queries see the store as it was at one moment. On SQLite they always do.
        Reading never upgrades a store, which may be read-only or still in use by an earlier release.
        """
        if self.revision is None:
            return cast(Result, empty)
        return self._read(work, snapshot)

    def write(self, work: Callable[[sa.Connection], Result]) -> Result:
        """Runs ``work`` in a transaction. It must be idempotent: it may be retried, even after it has committed."""
        self.prepare()
        return self._write(work)

    def prepare(self, upgrading: bool = False) -> None:
        """Creates or upgrades the tables. A server's store is only upgraded on request, since others may use it."""
        backend = self.backend
        if self._prepared or (isinstance(backend, Server) and self.revision is not None and not upgrading):
            return
        if isinstance(backend, SqliteFile):
            self.retry(lambda outage: backend.prepare(is_new=self.revision is None), verb="write")
        if self.revision != REVISIONS[-1]:
            self._write(lambda connection: schema.upgrade(connection, str(self.address)))
        self.revision = REVISIONS[-1]
        self._prepared = True

    def _read(self, work: Callable[[sa.Connection], Result], snapshot: bool = False) -> Result:
        backend = self.backend

        def attempt(outage: Outage) -> Result:
            with backend.reading(outage, snapshot) if isinstance(backend, Server) else backend.reading() as connection:
                return work(connection)

        return self.retry(attempt, verb="read")

    def _write(self, work: Callable[[sa.Connection], Result]) -> Result:
        backend = self.backend

        def attempt(outage: Outage) -> Result:
            with backend.writing(outage) if isinstance(backend, Server) else backend.writing() as connection:
                return work(connection)

        return self.retry(attempt, verb="write")

    def retry(self, attempt: Callable[[Outage], Result], verb: str) -> Result:
        """Calls ``attempt`` for as long as its error may be temporary. ``verb`` is for the message if it is not."""
        on_sqlite = self.address.path is not None
        outage = Outage(lambda: self.patience_s, self._report_outage)
        pause_s = _FIRST_PAUSE_S
        while True:
            started = time.monotonic()
            try:
                return attempt(outage)
            except TryAgain as error:
                cause = str(error)
                temporary = True
                busy = on_sqlite
                read_only = isinstance(error, ReadOnly)
            except OverflowError:
                raise BadInput("a number is too large for the store") from None
            except sa.exc.DBAPIError as error:
                cause = self.address.scrub(" ".join(str(error.orig).split()))
                busy = on_sqlite and "locked" in cause
                read_only = getattr(error.orig, "sqlstate", None) == _READ_ONLY_SQLSTATE
                if on_sqlite:
                    temporary = busy or "disk is full" in cause
                else:
                    is_down = isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError)
                    temporary = is_down or error.connection_invalidated or read_only
            # These are raised outside the handler, so that the driver's error, which may hold the password,
            # is not chained to them.
            if "not a database" in cause:
                raise BadInput(f"{self.address} is not a tunefleet store: {cause}. Choose another --store.")
            if read_only and not self._was_writable:
                raise BadInput(f"can't write the store {self.address}: {cause}")
            if _UNWRITABLE.search(cause):
                raise BadInput(f"can't {verb} the store {self.address}: {cause}")
            if read_only:
                self.backend.engine.dispose()  # The pool's other connections lead to the same server.
            outage.begin(started if on_sqlite else time.monotonic())  # SQLite has waited for its lock by itself.
            if not temporary or outage.lasted_s >= (OUTAGE_S if busy else self.patience_s):
                raise Unavailable(f"can't use the store {self.address}: {cause}")
            outage.report(cause, outage.lasted_s)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _report_outage(self, cause: str) -> None:
        if self.patience_s >= OUTAGE_S:  # A job that is stopping holds nothing.
            self.on_outage(f"the store is not answering ({cause}): holding results for up to {OUTAGE_S:g} s")
