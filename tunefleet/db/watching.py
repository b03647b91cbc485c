"""Ends the wait for a PostgreSQL server that has gone silent, and lets a slow query on a live one run.

A frozen server closes no socket and its kernel answers keepalives, so only a second connection can tell the two apart.
After some silence, a *probe* asks the server whether it is still working on the transaction.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

from tunefleet.db.outage import Outage

Result = TypeVar("Result")

_TICK_S = 0.1
_PROBE_AFTER_S = 5.0
_ANSWER_TIMEOUT_S = 10.0  # for a probe, and for a store that has never answered
_CANCEL_TIMEOUT_S = 0.5
_NO_FREE_CONNECTION = re.compile(r"too many (clients|connections)|slots are reserved|no more connections")
_SILENT = "the server is silent"
_STATE = "SELECT state FROM pg_stat_activity WHERE pid = %(pid)s AND pid <> pg_backend_pid()"
_TERMINATE = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = %(pid)s AND xact_start = %(began_at)s"

# Called at each tick of a silence, with the time at which the server was last heard. It raises to end the wait.
_on_silence: contextvars.ContextVar[Callable[[float], None]] = contextvars.ContextVar("on_silence")
_watch: contextvars.ContextVar[Watch] = contextvars.ContextVar("watch")


class _Unanswered(psycopg.OperationalError):
    """The wait was ended from this side."""


class _Verdict(enum.Enum):
    """What a probe has found."""

    WORKING = enum.auto()
    DROPPED = enum.auto()  # The store answers, and is not working on the transaction: its connection leads nowhere.
    NO_ANSWER = enum.auto()


class _Connection(psycopg.Connection[Any]):
    """psycopg does all of a connection's I/O in ``wait``, where this one can give up."""

    def wait(self, gen: PQGen[Result], *args: Any, **kwargs: Any) -> Result:
        try:
            return psycopg.waiting.wait(_reporting_silence(gen), self.pgconn.socket, interval=_TICK_S)
        except _Unanswered:
            self.close()
            raise
        except (KeyboardInterrupt, SystemExit):
            # psycopg itself would wait ten seconds for a frozen server to confirm that it has cancelled the query.
            if psycopg.capabilities.has_cancel_safe():
                with contextlib.suppress(psycopg.Error):
                    self.cancel_safe(timeout=_CANCEL_TIMEOUT_S)
            self.close()
            raise


def _reporting_silence(operation: PQGen[Result]) -> PQGen[Result]:
    """An operation yields what it waits for, and is sent what the socket is ready for: nothing, after a silent tick."""
    heard_at = time.monotonic()
    try:
        awaited = next(operation)
        while True:
            ready = yield awaited
            if ready:
                heard_at = time.monotonic()
            elif on_silence := _on_silence.get(None):
                on_silence(heard_at)
            awaited = operation.send(ready)
    except StopIteration as end:
        return end.value


def connect(parameters: Mapping[str, Any]) -> psycopg.Connection[Any]:
    """A new connection, under the current watch if there is one."""
    watch = _watch.get(None)
    return _connect(parameters) if watch is None else watch.connect()


def _connect(parameters: Mapping[str, Any]) -> _Connection:
    connection = _Connection.connect(**parameters)
    # A pooler may run each transaction in another session, where a prepared statement is missing or is another's.
    connection.prepare_threshold = None
    return connection


class Watch:
    """Holds one transaction's probe. Its owner sets ``transaction`` once the server has begun it."""

    def __init__(self, parameters: Mapping[str, Any], outage: Outage) -> None:
        self.transaction: Mapping[str, Any] | None = None  # its backend's `pid`, and `began_at`
        self._parameters = parameters
        self._outage = outage
        self._probe: Future[_Verdict] | None = None
        self._probed_at = 0.0
        self._seen_working_at = 0.0

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Watches what this thread does on any connection."""
        watch_before, on_silence_before = _watch.set(self), _on_silence.set(self._check)
        try:
            yield
        finally:
            _watch.reset(watch_before)
            _on_silence.reset(on_silence_before)

    def connect(self) -> _Connection:
        """Connects in another thread, since the patience may run out before the timeouts of several hosts do."""
        started = time.monotonic()
        attempt = _in_background(lambda: _connect(self._parameters))
        try:
            while not wait([attempt], _TICK_S).done:
                waited_s = max(time.monotonic() - started, self._outage.lasted_s)
                if 0 < self._outage.patience_s() <= waited_s:
                    raise _Unanswered(_SILENT)
            return attempt.result()
        except BaseException:
            self._outage.begin(started)
            attempt.add_done_callback(_close_unwanted)
            raise

    def _check(self, heard_at: float) -> None:
        if self._probed_at < heard_at:
            self._probe = None  # It is about an earlier silence.
        verdict = None
        if self._probe is not None and self._probe.done():
            verdict = self._probe.result()
            self._probe = None
        now = time.monotonic()
        if verdict is _Verdict.WORKING:
            self._seen_working_at = now
        silent_since = max(heard_at, self._seen_working_at)
        waited_s = now - silent_since
        if self.transaction is None:  # The server has done nothing for this attempt, so the earlier ones count too.
            waited_s = max(waited_s, self._outage.lasted_s)
        patience_s = self._outage.patience_s() or _ANSWER_TIMEOUT_S
        if verdict is _Verdict.DROPPED or waited_s >= patience_s:
            self._outage.begin(silent_since)
            raise _Unanswered(_SILENT)
        if verdict is _Verdict.NO_ANSWER:
            self._outage.report(_SILENT, waited_s)
        if self._probe is not None:
            self._outage.report(_SILENT, now - self._probed_at)
        elif now - max(silent_since, self._probed_at) >= min(_PROBE_AFTER_S, patience_s / 2):
            transaction = self.transaction
            self._probe = _in_background(lambda: _probe(self._parameters, transaction))
            self._probed_at = now


def _probe(parameters: Mapping[str, Any], transaction: Mapping[str, Any] | None) -> _Verdict:
    def time_out(heard_at: float) -> None:
        if time.monotonic() - heard_at > _ANSWER_TIMEOUT_S:
            raise _Unanswered(_SILENT)

    _on_silence.set(time_out)
    try:
        with contextlib.closing(_connect({**parameters, "autocommit": True})) as connection:
            found = connection.execute(_STATE, transaction or {"pid": None}).fetchone()
            if found is not None and not (found[0] or "").startswith("idle"):
                return _Verdict.WORKING
            if found is not None:
                with contextlib.suppress(psycopg.Error):  # The next attempt would wait for the locks of this one.
                    connection.execute(_TERMINATE, transaction)
            return _Verdict.DROPPED
    except psycopg.Error as error:
        is_full = transaction is not None and _NO_FREE_CONNECTION.search(str(error))
        return _Verdict.WORKING if is_full else _Verdict.NO_ANSWER


def _in_background(work: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's threads, this one does not hold up the program's exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _close_unwanted(attempt: Future[_Connection]) -> None:
    if attempt.exception() is None:
        attempt.result().close()
