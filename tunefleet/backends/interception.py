"""Who chooses the config when a kernel is called in this process. Only this module changes that.

A call goes to the first of these that is set:

1. the interceptor, which sees every call. The tuner has one for each run, and ``record`` one for the program;
2. the server, which ``tunefleet.use`` sets up to answer from tables;
3. the kernel itself, which runs as it would without tunefleet.

Interceptors nest, and the recorder asks the server for its configs.

The state is process-wide and not thread-local, because torch runs backward passes on other threads. It is kept in
module variables because every served call reads it.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any

from tunefleet.backends.base import Observer
from tunefleet.backends.kernel_call import KernelCall, Wrap
from tunefleet.errors import NoAnswer

Interceptor = Callable[[KernelCall], Any]

interceptor: Interceptor | None = None
server: Any = None  # a runtime.server.Server, which is in a layer above this one
observer: Observer | None = None  # set in a worker's child, and for moments by `record --tune`


class intercepting:
    """Hands every kernel call in a ``with`` block to ``handler``, and then puts back the interceptor that it found.

    With None, nothing is intercepted in the block. This is a class because it runs inside timed spans, where a
    generator would cost several times as much.
    """

    __slots__ = ("_handler", "_outer")

    def __init__(self, handler: Interceptor | None) -> None:
        self._handler = handler

    def __enter__(self) -> None:
        global interceptor
        self._outer = interceptor
        interceptor = self._handler

    def __exit__(self, *exception: object) -> None:
        global interceptor
        interceptor = self._outer


def set_server(new: Any) -> None:
    """Lasts until the next call. None turns serving off."""
    global server
    server = new


def set_interceptor(new: Interceptor | None) -> None:
    """Lasts for the life of the process, outside any ``intercepting`` block."""
    global interceptor
    interceptor = new


def set_observer(new: Observer | None) -> None:
    """Lasts until the next call."""
    global observer
    observer = new


def route(call: KernelCall, wrap: Wrap | None) -> Any:
    """Runs a library's call. ``wrap`` is the kernel's override, if it has one."""
    if interceptor is None and server is None:
        return call.untuned()
    if wrap is not None:
        call = wrap(call)
    if interceptor is not None:
        return interceptor(call)
    return server(call)


def cannot_serve(why: str) -> None:
    """For a call that must run without the table's config. It is an error under ``strict``, and otherwise a warning."""
    if server is not None and server.strict:
        raise NoAnswer(why)
    warnings.warn(f"tunefleet: {why}", stacklevel=1)


def check_version(title: str, version: str, tested: tuple[str, ...]) -> None:
    """Warns that a compiler's internals, which the backends patch, may differ from those that they were tested on."""
    if any(re.match(rf"{re.escape(release)}(?!\d)", version) for release in tested):
        return
    message = f"tunefleet is tested with {title} {tested[0]} to {tested[-1]}, and this is {version}"
    if observer is None:
        warnings.warn(message, stacklevel=1)
    else:
        observer.note(message)
