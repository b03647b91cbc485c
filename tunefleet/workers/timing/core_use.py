"""Tells how much of a span on the host's clock went to other programs, which had taken this thread's core.

On a busy host that can be most of a sample, and it says nothing about the code that is timed.
"""

from __future__ import annotations

import time
from typing import NamedTuple


class CoreUse(NamedTuple):
    """Running totals for the calling thread, in seconds."""

    waiting_s: float  # ready to run, but with no core
    running_s: float
    other_threads_s: float  # the CPU time of the rest of this process


def _waiting_s() -> float:
    """0 where the system does not count it."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


def core_use() -> CoreUse:
    running_s = time.thread_time()
    other_threads_s = time.process_time() - running_s
    return CoreUse(_waiting_s(), running_s, other_threads_s)


def own_time_s(elapsed_s: float, before: CoreUse, after: CoreUse) -> float:
    """A span without the time lost to other programs. Sleeping, and waiting for the code's own threads, stay in it."""
    other_threads_s = max(0.0, after.other_threads_s - before.other_threads_s)
    lost_s = max(0.0, after.waiting_s - before.waiting_s - other_threads_s)
    # The totals are read just outside the span, so they may have a wait that it does not.
    at_least_s = min(elapsed_s, after.running_s - before.running_s)
    return max(elapsed_s - lost_s, at_least_s)
