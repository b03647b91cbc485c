"""The variables by which ``tunefleet record`` has each of a command's Python processes record itself."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from tunefleet.backends import interception, registry
from tunefleet.backends.base import Launch
from tunefleet.backends.kernel_call import KernelCall

RECORDING = "TUNEFLEET_RECORD"  # the recording's folder
VALUES = "TUNEFLEET_RECORD_VALUES"  # Set, it keeps every tensor's values.
SPOOL = "TUNEFLEET_RECORD_SPOOL"  # the folder through which `record --tune` gets compiles to do
CLOUDPICKLE = "TUNEFLEET_RECORD_CLOUDPICKLE"  # the folder in which `record` itself has that package


class _Loader:
    """Holds the recorder, which is made at the first kernel call, so that a process which makes none pays nothing."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)  # The program may change them.
        self._lock = threading.Lock()

    @functools.cached_property
    def _recorder(self) -> Any:
        """None if this Python lacks what it needs."""
        try:
            _import_cloudpickle(self._variables.get(CLOUDPICKLE, ""))
            from tunefleet.capture.recorder import Recorder
        except ImportError as error:
            print(f"tunefleet: {sys.executable} is not recorded: {error}. The program runs as it is.", file=sys.stderr)
            return None
        variables = self._variables
        return Recorder(variables[RECORDING], with_values=bool(variables.get(VALUES)), spool=variables.get(SPOOL))

    def _load(self) -> Any:
        with self._lock:
            if interception.interceptor is self:
                interception.set_interceptor(self._recorder)
            return self._recorder

    def __call__(self, call: KernelCall) -> Any:
        handler = self._load() or interception.server
        return call.untuned() if handler is None else handler(call)

    def on_launch(self, binary: str, describe: Callable[[KernelCall | None], Launch]) -> None:
        recorder = vars(self).get("_recorder") or self._load()
        if recorder is not None:
            recorder.on_launch(binary, describe)


def _import_cloudpickle(folder: str) -> None:
    """The command may run another Python than tunefleet's, which then lends it that one package."""
    if importlib.util.find_spec("cloudpickle") is None:
        spec = importlib.machinery.PathFinder.find_spec("cloudpickle", [folder])
        if spec is not None and spec.loader is not None:
            sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["cloudpickle"])


def record_if_asked() -> None:
    if os.environ.get(RECORDING):
        if os.environ.get(SPOOL):
            registry.observe()
        registry.route_calls()
        loader = _Loader()
        registry.watch_launches(loader.on_launch)
        interception.set_interceptor(loader)
