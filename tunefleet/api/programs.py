"""Starts the user's command so that tunefleet is loaded in each of its Python processes."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn, Self

from tunefleet.errors import BadInput

_STARTUP_FOLDER = str(Path(__file__).parents[1] / "startup")
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_ENDING = (signal.SIGTERM, signal.SIGHUP)
_WITNESS_WAIT_S = 0.1
_PR_SET_PDEATHSIG = 1
_SIGNAL_EXIT_BASE = 128


def environment(variables: Mapping[str, str | None]) -> dict[str, str]:
    """This process's own, with these set or removed, and the folder from which Python will load tunefleet."""
    path = os.pathsep.join(filter(None, [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, **variables, "PYTHONPATH": path}
    return {name: value for name, value in merged.items() if value is not None}


def serving(tables: Sequence[str], *, strict: bool = False, exact_only: bool = False) -> dict[str, str | None]:
    """The variables that serve these tables. They are read now, so that a bad one stops nothing half-way."""
    from tunefleet.production import use

    if not tables:
        return {}
    use(*tables)
    use(None)
    sources = [table if "://" in table else os.path.abspath(os.path.expanduser(table)) for table in tables]
    return {
        "TUNEFLEET_TABLE": sources[0] if len(sources) == 1 else None,
        "TUNEFLEET_TABLES": json.dumps(sources) if len(sources) > 1 else None,
        **({"TUNEFLEET_STRICT": "1"} if strict else {}),
        **({"TUNEFLEET_EXACT_ONLY": "1"} if exact_only else {}),
    }


def _cannot_start(command: Sequence[str], error: OSError) -> BadInput:
    hint = f": write `python {command[0]}`" if command[0].endswith(".py") else ""
    return BadInput(f"can't run {command[0]}: {error.strerror}{hint}")


def become(command: Sequence[str], variables: Mapping[str, str | None]) -> NoReturn:
    """Replaces this process, so the command has its id, its streams and its signals."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a new program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment(variables))
    except OSError as error:
        raise _cannot_start(command, error) from None


class Program:
    """Holds the command's process. Within its ``with`` block, it is passed the signals that this process gets.

    A signal that is sent to the whole process group, as Ctrl-C is, has reached the command already, and a second one
    could cut its clean-up short. An idle process in the same group, the witness, shows which signals those are.
    """

    def __init__(self, command: Sequence[str], variables: Mapping[str, str | None]) -> None:
        self._command = command
        self._variables = variables
        self.was_told_to_end = False  # This process has been sent SIGTERM or SIGHUP.

    def __enter__(self) -> Self:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
        self._witness = _start_witness()
        prctl = ctypes.CDLL(None).prctl

        def in_child() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # That one can't be caught and passed on.
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        try:
            self._process = subprocess.Popen(
                self._command, env=environment(self._variables), close_fds=False, preexec_fn=in_child
            )
        except OSError as error:
            self.__exit__()
            raise _cannot_start(self._command, error) from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._witness.communicate()
        while caught := signal.sigtimedwait(_PASSED_ON, 0):  # These were meant for the command.
            self.was_told_to_end |= caught.si_signo in _ENDING
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait(self, timeout_s: float) -> int | None:
        """Its exit code, which is negative for a signal. None if it is still running."""
        caught = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, timeout_s)
        if caught is not None and caught.si_signo in _PASSED_ON:
            self.was_told_to_end |= caught.si_signo in _ENDING
            if not self._witness_has_had(caught.si_signo):
                self._process.send_signal(caught.si_signo)
        return self._process.poll()

    def _witness_has_had(self, number: int) -> bool:
        try:
            code = self._witness.wait(_WITNESS_WAIT_S)
        except subprocess.TimeoutExpired:
            return False
        self._witness.communicate()
        self._witness = _start_witness()
        return code == -number


def _start_witness() -> subprocess.Popen[bytes]:
    """It dies of any of the signals, and ends when this process closes its input."""

    def in_child() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    quiet = subprocess.DEVNULL
    return subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, preexec_fn=in_child)


def exit_as(code: int) -> NoReturn:
    """Ends this process as the command ended: with its exit code, or by its signal."""
    if code < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump of this process would replace the command's.
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code if code >= 0 else _SIGNAL_EXIT_BASE - code)
