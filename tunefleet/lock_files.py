"""Opens and locks the files that processes of several users and hosts take turns on."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator

_EVERYONE_WRITES = 0o666


@contextlib.contextmanager
def holding(path: str | os.PathLike[str], if_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the lock of a file, which the system frees if the holder dies. The file is created if it is missing.

    If another process has the lock, this calls ``if_busy``, which may raise, and then waits.
    """
    fd = _open(path)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if_busy()
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            advice = f"this file system locks only files that you may write. Have its owner run: chmod a+w {path}"
            raise PermissionError(errno.EACCES, advice) from None
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if a child was forked meanwhile.
    finally:
        os.close(fd)


def _open(path: str | os.PathLike[str]) -> int:
    """NFS locks only a file that is open for writing. A local disk also locks one that this user may only read."""
    if not os.path.exists(path):
        with contextlib.suppress(FileExistsError):  # Another process has just made it.
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, _EVERYONE_WRITES)
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                os.fchmod(fd, _EVERYONE_WRITES)  # whatever the umask
            return fd
    try:
        return os.open(path, os.O_RDWR)  # O_CREAT would be refused for another user's file in /tmp.
    except OSError:
        return os.open(path, os.O_RDONLY)
