"""Notices a thread that a config has left running, which would slow whatever is timed next."""

from __future__ import annotations

import os
import time

_LOOK_S = 0.03  # Long enough for a few ticks of the clock by which threads are charged.
_BUSY_SHARE = 0.1  # of one core
_LOOKS = 10  # The threads of OpenMP and BLAS spin for up to 0.2 s after their work, and then sleep.
_CPU_WORTH_A_LOOK_S = 0.02


def _thread_ids() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _other_threads_cpu_s() -> float:
    return time.process_time() - time.thread_time()


def _others_are_busy() -> bool:
    before_s = _other_threads_cpu_s()
    time.sleep(_LOOK_S)
    return _other_threads_cpu_s() - before_s > _BUSY_SHARE * _LOOK_S


class BackgroundWatch:
    """Holds this process's threads, and the CPU time of all but the calling one, as they were at its last call."""

    def __init__(self) -> None:
        self._threads = _thread_ids()
        self._cpu_s = _other_threads_cpu_s()
        self._at = time.monotonic()
        self._always_busy = False

    def accept_present_threads(self) -> None:
        """A thread that the workload's own set-up keeps busy is no config's doing, and hides any that is."""
        self._always_busy = self._always_busy or self.left_running()

    def left_running(self) -> bool:
        """Whether other threads stay busy. It waits to see only if one is new, or they have just been at work."""
        threads = _thread_ids()
        worked_s = _other_threads_cpu_s() - self._cpu_s
        have_worked = worked_s > max(_CPU_WORTH_A_LOOK_S, _BUSY_SHARE * (time.monotonic() - self._at))
        worth_a_look = not self._always_busy and (have_worked or not threads <= self._threads)
        busy = worth_a_look and all(_others_are_busy() for _ in range(_LOOKS))
        self._threads = threads
        self._cpu_s = _other_threads_cpu_s()
        self._at = time.monotonic()
        return busy
