"""Transactions on a SQLite store, which may be on a local disk, on a network file system or read-only."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import sqlalchemy as sa

from tunefleet.db.outage import TryAgain
from tunefleet.errors import BadInput

_BUSY_TIMEOUT_S = 30
_WRITE_PERMISSION_BITS = 0o222
_READ_VERSION_OFFSET = 19  # in the file's header. The byte is 2 in WAL mode.
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "9p", "virtiofs"),
    *("lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs"),
)


class SqliteFile:
    """Holds the engine of one file. Raises ``BadInput`` if the file can't be used, before a job spends any time."""

    def __init__(self, path: Path, writing: bool) -> None:
        self._path = path
        _check_path(path, writing)
        self._real_path = path.resolve()  # SQLite keeps its other files beside the target of a link.
        self._read_only = path.exists() and not all(
            os.access(each, os.W_OK) for each in (self._real_path, self._real_path.parent)
        )
        self._in_wal_mode = False  # known once `prepare` has run
        # A connection that was kept open would stop any process from taking the store out of WAL mode.
        pooled = not (writing and _is_on_network(self._real_path))
        self.engine = _engine(sa.URL.create("sqlite", database=str(path)), pooled)

    def prepare(self, is_new: bool) -> None:
        """Makes the folder and sets the journal mode. WAL needs memory that all users share, which hosts don't.

        Only a new store is put in WAL mode, since a disk that is local here may be another host's NFS mount.
        """
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"can't write the store {self._path}: {error.strerror}") from None
        with self.engine.connect() as connection:
            mode = connection.exec_driver_sql("PRAGMA journal_mode").scalar()
            if _is_on_network(self._real_path):
                mode = connection.exec_driver_sql("PRAGMA journal_mode=DELETE").scalar()
            elif is_new:
                mode = connection.exec_driver_sql("PRAGMA journal_mode=WAL").scalar()
        self._in_wal_mode = mode == "wal"

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.engine.begin() as connection:
            if self._in_wal_mode:  # With a rollback journal, this would let a power cut corrupt the file.
                connection.exec_driver_sql("PRAGMA synchronous=NORMAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with _read_only_connection(self._real_path) if self._read_only else self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection


def _engine(url: sa.URL, pooled: bool) -> sa.Engine:
    # The sqlite3 module's implicit transactions are turned off, so that ours can start with BEGIN IMMEDIATE
    # and can include CREATE TABLE.
    settings = {"isolation_level": None, "timeout": _BUSY_TIMEOUT_S}
    return sa.create_engine(url, connect_args=settings, poolclass=sa.QueuePool if pooled else sa.NullPool)


def _check_path(path: Path, writing: bool) -> None:
    try:
        if path.is_dir():
            raise BadInput(f"the store {path} is a folder: name a file, such as {path / 'store.db'}")
        folder = next(parent for parent in path.parents if parent.exists())
        read_only = path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & _WRITE_PERMISSION_BITS)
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


def _is_on_network(path: Path) -> bool:
    import psutil  # Only writers need it, and queries start sooner without it.

    try:
        # Of two mounts on one folder the later is in effect, as an NFS share is over its automounter.
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    except OSError:
        return False
    nearest = next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), None)
    return nearest in _NETWORK_FILE_SYSTEMS


@contextlib.contextmanager
def _read_only_connection(path: Path) -> Iterator[sa.Connection]:
    """A connection that makes no file beside the store, and sees every commit, those in a ``-wal`` file too.

    In WAL mode SQLite can lock only through a ``-shm`` file. Without one no writer has the store open, so it is read
    with no locks, and the read is void if a writer has come and changed it meanwhile.
    """
    before = _state_of(path)
    log = before.get("-wal")
    has_log = log is not None and log.size > 0
    has_locks = not _is_in_wal_mode(path) or (log is not None and os.access(f"{path}-shm", os.R_OK))
    query = {"uri": "true", "mode": "ro"}
    if not has_locks:
        query |= {"vfs": "unix-none"} if has_log else {"immutable": "1"}  # `immutable` would ignore a log.
    engine = _engine(sa.URL.create("sqlite", database=f"file:{quote(os.fsencode(path))}", query=query), pooled=False)
    changed = TryAgain("it keeps changing while it is read")
    try:
        with engine.begin() as connection:
            if has_log and not has_locks:
                connection.exec_driver_sql("PRAGMA locking_mode=EXCLUSIVE")  # keeps the log's index in memory
            yield connection
    except Exception as error:
        # A half-changed file can cause any error. With locks, only SQLite can fail, if the writer has taken its files.
        if (not has_locks or isinstance(error, sa.exc.OperationalError)) and _state_of(path) != before:
            raise changed from None
        raise
    if not has_locks and _state_of(path) != before:
        raise changed


def _is_in_wal_mode(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return os.pread(file.fileno(), 1, _READ_VERSION_OFFSET) == b"\x02"
    except OSError as error:
        raise BadInput(f"can't read the store {path}: {error.strerror}") from None


class _FileState(NamedTuple):
    inode: int
    size: int
    modified_ns: int


def _state_of(path: Path) -> dict[str, _FileState]:
    """Of the store and its log, by the suffix of their names. It differs after any write."""
    state = {}
    for suffix in ("", "-wal"):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(f"{path}{suffix}")
            state[suffix] = _FileState(status.st_ino, status.st_size, status.st_mtime_ns)
    return state
