"""One killable child, seen from outside: send it a task, and hear its replies until it finishes, dies or is late."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from tunefleet.workers.blame import ChildState, Death
from tunefleet.workers.host_info import memory_limit_bytes
from tunefleet.workers.protocol import Finished, Measure, Queued, Setup, Stage
from tunefleet.workers.supervision.forkserver import ForkServer

# Stages that are not a config's doing get at least this long, however short the timeout.
_LEAST_LIMIT_S = {"start": 300.0, "import": 300.0, "inputs": 30.0, "reference": 30.0, "queue": float("inf")}
_POLL_S = 0.2
_TELL_QUEUE_S = 1.0
_QUEUED = "queued for a device that another job on its host has locked"
_MEMORY_SHARE = 0.8  # of the host's, past which a child is killed
_KEPT_OUTPUT_BYTES = 4000  # the end of what it has printed in its current task
_READ_BYTES = 1 << 20  # no less than a pipe holds


class Child:
    """Holds a child's pid, its pipe, the end of its output and what has run in it. One supervisor owns it."""

    def __init__(self, server: ForkServer, setup: Setup, device: int | None, *, preload: Sequence[str] = ()) -> None:
        self._server = server
        self._setup = setup
        self._connection, childs_end = multiprocessing.Pipe()
        # The child dies when this pipe closes, which it does however this process ends.
        childs_lifeline, self._lifeline = os.pipe()
        self._output_pipe, childs_output = os.pipe()
        os.set_blocking(self._output_pipe, False)
        self._poll = select.poll()  # Making one for each message would take longer than reading the message.
        self._poll.register(self._connection, select.POLLIN)
        self._poll.register(self._output_pipe, select.POLLIN)
        self._output = b""
        self._max_bytes = _MEMORY_SHARE * memory_limit_bytes()
        self.alive = True
        self.state = ChildState.FRESH
        self.passed: tuple[Measure, ...] = ()  # its latest trials that passed, each as a task
        try:
            self.pid = server.fork([childs_end.fileno(), childs_lifeline, childs_output], preload)
        except OSError:
            self._close_files()
            raise
        finally:
            childs_end.close()
            os.close(childs_lifeline)
            os.close(childs_output)
        with contextlib.suppress(OSError):  # If it has died already, `run` will find that out.
            self._connection.send((setup, device))

    def run(self, task: Any, hear: Callable[[Any], None], *, timeouts: int = 1, siblings: int = 0) -> Death | None:
        """Passes the task's replies to ``hear``. Each stage may take ``timeouts`` times the job's timeout.

        ``siblings`` is how many of the worker's other children are waiting on the same device.
        After a death, and when the child asks for a restart, nothing of the child is left running.
        """
        stage = Stage("start")
        stage_began = time.monotonic()
        limits_checked_at = queue_told_at = stage_began
        self._output = b""
        try:
            self._connection.send((task, siblings))
            while True:
                ready = [fd for fd, _ in self._poll.poll(1000 * _POLL_S)]
                if self._output_pipe in ready:
                    self._read_output()
                if self._connection.fileno() not in ready:
                    if time.monotonic() - limits_checked_at >= _POLL_S:
                        limits_checked_at = time.monotonic()
                        if death := self._enforce_limits(stage, limits_checked_at - stage_began, timeouts):
                            return death
                    if stage.name == "queue" and limits_checked_at - max(stage_began, queue_told_at) >= _TELL_QUEUE_S:
                        queue_told_at = limits_checked_at
                        hear(Queued(_QUEUED, waited_s=limits_checked_at - stage_began))
                    continue
                message = self._connection.recv()
                if isinstance(message, Finished):
                    if message.needs_restart:
                        self.close()
                    return None
                if isinstance(message, Stage):
                    stage = message
                    stage_began = time.monotonic()
                else:
                    hear(message)
        except (EOFError, OSError, psutil.Error):
            output = self._last_output()
            code = self.close()
            cause = f"the process died in the {stage.name} stage ({_describe_exit(code)}){output}"
            return Death(stage, cause, external=code in (None, -signal.SIGKILL, -signal.SIGTERM))

    def _enforce_limits(self, stage: Stage, running_s: float, timeouts: int) -> Death | None:
        """Kills a child that is past its deadline or its memory. Raises ``EOFError`` for one that has died."""
        timeout_s = self._setup.timeout_s
        if stage.name == "compile":
            timeout_s = max(timeout_s, self._setup.compile_timeout_s)
        limit_s = max(timeout_s * timeouts, _LEAST_LIMIT_S.get(stage.name, 0))
        if running_s > limit_s:
            self.close()
            return Death(stage, f"the {stage.name} stage ran past {limit_s:g} s", late=True)
        process = psutil.Process(self.pid)
        if process.status() == psutil.STATUS_ZOMBIE:  # The pipe stays open if a process that it forked still has it.
            raise EOFError
        if process.memory_info().rss > self._max_bytes:
            self.close()
            return Death(stage, "it took nearly all of the host's memory", external=True)
        return None

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._output = (self._output + os.read(self._output_pipe, _READ_BYTES))[-_KEPT_OUTPUT_BYTES:]

    def _last_output(self) -> str:
        """The last lines that the child printed, and the innermost of the user's frames in its crash report."""
        self._read_output()
        lines = self._output.decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File") and "/tunefleet/workers/" not in line]
        printed = [line for line in lines if line.strip() and not line.startswith(("  File", "Extension", "Current"))]
        return "".join(f"\n{line.strip()}" for line in printed[-4:] + frames[:2])

    def kill(self) -> None:
        """Safe from any thread."""
        if self.alive:
            # A child that has only just been forked has no process group of its own yet, so its pid is signalled too.
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    send(self.pid, signal.SIGKILL)

    def close(self) -> int | None:
        """Kills it, and returns its exit code if that can be known."""
        if not self.alive:
            return None
        self.kill()
        self.alive = False
        self._close_files()
        return self._server.reap(self.pid)

    def _close_files(self) -> None:
        self._connection.close()
        os.close(self._output_pipe)
        os.close(self._lifeline)


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "cause unknown"
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code}"
