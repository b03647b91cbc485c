"""One trial at a time on a device, among all the jobs and users of a host."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator

from tunefleet import lock_files


@contextlib.contextmanager
def device_lock(device_id: str, waiting: Callable[[], None]) -> Iterator[None]:
    """Holds a device's lock file, which the system frees if the holder dies. Calls ``waiting`` if it has to wait."""
    # Every job must use the same folder. TMPDIR won't do, because cluster schedulers give each job its own.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    name = re.sub(r"\W", "-", device_id)
    path = os.path.join(os.environ.get("TUNEFLEET_LOCK_DIR", shared), f"tunefleet-{name}.lock")
    with lock_files.holding(path, if_busy=waiting):
        yield
