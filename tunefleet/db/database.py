"""A connection to a store: whole transactions, retried through restarts and locks."""

from __future__ import annotations

import datetime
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

OUTAGE_S = 120.0
_UNWRITABLE = re.compile(r"readonly|read-only|permission denied|unable to open database", re.IGNORECASE)


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)


def shown_time(moment: datetime.datetime) -> str:
    return moment.isoformat(timespec="seconds") + "Z"


def clean(text: str) -> str:
    """Text that both databases take: no NUL and no lone surrogate."""
    return text.replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()


def insert(connection: sa.Connection, table: sa.Table) -> Any:
    """An INSERT that has ON CONFLICT."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def find_or_add(connection: sa.Connection, table: sa.Table, digest: str, values: Mapping[str, Any]) -> int:
    find = sa.select(table.c.id).where(table.c.digest == digest)
    found = connection.scalar(find)
    if found is None:
        row = {name: clean(value) if isinstance(value, str) else value for name, value in values.items()}
        connection.execute(insert(connection, table).on_conflict_do_nothing(), {**row, "digest": digest})
        found = connection.scalar(find)
    return int(found)


class Database:
    """Opening changes nothing. The tables are made by the first write."""

    def __init__(self, store: str | os.PathLike[str] | None, writing: bool = False) -> None:
        self.address = Address.parse(store)
        self.on_outage: Callable[[str], None] = lambda message: None
        self.patience_s = 0.0  # A store that never answered is not waited for.
        self._engine = self._make_engine()
        path = self.address.path
        if path is not None:
            self._check_path(writing)
        absent = path is not None and not path.exists()
        self.revision = None if absent else self._run(lambda c: schema.revision(c, str(self.address)), write=False)
        self.patience_s = OUTAGE_S
        self._prepared = False
        if writing and self.revision is None:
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
            patience = {} if "connect_timeout" in self.address.url.query else {"connect_timeout": 10}
            try:
                return sa.create_engine(self.address.url, pool_pre_ping=True, connect_args=patience)
            except (ImportError, sa.exc.NoSuchModuleError) as error:
                raise Unavailable(
                    f"PostgreSQL needs its driver: install tunefleet's postgres extra ({error})"
                ) from None
        # With no transactions of the driver's own, ours can begin IMMEDIATE and take in CREATE TABLE.
        return sa.create_engine(self.address.url, connect_args={"isolation_level": None, "timeout": 30})

    def _check_path(self, writing: bool) -> None:
        path = self.address.path
        assert path is not None
        try:
            if path.is_dir():
                raise BadInput(f"the store {path} is a folder: name a file, such as {path / 'store.db'}")
            folder = next(parent for parent in path.parents if parent.exists())
            read_only = path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)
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
        """Gives ``empty`` for a store that has no tables yet. With ``snapshot``, all reads see one moment."""
        if self.revision is None:
            return cast(Result, empty)
        if self.revision != REVISIONS[-1]:
            self.prepare()

        def isolated(connection: sa.Connection) -> Result:
            if snapshot and self.address.path is None:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            return work(connection)

        return self._run(isolated, write=False)

    def write(self, work: Callable[[sa.Connection], Result]) -> Result:
        """``work`` may run more than once, also after it has committed, so it must be idempotent."""
        self.prepare()
        return self._run(work, write=True)

    def prepare(self, upgrading: bool = False) -> None:
        """Creates or upgrades the tables. A server's store is only upgraded on request, since others may use it."""
        if self._prepared:
            return
        path = self.address.path
        if path is None and self.revision not in (None, REVISIONS[-1]) and not upgrading:
            raise BadInput(f"{self.address} has an older schema: run `tunefleet db upgrade`")
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise BadInput(f"can't write the store {path}: {error.strerror}") from None
            self._run(lambda connection: connection.exec_driver_sql("PRAGMA journal_mode=WAL").all(), write=None)
        if self.revision != REVISIONS[-1]:
            self._run(lambda connection: schema.upgrade(connection, str(self.address)), write=True)
        self.revision, self._prepared = REVISIONS[-1], True

    def _run(self, work: Callable[[sa.Connection], Result], write: bool | None) -> Result:
        """``write=None`` runs outside a transaction."""
        started, pause_s, told = time.monotonic(), 0.02, False
        while True:
            try:
                with self._engine.begin() as connection:
                    if self.address.path is not None and write is not None:
                        if write:
                            connection.exec_driver_sql("PRAGMA synchronous=NORMAL")
                        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                    return work(connection)
            except sa.exc.DBAPIError as error:
                cause = self.address.scrub(" ".join(str(error.orig).split()))
                passing = isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError)
            if "not a database" in cause:
                raise BadInput(f"{self.address} is not a tunefleet store: {cause}. Choose another --store.")
            if _UNWRITABLE.search(cause):
                raise BadInput(f"can't {'read' if write is False else 'write'} the store {self.address}: {cause}")
            locked = "locked" in cause
            if self.address.path is not None:
                passing = locked or "disk is full" in cause
            waited_s = time.monotonic() - started
            if not passing or waited_s >= (OUTAGE_S if locked else self.patience_s):
                raise Unavailable(f"can't use the store {self.address}: {cause}")
            if waited_s > 1 and not told:
                told = True
                self.on_outage(f"the store is not answering ({cause}): holding results for up to {OUTAGE_S:g} s")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1.0)
