"""A process that has the heavy imports loaded, has not touched a device, and forks children on request."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import tunefleet
from tunefleet.backends import hooks

_REAP_S = 10.0
# The package's folder goes last, so that the server runs this very code without letting it shadow anything.
_START = "import sys; sys.path.append(sys.argv[1]); from tunefleet.workers.supervision.forkserver import serve; serve()"


def guard(lifeline: int) -> None:
    """Kills this process's group once the other end of the pipe closes, which it does however its holder dies.

    A separate process watches, because this one may hang while holding the GIL.
    """
    subprocess.Popen(["sh", "-c", "trap '' INT TERM; read _; kill -9 0"], stdin=lifeline, stdout=subprocess.DEVNULL)
    os.close(lifeline)


class ForkServer:
    """The owner's handle. Safe under threads. A server that has died is replaced."""

    def __init__(self, preload: Sequence[str], verbose: bool, environment: Mapping[str, str] | None = None) -> None:
        self._preload, self._verbose = list(preload), verbose
        self._environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        # Importing TileLang asks torch whether there is a GPU. Asked through NVML, that leaves CUDA fit to fork.
        self._environment.update({"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **(environment or {})})
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        home = os.path.dirname(os.path.dirname(tunefleet.__file__))
        output = 2 if self._verbose else subprocess.DEVNULL
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, home, str(theirs.fileno()), str(lifeline), *self._preload],
            pass_fds=(theirs.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=self._environment,
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)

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
            raise TimeoutError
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


# The user's code has no business with the store's password, and the interpreter's times mean nothing.
_WITHHELD = ("TUNEFLEET_STORE", "TUNEFLEET_TABLE", "TRITON_INTERPRET", "TRITON_COMPILE_ONLY")


def _load(names: Sequence[str]) -> None:
    """A library that fails to load here fails again in the child, which can say so."""
    helpers = []
    for name in sorted(names, key=lambda name: name != "triton"):
        if name in sys.modules:
            continue
        with contextlib.suppress(Exception):
            importlib.import_module(name)
            if name in hooks.COMPILERS:
                helpers.append(threading.Thread(target=hooks.backend(name).warm_up))
                helpers[-1].start()
    for helper in helpers:
        helper.join()
    gc.freeze()


def serve() -> None:
    control, lifeline, preload = socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]), sys.argv[4:]
    del sys.argv[1:]
    guard(lifeline)
    gc.disable()  # Collecting during the imports frees nothing and takes a fifth of their time.
    _load(preload)
    from tunefleet.workers.tasks import main

    while True:
        message, fds, _, _ = socket.recv_fds(control, 4096, 3)
        if not message:
            os._exit(0)
        request = json.loads(message)
        answer: Any = None
        if "fork" in request:
            _load(request["fork"])
            answer = os.fork()
            if answer == 0:
                try:
                    control.close()
                    os.setsid()
                    gc.enable()
                    guard(fds[1])
                    main.main(connection=fds[0], log=fds[2])
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            for fd in fds:
                os.close(fd)
        else:
            with contextlib.suppress(ChildProcessError):
                pid, status = os.waitpid(request["reap"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if pid else "running"
        control.sendall(json.dumps(answer).encode())
