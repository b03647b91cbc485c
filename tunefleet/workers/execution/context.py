"""The child's state that every task shares: its device, its line to the supervisor, and its view of the compilers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from tunefleet.backends import hooks
from tunefleet.errors import Unavailable
from tunefleet.model import Case, Config, Fields, Resources, Target
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.devices import Device
from tunefleet.workers.devices.lock import device_lock
from tunefleet.workers.supervision.child_process import memory_limit_bytes

_LEAK_SHARE = 0.2


class CacheMiss(BaseException):
    """A call has reached a kernel that is not compiled yet. No launch is ever skipped, so nothing runs on garbage."""

    def __init__(self, build: hooks.Build) -> None:
        self.build = build

    def needs(self, kernel: str, config: Config, wanted: bool = True, more: int = 0) -> p.CompileNeeded:
        return p.CompileNeeded(kernel, config, self.build, hooks.backend(self.build.backend).GROUP_SIZE, wanted, more)


class Context:
    def __init__(self, setup: p.Setup, device: Device, send: Callable[[Any], None]) -> None:
        self.setup, self.device, self.send = setup, device, send
        self.max_shared_bytes = device.max_shared_bytes
        self.defer = False
        self.planning = False
        self.needs_restart = False
        self.interpreting = False
        self.local_compiles = 0
        self.compile_error: BaseException | None = None
        self.launches: list[hooks.Binary] | None = None
        self._stage = p.Stage("start")
        self._staged_at = 0.0
        self._wear_checked_at = 0.0
        self._first_bytes = psutil.Process().memory_info().rss
        self.case: Case | None = None
        self.config: Config | None = None

    @functools.cached_property
    def hello(self) -> p.Hello:
        host = host_info.hello()
        tools = Fields({name: v for name, v in host.toolchain.items() if name not in self.device.foreign_tools})
        target = Target(self.device.name, self.device.arch, tools)
        return dataclasses.replace(host, target=target, device_id=self.device.id)

    def stage(self, name: str) -> None:
        """Restarts the deadline. The stages of the workload's own set-up are never a config's."""
        blamed = None if name in ("import", "inputs", "reference", "queue") else self.config
        self._stage = p.Stage(name, blamed, self.case)
        self._staged_at = time.monotonic()
        self.send(self._stage)

    def keep_alive(self) -> None:
        """Restarts the deadline of a stage that is making progress."""
        if time.monotonic() - self._staged_at > 0.02:
            self.stage(self._stage.name)

    @contextlib.contextmanager
    def staged(self, name: str) -> Iterator[None]:
        outer = self._stage.name
        self.stage(name)
        try:
            yield
        finally:
            self.stage(outer)

    @contextlib.contextmanager
    def deferring(self, defer: bool) -> Iterator[None]:
        outer, self.defer = self.defer, defer
        try:
            yield
        finally:
            self.defer = outer

    @contextlib.contextmanager
    def planning_only(self) -> Iterator[None]:
        self.planning = True
        try:
            with self.deferring(True):
                yield
        finally:
            self.planning = False

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        return device_lock(self.device.id, lambda: self.stage("queue"))

    def check_wear(self, held_bytes: int) -> bool:
        """Wears the child out once it has kept much more memory than its cases account for."""
        if time.monotonic() - self._wear_checked_at > 0.05:
            self._wear_checked_at = time.monotonic()
            on_host = psutil.Process().memory_info().rss - self._first_bytes
            on_host -= held_bytes if self.device.torch_device == "cpu" else 0
            on_device = self.device.allocated_bytes() - held_bytes
            self.needs_restart |= (
                on_host > _LEAK_SHARE * memory_limit_bytes() or on_device > _LEAK_SHARE * self.device.memory_bytes
            )
        return self.needs_restart

    def device_lost(self) -> bool:
        try:
            self.device.synchronize()
        except Exception:
            self.needs_restart = True
            return True
        return False

    # hooks.Observer

    def compile(self, build: Callable[[], hooks.Build | None], here: Callable[[], Any]) -> Any:
        if self.defer and (request := build()) is not None:
            raise CacheMiss(request)
        self.local_compiles += 1
        with self.staged("compile"):
            try:
                return here()
            except Exception as error:
                self.compile_error = error
                raise

    def note(self, message: str) -> None:
        self.send(p.Note(message))

    def launching(self, backend: str) -> None:
        if backend == "interpreter" and not self.interpreting:
            raise Unavailable("the times of Triton's interpreter mean nothing: don't set TRITON_INTERPRET while tuning")
        if self.device.torch_device == "cpu" and not self.interpreting:
            hint = {
                "triton": "Triton kernels need a GPU or an NPU, and the times of its interpreter mean nothing",
                "tilelang": 'to run a TileLang kernel on a CPU, compile it with target="c"',
            }[backend]
            raise Unavailable(f"this worker has only a CPU: {hint}. `tunefleet check` works without a device.")

    def launched(self, binary: hooks.Binary) -> None:
        if self.launches is not None:
            self.launches.append(binary)


def combined(launches: list[hooks.Binary]) -> Resources:
    parts = {launch.resources() for launch in launches[:64]}

    def of(field: str, combine: Callable[[list[Any]], Any]) -> Any:
        values = [getattr(part, field) for part in parts if getattr(part, field) is not None]
        return combine(values) if values else None

    return Resources(of("registers", max), of("spills", max), of("shared_bytes", max), of("compile_s", sum))
