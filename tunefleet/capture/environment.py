"""The variables by which ``tunefleet record`` has each of a command's Python processes record itself."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from tunefleet.backends import interception, registry
from tunefleet.backends.kernel_call import KernelCall

RECORDING = "TUNEFLEET_RECORD"  # the recording's folder
VALUES = "TUNEFLEET_RECORD_VALUES"  # Set, it keeps every tensor's values.
SPOOL = "TUNEFLEET_RECORD_SPOOL"  # the folder through which `record --tune` gets compiles to do


def record_if_asked() -> None:
    """The recorder loads at the first kernel call, so a process that makes none pays nothing for it."""
    recording = os.environ.get(RECORDING)
    if not recording:
        return
    with_values, spool = bool(os.environ.get(VALUES)), os.environ.get(SPOOL)
    lock = threading.Lock()

    @functools.cache
    def recorder() -> interception.Interceptor:
        from tunefleet.capture.recorder import Recorder

        return Recorder(recording, with_values=with_values, spool=spool)

    def first_call(call: KernelCall) -> Any:
        with lock:
            interception.set_interceptor(recorder())
        return recorder()(call)

    if spool:
        registry.observe()
    registry.route_calls()
    interception.set_interceptor(first_call)
