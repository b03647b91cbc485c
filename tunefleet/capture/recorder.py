"""The interceptor of a program that is being recorded. It chooses each call's config, counts the call, and runs it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tunefleet.backends import interception
from tunefleet.backends.attachment import attachment_of
from tunefleet.backends.base import Launch
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.caching import make_room
from tunefleet.capture.first_configs import own_configs, run_first_that_works
from tunefleet.capture.shapes import ShapeName, token_of
from tunefleet.capture.spool import Spool
from tunefleet.capture.writer import Entry, Kernel, Writer
from tunefleet.errors import NoAnswer
from tunefleet.model import Config, Key, Target
from tunefleet.runtime import hardware
from tunefleet.runtime.keys import first_device, make_key, marks

_MAX_REMEMBERED = 100_000  # tokens, for each kernel
_MAX_RECENT = 4096  # exact tokens, for each kernel
_MAX_WRAPPERS = 10_000  # copies
_NEVER_LAUNCHED = "the kernel that its factory returned was never called"


class _Answer(NamedTuple):
    """What the program's table says of a call."""

    server: Any = None
    config: Config | None = None  # None if it has none
    match: str | None = None  # None if there is no table
    miss: str | None = None  # the name to count in the server's log of misses
    refuses_default: bool = False  # It knows that the default fails.

    def count_miss(self) -> None:
        if self.miss is not None:
            self.server.misses.count(self.miss)


@dataclass(slots=True)
class _Known:
    """What the recorder does with the calls that have one token. It is filled in at the first of them."""

    answer: _Answer
    entry: Entry  # A factory's stays at zero, since it is the launches that count.
    config: Config | None = None
    run: Callable[[KernelCall], Any] = lambda call: call.untuned()
    binaries: set[str] = field(default_factory=set)  # that these calls have used
    launches: dict[Hashable, Entry] = field(default_factory=dict)  # a factory's, by the token of each launch


@dataclass
class _Owner:
    """What the recorder knows of one tunable or autotuner, whose attachment holds it."""

    writer: Writer  # It is void under any other, as after a fork.
    kernel: Kernel
    known: dict[Hashable, _Known] = field(default_factory=dict)  # by token
    recent: dict[Hashable, _Known] = field(default_factory=dict)  # the same by exact token, which is quicker to build
    worked: dict[Key, Config] = field(default_factory=dict)  # the first config that did


class _Thread(threading.local):
    running: tuple[KernelCall, _Known] | tuple[None, None] = (None, None)  # the innermost call that it is in
    latest: _Known | None = None  # of the last call that it has finished


