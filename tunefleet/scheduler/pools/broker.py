"""Runs a ``RayPool`` for a job, at the far end of a pipe. ``BrokeredPool`` is the near end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from tunefleet.errors import TunefleetError, Unavailable
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p

if TYPE_CHECKING:
    from tunefleet.scheduler.pools.ray_pool import RayPool

_POLL_S = 0.2
_LONGEST_CLOSE_S = 20.0


@dataclass(frozen=True)
class PoolState:
    """A copy of what the driver may read from a pool."""

    status: e.PoolStatus
    seen: dict[str, p.Hello]
    problems: dict[str, str]
    notes: set[str]
    looks: int  # that the head has answered


def serve(connection: Connection, on_hang_up: threading.Timer | None = None) -> None:
    """Sends lists of events, each with the pool's state if that may have changed, or else one error."""
    with connection, contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        setup, options = connection.recv()
        try:
            from tunefleet.scheduler.pools.ray_pool import RayPool

            with RayPool(setup, options) as pool:
                _relay(pool, connection, on_hang_up)
        except TunefleetError as error:
            connection.send(error)
        except Exception:
            connection.send(Unavailable(f"the job's connection to Ray failed:\n{traceback.format_exc()}"))


def _relay(pool: RayPool, connection: Connection, on_hang_up: threading.Timer | None) -> None:
    has_hung_up = threading.Event()

    def take_calls() -> None:
        with contextlib.suppress(EOFError, OSError):
            while (call := connection.recv()) is not None:
                method, *arguments = call
                pool.call_soon(getattr(pool, method), *arguments)
        pool.call_soon(has_hung_up.set)
        if on_hang_up is not None:
            on_hang_up.start()

    threading.Thread(target=take_calls, daemon=True).start()
    last_told = None
    while not has_hung_up.is_set():
        events = pool.poll(_POLL_S)
        to_tell = (pool.looks, len(pool.seen), len(pool.problems), len(pool.notes))
        state = None
        if to_tell != last_told or not all(isinstance(event, e.Replied) for event in events):
            state = PoolState(pool.status(), pool.seen, pool.problems, pool.notes, pool.looks)
            last_told = to_tell
        if events or state:
            connection.send((events, state))


def main() -> None:
    """As a process of its own. The last argument is the pipe's file descriptor."""
    last_resort = threading.Timer(_LONGEST_CLOSE_S, os._exit, [1])  # Closing needs a head, which may be gone.
    last_resort.daemon = True
    descriptor = int(sys.argv[-1])
    os.set_inheritable(descriptor, False)
    serve(Connection(descriptor), on_hang_up=last_resort)
    os._exit(0)
