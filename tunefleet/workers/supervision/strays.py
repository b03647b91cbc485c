"""Ends the processes that a workload has started in sessions of their own, where its child's death does not reach."""

from __future__ import annotations

import contextlib
import subprocess
import uuid

_VARIABLE = "TUNEFLEET_WORKER"
_KILL_S = 2.0
# It goes into the background, because Ray kills the children of an actor that it ends. Then it waits for its input to
# close, and kills whatever has the mark in its environment. It goes round again for what those were just starting.
_SCRIPT = r"""
exec 3<&0
(
  trap '' HUP INT TERM
  read _ <&3
  for round in 1 2 3 4 5; do
    found=$(grep -lsxzF "$1" /proc/[0-9]*/environ | cut -d/ -f3)
    [ -n "$found" ] || break
    kill -9 $found
  done
) &
"""


class Strays:
    """Holds a watching shell. It kills the processes that carry ``mark`` when this process ends, however that is."""

    def __init__(self) -> None:
        self.mark = {_VARIABLE: uuid.uuid4().hex}
        self._shell = subprocess.Popen(
            ["sh", "-c", _SCRIPT, "sh", f"{_VARIABLE}={self.mark[_VARIABLE]}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._shell.wait()  # Its background part stays, and holds both pipes.

    def kill(self) -> None:
        """Returns once they are gone, unless a fork of this process keeps the shell's input open."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._shell.communicate(timeout=_KILL_S)
