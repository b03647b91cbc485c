"""``tunefleet jobs ID`` and ``tunefleet.cancel``. They need only the store, so they work from any host."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from tunefleet.db import jobs
from tunefleet.db.database import Database
from tunefleet.errors import BadInput

Store = str | os.PathLike[str] | None

_POLL_S = 0.5
_STOP_S = 15.0  # how long `cancel` waits to see the job stop
_LARGEST_ID = 2**31 - 1


def job(id: int, *, store: Store = None) -> jobs.Job:
    """One job. While it runs, its ``message`` is its progress.

    Raises:
        BadInput: the store has no such job.
    """
    with Database(store) as database:
        return _find(database, id)


def watch(id: int, *, store: Store = None) -> Iterator[jobs.Job]:
    """The job as it is now, and again whenever its progress changes. The last is the job once it has ended."""
    with Database(store) as database:
        shown = None
        while True:
            found = _find(database, id)
            if (found.status, found.message) != shown:
                shown = (found.status, found.message)
                yield found
            if found.status not in jobs.UNENDED:
                return
            time.sleep(_POLL_S)


def cancel(id: int, *, store: Store = None) -> jobs.Job:
    """Stops a job, which keeps its results and exits 143. A job that has ended is left as it is.

    Returns:
        The job. Its status is ``cancelled``, or ``cancelling`` if it has not stopped within 15 s.

    Raises:
        BadInput: the store has no such job.
    """
    job(id, store=store)  # Opening a store for writing would create one that is misspelt.
    with Database(store, writing=True) as database:
        database.write(lambda connection: jobs.ask_to_stop(connection, id))
        deadline = time.monotonic() + _STOP_S
        while (found := _find(database, id)).status == "cancelling" and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return found


def _find(database: Database, id: int) -> jobs.Job:
    is_id = type(id) is int and 0 < id <= _LARGEST_ID
    found = database.read(lambda connection: jobs.find(connection, id), None) if is_id else None
    if found is None:
        raise BadInput(f"{database.address} has no job {id!r}. `tunefleet jobs` lists those that it has.")
    return found
