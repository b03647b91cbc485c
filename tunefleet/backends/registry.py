"""The compilers that tunefleet knows. To add one, write a ``Backend`` and list it here."""

from __future__ import annotations

import functools
import sys

from tunefleet.backends.base import Backend, LaunchWatcher
from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.tilelang.backend import TileLangBackend
from tunefleet.backends.triton.backend import TritonBackend

_ALL: tuple[Backend, ...] = (TritonBackend(), TileLangBackend())
BACKENDS = {backend.name: backend for backend in _ALL}


def imported() -> list[Backend]:
    """The backends whose compilers this process has imported."""
    return [backend for name, backend in BACKENDS.items() if name in sys.modules]


@functools.cache
def route_calls() -> None:
    """Sends every library's autotuned calls through ``interception.route``. No compiler is imported for this."""
    for name, backend in BACKENDS.items():
        when_imported(name, backend.route_calls)
        backend.route_compiled_calls()


def watch_launches(watcher: LaunchWatcher) -> None:
    for name, backend in BACKENDS.items():
        when_imported(name, functools.partial(backend.watch_launches, watcher))


@functools.cache
def observe() -> None:
    """Has every compiler report to ``interception.observer``. No compiler is imported for this."""
    for name, backend in BACKENDS.items():
        when_imported(name, backend.observe)
