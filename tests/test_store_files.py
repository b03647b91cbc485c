"""A SQLite store and the lock files as they are deployed: in a read-only folder, among users, and on NFS."""

import contextlib
import ctypes
import errno
import fcntl
import multiprocessing
import os
import shutil
import sqlite3
import stat
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from test_store import SEARCH, crown

import tunefleet
from tunefleet import production
from tunefleet.api import queries, stores
from tunefleet.db import jobs, locks
from tunefleet.db.database import Database
from tunefleet.errors import BadInput
from tunefleet.runtime import misses
from tunefleet.workers.devices.lock import device_lock

LOCK = "ab" * 16
_CAPABILITY_VERSION = 0x20080522


def _drop_capabilities():
    """File modes then bind root as they do any user."""
    if os.geteuid() == 0:
        header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, no_capabilities) == 0


def unprivileged(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _drop_capabilities) as pool:
        return pool.submit(function, *arguments).result()


def set_writable(folder, writable):
    for path in folder.iterdir():
        path.chmod(0o644 if writable else 0o444)
    folder.chmod(0o755 if writable else 0o555)


@pytest.fixture
def folder(tmp_path):
    """Its name needs escaping in a URI."""
    folder = tmp_path / "shared #1?%41"
    folder.mkdir()
    yield folder
    set_writable(folder, True)


def read_in_every_way(store):
    stores.copy(store, "copy.db")
    tunefleet.export("table.json", store=store)
    tunefleet.use(store)
    return {
        "best": tunefleet.best(SEARCH.kernel, store=store)[0].config["n"],
        "copy": tunefleet.best(SEARCH.kernel, store="copy.db")[0].config["n"],
        "jobs": len(queries.jobs(store=store)),
        "history": len(tunefleet.history(SEARCH.kernel, store=store)),
        "export": served("table.json"),
        "use": served(store),
    }


def served(source):
    (section,) = production.read_sections([source], "default")
    return section.entries([SEARCH.key])[0].config["n"]


@pytest.mark.parametrize("beside", [(), ("-wal",), ("-wal", "-shm")])
def test_every_reader_sees_every_commit_in_a_read_only_folder(folder, beside):
    crown("store.db", 1)
    with contextlib.closing(sqlite3.connect("store.db")) as reader:
        if beside:
            reader.execute("SELECT * FROM jobs").fetchall()  # While this is open, commits stay in the log.
        crown("store.db", 2)
        for suffix in ("", *beside):
            shutil.copy(f"store.db{suffix}", folder)
    set_writable(folder, False)
    assert set(unprivileged(read_in_every_way, str(folder / "store.db")).values()) == {2}


def test_reading_a_read_only_file_leaves_no_file_that_would_stop_its_owner(folder):
    crown(folder / "store.db", 1)
    (folder / "store.db").chmod(0o444)
    assert unprivileged(served, str(folder / "store.db")) == 1
    assert os.listdir(folder) == ["store.db"]


def count_jobs_while_the_owner_writes(folder):
    counts = []

    def count(connection):
        counts.append(len(jobs.list_jobs(connection)))
        if len(counts) == 1:
            set_writable(folder, True)
            crown(folder / "store.db", 2)
            set_writable(folder, False)
        return counts

    with Database(folder / "store.db") as database:
        return database.read(count, None)


def test_a_read_without_locks_is_repeated_if_the_owner_writes_meanwhile(folder):
    crown(folder / "store.db", 1)
    os.utime(folder / "store.db", (0, 0))
    set_writable(folder, False)
    assert unprivileged(count_jobs_while_the_owner_writes, folder) == [1, 2]


@pytest.fixture
def nfs_locks(monkeypatch):
    """As flock(2) describes NFS: an exclusive lock needs a file that is open for writing."""
    flock = fcntl.flock

    def on_nfs(file, operation):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", on_nfs)


def take_sweep_lock():
    with (
        Database("store.db") as database,
        locks.locked(database, LOCK) as first,
        locks.locked(database, LOCK) as second,
    ):
        return first, second


def take_every_lock():
    log = misses.MissLog("misses.jsonl")
    log.count(log.name("kernel", SEARCH.key, "GPU", "sm_90"))
    log.flush()
    with device_lock("gpu", lambda: None):
        return take_sweep_lock(), misses.read_misses("misses.jsonl")[0]["count"]


def test_every_lock_can_be_taken_again_on_nfs_and_by_any_user(nfs_locks):
    umask = os.umask(0o077)
    try:
        assert [take_every_lock(), take_every_lock()] == [((True, False), 1), ((True, False), 2)]
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in Path().glob("*.lock")] == [0o666] * 3


def test_a_lock_file_that_can_only_be_read_works_on_a_local_disk_and_is_named_on_nfs(request):
    take_every_lock()
    for path in Path().glob("*.lock"):
        path.chmod(0o444)
    assert unprivileged(take_every_lock) == ((True, False), 2)
    request.getfixturevalue("nfs_locks")
    with pytest.raises(BadInput, match=r"chmod a\+w .*store.db-abab"):
        unprivileged(take_sweep_lock)


def journal_mode(store):
    with contextlib.closing(sqlite3.connect(store)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def test_a_store_on_nfs_is_kept_out_of_wal_mode(folder, monkeypatch):
    old, new = folder / "old.db", folder / "new.db"
    crown(old, 1)
    Path("home").symlink_to(folder)
    with monkeypatch.context() as patch:
        mounts = [("/", "ext4"), (folder, "autofs"), (folder, "nfs4")]
        listed = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in mounts]
        patch.setattr(psutil, "disk_partitions", lambda all: listed)
        with Database(old, writing=True):  # A sweep has the store open beside its job.
            crown("home/old.db", 2)
        crown(new, 2)
        crown("local.db", 2)
    crown(old, 3)  # on the host that exports the folder
    assert list(map(journal_mode, (old, new, "local.db"))) == ["delete", "delete", "wal"]
    set_writable(folder, False)
    assert [unprivileged(served, str(store)) for store in (old, new)] == [3, 2]
