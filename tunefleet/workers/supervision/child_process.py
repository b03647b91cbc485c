"""One killable child, seen from outside: send it a task, and hear its replies until it finishes, dies or is late."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from tunefleet.workers.protocol import Finished, Setup, Stage
from tunefleet.workers.supervision.forkserver import ForkServer

# Stages that are not a config's doing get at least this long, however short the timeout.
_PATIENCE_S = {"start": 300.0, "import": 300.0, "inputs": 30.0, "reference": 30.0, "queue": float("inf")}
_POLL_S = 0.2
_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Death:
    stage: Stage
    cause: str
    late: bool = False
    external: bool = False  # something else may have killed it, such as the system when short of memory


@functools.cache
def memory_limit_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            limits.append(int(file.read()))
    return int(min(limits))


class Child:
    def __init__(self, server: ForkServer, setup: Setup, device: int | None, preload: Sequence[str] = ()) -> None:
        self._server, self._setup = server, setup
        self._connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = os.pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._max_bytes = _MEMORY_SHARE * memory_limit_bytes()
        self.alive = True
        self.used = False  # some config has run in it
        try:
            self.pid = server.fork([theirs.fileno(), lifeline, self._log.fileno()], preload)
        except OSError:
            self._release()
            raise
        finally:
            theirs.close()
            os.close(lifeline)
        with contextlib.suppress(OSError):
            self._connection.send((setup, device))

    def run(self, task: Any, hear: Callable[[Any], None], timeouts: int = 1) -> Death | None:
        """After a death, and when the child says that it is needs_restart, nothing of the child is left running."""
        stage, since = Stage("start"), time.monotonic()
        try:
            self._connection.send(task)
            while True:
                if self._connection.poll(_POLL_S):
                    message = self._connection.recv()
                    if isinstance(message, Finished):
                        if message.needs_restart:
                            self.close()
                        return None
                    if isinstance(message, Stage):
                        stage, since = message, time.monotonic()
                    else:
                        hear(message)
                    continue
                timeout_s = max(self._setup.timeout_s, self._setup.compile_timeout_s * (stage.name == "compile"))
                limit_s = max(timeout_s * timeouts, _PATIENCE_S.get(stage.name, 0))
                if time.monotonic() - since > limit_s:
                    self.close()
                    return Death(stage, f"the {stage.name} stage ran past {limit_s:g} s", late=True)
                process = psutil.Process(self.pid)
                if process.status() == psutil.STATUS_ZOMBIE:  # A process that it forked may hold the pipe open.
                    raise EOFError
                if process.memory_info().rss > self._max_bytes:
                    self.close()
                    return Death(stage, "it took nearly all of the host's memory", external=True)
        except (EOFError, OSError, psutil.Error):
            last_words = self._last_words()
            code = self.close()
            cause = f"the process died in the {stage.name} stage ({_ending(code)}){last_words}"
            return Death(stage, cause, external=code in (None, -signal.SIGKILL, -signal.SIGTERM))

    def _last_words(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        lines = os.pread(self._log.fileno(), 4000, max(0, size - 4000)).decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File") and "/tunefleet/workers/" not in line]
        said = [line for line in lines if line.strip() and not line.startswith(("  File", "Extension", "Current"))]
        return "".join(f"\n{line.strip()}" for line in said[-4:] + frames[:2])

    def kill(self) -> None:
        """Safe from any thread."""
        if self.alive:
            # Until it has a group of its own, the child answers to its pid alone.
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    send(self.pid, signal.SIGKILL)

    def close(self) -> int | None:
        if not self.alive:
            return None
        self.kill()
        self.alive = False
        self._release()
        return self._server.reap(self.pid)

    def _release(self) -> None:
        self._connection.close()
        self._log.close()
        os.close(self._lifeline)


def _ending(code: int | None) -> str:
    if code is None:
        return "cause unknown"
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code}"
