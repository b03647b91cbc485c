"""The fork server's own process: it loads the heavy imports, never touches a device, and forks children on request.

``supervision.forkserver`` starts it, and is the other end of its socket.
"""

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
import traceback
from collections.abc import Sequence
from typing import NoReturn

from tunefleet.backends.registry import BACKENDS
from tunefleet.workers import host_info
from tunefleet.workers.devices import counting
from tunefleet.workers.tasks import bytecode


def _die_with_owner(lifeline: int) -> None:
    """Kills this process's group once the other end of the pipe closes, which it does however its holder dies.

    A separate process watches the pipe, because this one may hang while holding the GIL.
    """
    subprocess.Popen(["sh", "-c", "trap '' INT TERM; read _; kill -9 0"], stdin=lifeline, stdout=subprocess.DEVNULL)
    os.close(lifeline)


def _import_each(names: Sequence[str]) -> list[threading.Thread]:
    """Returns the threads in which the compilers among them warm up.

    Errors are ignored: a library that fails to load here fails again in the child, which can report it.
    """
    warm_ups = []
    for name in names:
        if name in sys.modules:
            continue
        with contextlib.suppress(Exception):
            importlib.import_module(name)
            if name in BACKENDS:
                warm_ups.append(threading.Thread(target=BACKENDS[name].warm_up))
                warm_ups[-1].start()
    return warm_ups


def _preload(names: Sequence[str]) -> None:
    first = [name for name in names if name in BACKENDS and BACKENDS[name].import_first]
    warm_ups = _import_each(first)
    if "torch" in names:
        _import_each(["torch"])
    with counting.without_starting_the_driver():  # A library may ask torch for the GPUs while it is imported.
        warm_ups += _import_each(names)
        for thread in warm_ups:
            thread.join()
    gc.freeze()  # Children then never write to these objects' pages, which they share with this process.


def _become_child(fds: Sequence[int]) -> NoReturn:
    from tunefleet.workers.tasks.main import main

    connection, lifeline, log = fds
    try:
        os.setsid()
        gc.enable()
        _die_with_owner(lifeline)
        main(connection, log)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _exit_code(pid: int) -> int | str | None:
    """``"running"`` for a child that has not ended, and None for one that is not this process's."""
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:
        return None
    return os.waitstatus_to_exitcode(status) if ended else "running"


def serve() -> None:
    """The arguments are the package's folder, the control socket, the lifeline, and the modules to preload."""
    _, control_fd, lifeline, *preload = sys.argv[1:]
    del sys.argv[1:]  # A workload's file may parse its arguments on import.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # `record` blocks the signals that it passes on.
    control = socket.socket(fileno=int(control_fd))
    os.register_at_fork(after_in_child=control.close)  # The owner must see it close when this process dies.
    _die_with_owner(int(lifeline))
    gc.disable()  # Collecting during the imports frees nothing and takes a fifth of their time.
    bytecode.share(preload, spare_cores=host_info.usable_cores() - 1)
    _preload(preload)
    importlib.import_module("tunefleet.workers.tasks.main")  # here, so that no child has to

    while True:
        message, fds, _, _ = socket.recv_fds(control, 4096, 3)
        if not message:
            os._exit(0)
        request = json.loads(message)
        answer: int | str | None
        if "fork" in request:
            _preload(request["fork"])
            answer = os.fork()
            if answer == 0:
                _become_child(fds)
            for fd in fds:
                os.close(fd)
        else:
            answer = _exit_code(request["reap"])
        control.sendall(json.dumps(answer).encode())
