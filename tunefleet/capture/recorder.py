"""The interceptor of a program that is being recorded. It chooses each call's config, counts the call, and runs it."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.backends import interception
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.capture.first_configs import own_configs, run_first_that_works
from tunefleet.capture.shapes import ShapeName, token_of
from tunefleet.capture.spool import Spool
from tunefleet.capture.writer import Entry, Writer
from tunefleet.errors import NoAnswer
from tunefleet.model import Config, Key, Target
from tunefleet.runtime import hardware
from tunefleet.runtime.keys import first_device, make_key

_MAX_REMEMBERED = 200_000  # tokens
_MAX_WRAPPERS = 10_000  # copies
_NEVER_LAUNCHED = "the kernel that its factory returned was never called"


@dataclass(slots=True)
class _Known:
    """What the recorder does with the calls that have one token. It is filled in at the first of them."""

    owner: Any  # kept, so that its id is not reused
    key: Key
    server: Any  # under which the config was chosen
    match: str | None = None  # how the server's table answered; None if there is no table
    miss: str | None = None  # the name to count in the server's log of misses
    served: Config | None = None
    refuses_default: bool = False  # The table knows that the default fails.
    run: Callable[[KernelCall], Any] = lambda call: call.untuned()
    entry: Entry | None = None  # None for a factory, where it is the launches that count
    launches: dict[Hashable, Entry] = field(default_factory=dict)  # a factory's, by the token of each launch


class Recorder:
    """Holds the config and the counter of each shape that the process has called. Any thread may call it."""

    def __init__(self, recording: str, *, with_values: bool, spool: str | None) -> None:
        self._recording = Path(recording)
        self._with_values = with_values
        self._spool = None if spool is None else Spool(Path(spool))
        self._worked: dict[tuple[int, Key], Config] = {}  # the first config that did, by the owner's id and the key
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)  # A child has its own counts.

    def _start_afresh(self) -> None:
        self._writer = Writer(self._recording, with_values=self._with_values, spool=self._spool)
        self._known: dict[Hashable, _Known] = {}
        self._wrappers: dict[Hashable, tuple[Any, Any, _Known | None]] = {}  # each with its copy, and its inner call
        self._thread = threading.local()  # `.latest` is of the last call that the thread has made

    def __call__(self, call: KernelCall) -> Any:
        # A step of a model may be bound by the host's time, so a known call takes the shortest way.
        try:
            values = call.key_values()
            marks = token_of(call.args, call.kwargs, exact=values is None, launch_grid=call.launch_grid)
            token: Hashable = (id(call.owner), values, marks)
            known = self._known.get(token)
        except Exception:  # Something in the key can't be hashed, or no key can be made.
            token = known = None
        if known is None or known.server is not interception.server:
            return self._run_new(call, token)
        if known.miss is not None:
            known.server.misses.count(known.miss)
        self._thread.latest = known
        entry = known.entry
        if entry is None:
            return self._watched(call, known, known.run(call))
        if entry.count():
            with self._writer.sampling(entry, call):
                return known.run(call)
        return known.run(call)

    def _run_new(self, call: KernelCall, token: Hashable) -> Any:
        try:
            arguments, fields = call.key_parts()
            name = ShapeName.of(make_key(arguments, fields), arguments)
            target = hardware.target_of(first_device(arguments) or hardware.current_accelerator())
        except Exception as error:
            self._writer.count_keyless(call, error)
            return call.untuned()
        known = _Known(call.owner, name.key, interception.server)
        _ask_server(call, known)
        if self._writer.is_sampling():  # A library has put its kernels behind the torch operators that a sample uses.
            return self._run_first(call, known, target)

        entry = self._writer.entry(call, name, match=known.match)
        if self._spool is not None and entry.is_wanted():
            self._spool.request_compiles(call, target, running_now=known.served)
        if call.returns_kernel:
            self._writer.excuse(entry, _NEVER_LAUNCHED)
            result = self._watched(call, known, self._run_first(call, known, target))
        else:
            known.entry = entry
            entry.count()
            with self._writer.sampling(entry, call):
                result = self._run_first(call, known, target)
        if token is not None and len(self._known) < _MAX_REMEMBERED:
            self._known[token] = known
        self._thread.latest = known
        return result

    def run_wrapper(
        self,
        wrapper: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        launch: Callable[..., Any],
        unused_copy: Callable[[], Any],
    ) -> Any:
        """Runs a library's wrapper that may keep its autotuner's binary, and so hide later calls from the recorder.

        Each kind of call gets its own copy of the wrapper, whose later calls are counted as its first one was.
        """
        try:
            token: Hashable = (id(wrapper), token_of(args, kwargs, exact=True, launch_grid=kwargs.get("grid")))
            _, copy, known = self._wrappers.get(token) or (None, None, None)
        except Exception:
            return launch(unused_copy(), *args, **kwargs)
        self._thread.latest = None
        if known is None or known.entry is None or known.server is not interception.server or known.entry.is_due():
            copy = unused_copy()
            result = launch(copy, *args, **kwargs)
            if len(self._wrappers) < _MAX_WRAPPERS or token in self._wrappers:
                self._wrappers[token] = (wrapper, copy, self._thread.latest)
            return result
        result = launch(copy, *args, **kwargs)
        if self._thread.latest is None:
            known.entry.count()
            if known.miss is not None:
                known.server.misses.count(known.miss)
        return result

    def _run_first(self, call: KernelCall, known: _Known, target: Target) -> Any:
        """Runs the table's config, or else the first that works, and notes which that was."""
        config = known.served
        if config is not None:
            result = call.run(config)
        else:
            worked = self._worked.get((id(call.owner), known.key))
            configs = itertools.chain([] if worked is None else [worked], own_configs(call, target))
            allowed = (each for each in configs if not (known.refuses_default and each == call.default()))
            config, result = run_first_that_works(call, allowed)
            if config is not None and len(self._worked) < _MAX_REMEMBERED:
                self._worked[id(call.owner), known.key] = config
        if config is not None:
            known.run = call.runner(config)
        return result

    def _watched(self, factory_call: KernelCall, known: _Known, kernel: Any) -> Any:
        return factory_call.watching_launches(kernel, functools.partial(self._launch, factory_call, known))

    def _launch(self, call: KernelCall, known: _Known, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a kernel that a factory has returned."""
        token = (self._writer, token_of(args, kwargs, exact=False))  # The kernel may have been made before a fork.
        entry = known.launches.get(token)
        if entry is None:
            named: Mapping[str, Any] = {**{f"launch_{index}": value for index, value in enumerate(args)}, **kwargs}
            entry = known.launches[token] = self._writer.entry(call, ShapeName.of(known.key, named), match=known.match)
        if entry.count():
            with self._writer.sampling(entry, call, launch=(args, kwargs)):
                return kernel(*args, **kwargs)
        return kernel(*args, **kwargs)


def _ask_server(call: KernelCall, known: _Known) -> None:
    if known.server is None:
        return
    try:
        config, known.miss, known.match = known.server.choose(call)
    except NoAnswer:
        if getattr(known.server, "strict", False):
            raise
        known.match = "default"
        known.refuses_default = True
        return
    if known.match not in ("default", "stale"):
        known.served = config
    if known.miss is not None:
        known.server.misses.count(known.miss)
