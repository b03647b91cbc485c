"""The driver's end of a Ray pool, which runs in a broker.

Ray ends a process that has lost the cluster's head, with no exception and no clean-up. So the broker is a process of
its own, and the job lives to report the loss. A program that has joined a cluster already gets a thread instead, so
that its own connection is used.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import queue
import subprocess
import sys
import threading
import time
from typing import Any

from tunefleet.errors import TunefleetError, Unavailable
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools import broker, ray_connection
from tunefleet.scheduler.pools.base import Needs, Pool
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p

HEAD_SILENCE_S = 30.0  # A head that has not answered for this long is lost. Ray would end a caller's process at 60 s.
_FIRST_ANSWER_S = 180.0
_CLOSE_S = 20.0
_LONGEST_STEP_S = 1.0  # A longer gap between two polls was this process's own doing.
# The broker finds modules where this process does, and so do the workers to which Ray passes its path.
_START = "import sys; sys.path[:] = sys.argv[1:-1]; from tunefleet.scheduler.pools.broker import main; main()"


class BrokeredPool(Pool):
    """Passes the driver's calls to the broker, and holds a copy of its pool's state as of the last poll."""

    elastic = True

    def __init__(self, setup: p.Setup, options: Options) -> None:
        super().__init__(options)
        assert options.ray is not None
        self._status = e.PoolStatus(settled=False)
        self._needs: Needs | None = None
        self._looks = 0
        self._silent_s = 0.0
        self._polled_at = time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_lost = False
        is_connected = ray_connection.is_connected()
        if not is_connected:
            ray_connection.check_reachable(options.ray)
        self._connection, brokers_end = multiprocessing.Pipe()
        if is_connected:
            threading.Thread(target=broker.serve, args=(brokers_end,), daemon=True).start()
        else:
            with brokers_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, *sys.path, str(brokers_end.fileno())],
                    pass_fds=[brokers_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2 if options.verbose else subprocess.DEVNULL,
                    stderr=2 if options.verbose else subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the job, which ends the broker in its own time.
                )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._send((setup, options))

    def _read(self) -> None:
        """A thread, so that the broker is never held up by a driver that waits for its store."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._messages.put(self._connection.recv())
        self._messages.put(self._lost("the connection has ended"))

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # The next poll reports it.
            self._connection.send(message)

    def _lost(self, how: str) -> Unavailable:
        return Unavailable(
            f"lost the Ray cluster at {self._options.ray}: {how}. "
            "The results so far are in the store, and running the job again resumes it."
        )

    @property
    def settled(self) -> bool:
        return self._status.settled

    def status(self) -> e.PoolStatus:
        return self._status

    def poll(self, timeout_s: float) -> list[e.Event]:
        events: list[e.Event] = []
        with contextlib.suppress(queue.Empty):
            message = self._messages.get(timeout=timeout_s)
            while not isinstance(message, TunefleetError):
                events += self._take(*message)
                message = self._messages.get_nowait()
            if not events:
                raise message
            self._messages.put(message)  # The results that came before it are stored first.
        now = time.monotonic()
        self._silent_s += min(now - self._polled_at, _LONGEST_STEP_S)
        self._polled_at = now
        if self._silent_s > (HEAD_SILENCE_S if self._looks else _FIRST_ANSWER_S) and not events:
            self._is_lost = True
            raise self._lost(f"its head has not answered for {self._silent_s:.0f} s")
        return events

    def _take(self, events: list[e.Event], state: broker.PoolState | None) -> list[e.Event]:
        if state is not None:
            self._status, self.seen, self.problems, self.notes = state.status, state.seen, state.problems, state.notes
            if state.looks > self._looks:
                self._looks, self._silent_s = state.looks, 0.0
        return events

    def want(self, needs: Needs) -> None:
        if needs != self._needs:  # Repeats would fill the pipe while the broker is connecting, and block the job.
            self._needs = needs
            self._send(("want", needs))

    def send(self, worker: str, number: int, task: p.Task) -> None:
        self._send(("send", worker, number, task))

    def cancel(self, worker: str, number: int) -> None:
        self._send(("cancel", worker, number))

    def retire(self, worker: str, reason: str) -> None:
        self.problems[worker] = reason
        self._send(("retire", worker, reason))

    def release(self, worker: str) -> None:
        self._send(("release", worker))

    def close(self) -> None:
        self._send(None)
        self._reader.join(0 if self._is_lost else _CLOSE_S)
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._reader.join(_LONGEST_STEP_S)
        if not self._reader.is_alive():
            self._connection.close()