class Recorder:
    """Holds the process's writer, and keeps each shape's config and counter on its kernel. Any thread may call it."""

    def __init__(self, recording: str, *, with_values: bool, spool: str | None) -> None:
        self._recording = Path(recording)
        self._with_values = with_values
        self._spool = None if spool is None else Spool(Path(spool))
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)  # A child has its own counts.

    def _start_afresh(self) -> None:
        self._writer = Writer(self._recording, with_values=self._with_values, spool=self._spool)
        self._wrappers: dict[Hashable, tuple[Any, Any, _Known | None]] = {}  # each with its copy, and its inner call
        self._thread = _Thread()
        self._plain_binaries: set[str] = set()  # those that were launched outside any call with a config

    def __call__(self, call: KernelCall) -> Any:
        # A step of a model may be bound by the host's time, so a known call takes the shortest way.
        try:
            known = self._find(call)
        except Exception:  # Something in the key can't be hashed, or no key can be made.
            known = None
        if known is None:
            return self._run_new(call)
        if known.answer.miss is not None:
            known.answer.count_miss()
        thread = self._thread
        outer = thread.running
        thread.running = (call, known)
        try:
            if call.returns_kernel:
                return self._watched(call, known, known.run(call))
            if known.entry.count():
                with self._writer.sampling(known.entry, call):
                    return known.run(call)
            return known.run(call)
        finally:
            thread.running = outer
            thread.latest = known

    def _find(self, call: KernelCall) -> _Known | None:
        """None at the first call of its kind in this process and under this table."""
        owner = attachment_of(call.owner).recorded
        if owner is None or owner.writer is not self._writer:
            return None
        exact_token = (call.key_values(), marks(call.args, call.kwargs, True, call.launch_grid))
        known: _Known | None = owner.recent.get(exact_token)
        if known is not None and known.answer.server is interception.server:
            return known
        known = owner.known.get(_token(call))
        if known is None or known.answer.server is not interception.server:
            return None
        make_room(owner.recent, _MAX_RECENT)
        owner.recent[exact_token] = known
        return known

    def _run_new(self, call: KernelCall) -> Any:
        try:
            arguments, fields = call.key_parts()
            name = ShapeName.of(make_key(arguments, fields), arguments)
            target = hardware.target_of(first_device(arguments) or hardware.current_accelerator())
        except Exception as error:
            self._writer.count_keyless(call, error)
            return call.untuned()
        if self._writer.is_sampling():  # A library has put its kernels behind the torch operators that a sample uses.
            return run_first_that_works(call, own_configs(call, target), call.run)
        attachment = attachment_of(call.owner)
        if attachment.recorded is None or attachment.recorded.writer is not self._writer:
            attachment.recorded = _Owner(self._writer, self._writer.kernel_of(call))
        owner = attachment.recorded
        token = _token(call)  # The call may change its arguments.
        answer = _ask(interception.server, call)
        known = _Known(answer, self._writer.entry(owner.kernel, name, match=answer.match))
        if self._spool is not None and known.entry.is_wanted():
            self._spool.request_compiles(call, target, running_now=answer.config)
        outer = self._thread.running
        self._thread.running = (call, known)
        try:
            result = self._run_first(call, known, target)
        finally:
            self._thread.running = outer
            self._thread.latest = known
        if token is not None and len(owner.known) < _MAX_REMEMBERED:
            owner.known[token] = known
        return result

    def _run_first(self, call: KernelCall, known: _Known, target: Target) -> Any:
        if call.returns_kernel:
            self._writer.excuse(known.entry, _NEVER_LAUNCHED)
            return self._watched(call, known, self._find_config_and_run(call, known, target))
        known.entry.count()
        with self._writer.sampling(known.entry, call):
            return self._find_config_and_run(call, known, target)

    def _find_config_and_run(self, call: KernelCall, known: _Known, target: Target) -> Any:
        """Runs the table's config, or else the first that works, and notes which that was."""

        def run(config: Config) -> Any:
            known.config = config
            return call.run(config)

        worked, key = attachment_of(call.owner).recorded.worked, known.entry.name.key
        if known.answer.config is not None:
            result = run(known.answer.config)
        else:
            configs = itertools.chain([worked[key]] if key in worked else [], own_configs(call, target))
            allowed = (each for each in configs if not (known.answer.refuses_default and each == call.default()))
            result = run_first_that_works(call, allowed, run, likely_works=bool(worked) or call.default() is not None)
            if known.config is not None and len(worked) < _MAX_REMEMBERED:
                worked[key] = known.config
        if known.config is not None:
            known.run = call.runner(known.config)
        return result

    def on_launch(self, binary: str, describe: Callable[[KernelCall | None], Launch]) -> None:
        """Notes a binary, the first time that it is used within each kind of call, or outside any."""
        call, known = self._thread.running
        seen = self._plain_binaries if known is None else known.binaries
        if binary in seen or self._writer.is_sampling() or getattr(interception.observer, "stop_at_launch", False):
            return
        seen.add(binary)
        entry, config = (None, None) if known is None else (known.entry, known.config)
        self._writer.add_launch(binary, lambda: describe(call), entry, config)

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
        if known is None or known.answer.server is not interception.server or known.entry.is_due():
            copy = unused_copy()
            result = launch(copy, *args, **kwargs)
            if len(self._wrappers) < _MAX_WRAPPERS or token in self._wrappers:
                self._wrappers[token] = (wrapper, copy, self._thread.latest)
            return result
        result = launch(copy, *args, **kwargs)
        if self._thread.latest is None:
            known.entry.count()
            known.answer.count_miss()
        return result

    def _watched(self, factory_call: KernelCall, known: _Known, kernel: Any) -> Any:
        return factory_call.watching_launches(kernel, functools.partial(self._launch, factory_call, known))

    def _launch(self, call: KernelCall, known: _Known, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a kernel that a factory has returned."""
        token = (self._writer, token_of(args, kwargs, exact=False))  # The kernel may have been made before a fork.
        entry = known.launches.get(token)
        if entry is None:
            named: Mapping[str, Any] = {**{f"launch_{index}": value for index, value in enumerate(args)}, **kwargs}
            name = ShapeName.of(known.entry.name.key, named)
            entry = known.launches[token] = self._writer.entry(known.entry.kernel, name, match=known.answer.match)
        if entry.count():
            with self._writer.sampling(entry, call, launch=(args, kwargs)):
                return kernel(*args, **kwargs)
        return kernel(*args, **kwargs)


def _token(call: KernelCall) -> Hashable:
    """None if the call has none that can be hashed."""
    with contextlib.suppress(Exception):
        values = call.key_values()
        token = (values, token_of(call.args, call.kwargs, exact=values is None, launch_grid=call.launch_grid))
        hash(token)
        return token
    return None


def _ask(server: Any, call: KernelCall) -> _Answer:
    if server is None:
        return _Answer()
    try:
        config, miss, match = server.choose(call)
    except NoAnswer:
        if server.strict:
            raise
        return _Answer(server, match="default", refuses_default=True)
    answer = _Answer(server, None if match in ("default", "stale") else config, match=match, miss=miss)
    answer.count_miss()
    return answer
