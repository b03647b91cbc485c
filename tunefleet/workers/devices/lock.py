"""One trial at a time on a device, among all the jobs and users of a host."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def device_lock(device_id: str, waiting: Callable[[], None]) -> Iterator[None]:
    """The system frees the lock when its holder dies."""
    # Not TMPDIR, which schedulers set for each job.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    name = re.sub(r"\W", "-", device_id)
    path = os.path.join(os.environ.get("TUNEFLEET_LOCK_DIR", shared), f"tunefleet-{name}.lock")
    try:
        fd = os.open(path, os.O_RDONLY)  # Another user's file can be locked, but not opened with O_CREAT.
    except FileNotFoundError:
        fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
        with contextlib.suppress(PermissionError):
            os.fchmod(fd, 0o644)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A process that the user's code forked may share the descriptor.
        os.close(fd)
