"""For ``record --tune``: tells the tuner what to compile and import while the program is still running.

Each message is a pickle in a file of its own, in a temporary folder that ``scheduler.head_start`` reads.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunefleet.backends import interception, registry
from tunefleet.backends.base import Binary, Build, LaunchReached
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.capture.first_configs import own_configs
from tunefleet.model import Config, Target
from tunefleet.recording import folder
from tunefleet.runtime.hardware import is_capturing_graph
from tunefleet.search_spaces.space import compile_effort
from tunefleet.workers.protocol import CompileNeeded, KernelSeen

_LARGEST_SPACE = 128  # A larger one is searched, so most of it is never compiled.


class _Requested(BaseException):
    """Stops a call at its compile. It is not an ``Exception``, which the library might catch."""

    def __init__(self, build: Build | None) -> None:
        self.build = build


class _StopAtCompile:
    """An ``Observer`` that keeps the thread which made it from compiling or launching, and leaves the others alone."""

    def __init__(self, max_shared_bytes: int | None) -> None:
        self.max_shared_bytes = max_shared_bytes
        self._thread = threading.current_thread()

    @property
    def stop_at_launch(self) -> bool:
        return threading.current_thread() is self._thread

    def compile(self, build: Callable[[], Build | None], here: Callable[[], Any]) -> Any:
        if self.stop_at_launch:
            raise _Requested(build())
        return here()

    def require_accelerator(self, advice: str) -> None: ...

    def refuse_timing(self, reason: str) -> None: ...

    def launched(self, binary: Binary) -> None: ...

    def note(self, message: str) -> None: ...


class Spool:
    """Holds the folder, and a lock so that one thread at a time asks for compiles. A lost message only costs time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    def _send(self, message: KernelSeen | CompileNeeded) -> None:
        with contextlib.suppress(OSError):
            folder.write(self._path / f"{time.time_ns()}-{threading.get_native_id()}.pickle", pickle.dumps(message))

    def announce(self, kernel: str, libraries: Sequence[str]) -> None:
        self._send(KernelSeen(kernel, tuple(libraries)))

    def request_compiles(self, call: KernelCall, target: Target, *, running_now: Config | None) -> None:
        """Asks for all but the config that the program is about to compile itself, which by default is the first."""
        if not call.fails_before_running or is_capturing_graph() or not self._lock.acquire(blocking=False):
            return
        interception.set_observer(_StopAtCompile(target.shared_bytes))
        try:
            with contextlib.suppress(Exception):  # The tuner will report a space that can't be listed.
                configs = list(itertools.islice(own_configs(call, target), _LARGEST_SPACE + 1))
                if len(configs) <= _LARGEST_SPACE:
                    others = (each for each in configs if each != (running_now or configs[0]))
                    self._request_each(call, list(filter(call.can_stop_at_launch, others)))
        finally:
            interception.set_observer(None)
            self._lock.release()

    def _request_each(self, call: KernelCall, configs: Sequence[Config]) -> None:
        """The longest first. If that one needs no compile, the cache is taken to have them all."""
        for index, config in enumerate(sorted(configs, key=compile_effort, reverse=True)):
            if not self._request(call, config) and index == 0:
                return

    def _request(self, call: KernelCall, config: Config) -> bool:
        """Returns False if the config is compiled already."""
        try:
            call.run(config)
        except _Requested as stop:
            if stop.build is not None:
                group_size = registry.BACKENDS[stop.build.backend].group_size
                self._send(CompileNeeded(call.kernel, config, stop.build, group_size=group_size, wanted=False))
        except LaunchReached:
            return False
        except Exception:  # Its trial will report that.
            pass
        else:
            return False
        return True
