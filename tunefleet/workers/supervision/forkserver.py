"""Starts children quickly, by forking them from a process that has already imported torch and the compilers.

This is the owner's side. The server's side is ``tasks.fork_loop``.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefleet.backends.registry import BACKENDS
from tunefleet.workers.supervision.strays import Strays

_REAP_S = 10.0
_PACKAGE_PARENT = str(Path(__file__).parents[3])
# That folder goes last on the path, so that the server finds this very code but it hides no other package.
_START = "import sys; sys.path.append(sys.argv[1]); from tunefleet.workers.tasks.fork_loop import serve; serve()"
# The user's code must not see the store's password, and must not be served from a table or recorded while it is tuned.
_SERVING = ("TUNEFLEET_TABLE", "TUNEFLEET_TABLES", "TUNEFLEET_STRICT", "TUNEFLEET_EXACT_ONLY")
_WITHHELD = {"TUNEFLEET_STORE", "TUNEFLEET_RECORD", *_SERVING}.union(
    *(each.withheld_variables for each in BACKENDS.values())
)


class ForkServer:
    """Holds the server's process and its socket. Any thread may use it. A server that has died is replaced."""

    def __init__(self, preload: Sequence[str], verbose: bool, environment: Mapping[str, str] | None = None) -> None:
        self._preload = list(preload)
        self._verbose = verbose
        self._environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        # Importing TileLang asks torch whether there is a GPU. This makes torch ask NVML instead of starting CUDA,
        # which can't be used in the children of a process that has started it.
        self._environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        self._environment.update(environment or {})
        self._strays = Strays()
        self._environment.update(self._strays.mark)
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._socket, servers_end = socket.socketpair()
        # The server dies when this pipe closes, which it does however this process ends.
        servers_lifeline, self._lifeline = os.pipe()
        arguments = [_PACKAGE_PARENT, str(servers_end.fileno()), str(servers_lifeline), *self._preload]
        output = 2 if self._verbose else subprocess.DEVNULL
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *arguments],
            pass_fds=(servers_end.fileno(), servers_lifeline),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=self._environment,
            start_new_session=True,
        )
        servers_end.close()
        os.close(servers_lifeline)

    def _ask(self, request: dict[str, Any], fds: Sequence[int] = ()) -> Any:
        socket.send_fds(self._socket, [json.dumps(request).encode()], fds)
        answer = self._socket.recv(4096)
        if not answer:
            raise ConnectionError("the fork server died: run again with --verbose to see why")
        return json.loads(answer)

    def fork(self, fds: Sequence[int], preload: Sequence[str] = ()) -> int:
        """Starts a child on a connection, a lifeline and a log. Returns its pid, which is its process group too."""
        with self._lock:
            try:
                return int(self._ask({"fork": list(preload)}, fds))
            except OSError:
                if self._closed:
                    raise
                self._stop()
                self._start()
                return int(self._ask({"fork": list(preload)}, fds))

    def reap(self, pid: int) -> int | None:
        """A killed child's exit code, negative for a signal. None if that can't be known."""
        deadline = time.monotonic() + _REAP_S
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                with self._lock:
                    answer = self._ask({"reap": pid})
                if answer != "running":
                    return None if answer is None else int(answer)
                time.sleep(0.005)
        return None

    def _stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._socket.close()
        os.close(self._lifeline)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._stop()
            self._strays.kill()
