"""One trial at a time on a device, among all the jobs and users of a host."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def device_lock(device_id: str, waiting: Callable[[], None]) -> Iterator[None]:
    """Holds a device's lock file, which the system frees if the holder dies. Calls ``waiting`` if it has to wait."""
    # Every job must use the same folder. TMPDIR won't do, because cluster schedulers give each job its own.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    name = re.sub(r"\W", "-", device_id)
    path = os.path.join(os.environ.get("TUNEFLEET_LOCK_DIR", shared), f"tunefleet-{name}.lock")
    try:
        fd = os.open(path, os.O_RDONLY)  # Another user's file can be locked, but not opened with O_CREAT.
    except FileNotFoundError:
        fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
        with contextlib.suppress(PermissionError):
            os.fchmod(fd, 0o644)  # Other users must be able to read it, whatever the umask.
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        # Closing is not enough to unlock it, if a process that the user's code forked shares the descriptor.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)
