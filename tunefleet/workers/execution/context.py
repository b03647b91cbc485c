"""The child's state that every task shares: its device, its pipe to the supervisor, and its view of the compilers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from tunefleet.backends.base import Binary, Build, NotRunnable
from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import Unavailable
from tunefleet.model import Case, Config, Fields, Target
from tunefleet.workers import blame, host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.devices import Device
from tunefleet.workers.devices.lock import device_lock
from tunefleet.workers.execution.settings import Settings
from tunefleet.workers.host_info import memory_limit_bytes
from tunefleet.workers.timing.background import BackgroundWatch

_LEAK_SHARE = 0.2  # of the host's or the device's memory, past which the child is replaced
_LEAK_CHECK_INTERVAL_S = 0.05
_KEEP_ALIVE_INTERVAL_S = 0.02


class CacheMiss(BaseException):
    """A call has reached a kernel that is not compiled yet, and stops there until another process has compiled it.

    Stopping, instead of skipping the launch, means that no later code runs on garbage. It is not an ``Exception``,
    which the user's code might catch.
    """

    def __init__(self, build: Build) -> None:
        self.build = build

    def request(self, kernel: str, config: Config, *, wanted: bool = True, more: int = 0) -> p.CompileNeeded:
        group_size = BACKENDS[self.build.backend].group_size
        return p.CompileNeeded(kernel, config, self.build, group_size=group_size, wanted=wanted, more=more)


class Context:
    """There is one in each child that has a device.

    Tasks set what is being run (``case``, ``config`` and the stage) and how compiles are handled. The backends report
    to it as their ``Observer``.
    """

    def __init__(self, setup: p.Setup, device: Device, send: Callable[[Any], None]) -> None:
        self.setup = setup
        self.device = device
        self._send = send
        self._pid = os.getpid()
        self.settings = Settings()
        self.background = BackgroundWatch()
        self.max_shared_bytes = device.max_shared_bytes
        self.needs_restart = False

        # What the supervisor will blame if this process dies
        self.case: Case | None = None
        self.config: Config | None = None
        self._stage = p.Stage("start")
        self._staged_at = 0.0
        self._imported: set[str] = set()  # workloads

        # How compiles and launches are handled
        self._compile_elsewhere = False
        self.stop_at_launch = False
        self.checking_only = False  # No times are wanted, so kernels may run in an interpreter.
        self.pretending = False  # Kernels compile for a GPU that is not there, and don't run.

        # What the compilers have reported. Tasks reset these.
        self.local_compiles = 0
        self.compile_failed = False
        self.has_interpreted = False
        self._launch_lists: list[list[Binary]] = []

        self._leaks_checked_at = 0.0
        self._first_bytes = psutil.Process().memory_info().rss

    @functools.cached_property
    def hello(self) -> p.Hello:
        host = host_info.hello()
        tools = {name: version for name, version in host.toolchain.items() if name not in self.device.foreign_tools}
        target = Target(self.device.name, self.device.arch, Fields(tools))
        return dataclasses.replace(host, target=target, device_id=self.device.id)

    def send(self, message: Any) -> None:
        self.exit_if_forked()
        self._send(message)

    def exit_if_forked(self) -> None:
        """A process that the user's code has forked may return into ours. It must not speak for the child."""
        if os.getpid() != self._pid:
            os._exit(0)

    # Stages

    def stage(self, name: str) -> None:
        """Tells the supervisor what is about to run, which restarts the deadline."""
        config = self.config if blame.is_configs_stage(name) else None
        self._stage = p.Stage(name, config, self.case)
        self._staged_at = time.monotonic()
        self.send(self._stage)

    def keep_alive(self) -> None:
        """Restarts the deadline of a stage that is making progress."""
        if time.monotonic() - self._staged_at > _KEEP_ALIVE_INTERVAL_S:
            self.stage(self._stage.name)

    @contextlib.contextmanager
    def staged(self, name: str) -> Iterator[None]:
        """A stage within another, which is resumed afterwards."""
        outer = self._stage.name
        self.stage(name)
        try:
            yield
        finally:
            self.stage(outer)

    @contextlib.contextmanager
    def importing(self, workload: str) -> Iterator[None]:
        """The import stage. It is not announced once the workload is loaded, since no code of the user's runs then."""
        with contextlib.nullcontext() if workload in self._imported else self.staged("import"):
            yield
        self._imported.add(workload)

    # Modes

    @contextlib.contextmanager
    def compiling_elsewhere(self, elsewhere: bool = True) -> Iterator[None]:
        """Within the block, a kernel that is not in the cache raises ``CacheMiss``, or with False is compiled here."""
        outer = self._compile_elsewhere
        self._compile_elsewhere = elsewhere
        try:
            yield
        finally:
            self._compile_elsewhere = outer

    def compiling_here(self) -> contextlib.AbstractContextManager[None]:
        return self.compiling_elsewhere(False)

    @contextlib.contextmanager
    def stopping_at_first_kernel(self) -> Iterator[None]:
        """Within the block, the first kernel raises: ``CacheMiss`` if it needs a compile, else ``LaunchReached``."""
        self.stop_at_launch = True
        try:
            with self.compiling_elsewhere():
                yield
        finally:
            self.stop_at_launch = False

    @contextlib.contextmanager
    def collecting_launches(self, launches: list[Binary]) -> Iterator[None]:
        """Within the block, each launched kernel is added to the list."""
        self._launch_lists.append(launches)
        try:
            yield
        finally:
            self._launch_lists.pop()

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other jobs off the device. The wait for it has no deadline."""
        return device_lock(self.device.id, lambda: self.stage("queue"))

    # Health

    def look_for_leaks(self, held_bytes: int) -> None:
        """Asks for a restart once the child has much more memory than the ``held_bytes`` that its cases need."""
        if time.monotonic() - self._leaks_checked_at <= _LEAK_CHECK_INTERVAL_S:
            return
        self._leaks_checked_at = time.monotonic()
        on_host = psutil.Process().memory_info().rss - self._first_bytes
        if self.device.torch_device == "cpu":
            on_host -= held_bytes
        on_device = self.device.allocated_bytes() - held_bytes
        if on_host > _LEAK_SHARE * memory_limit_bytes() or on_device > _LEAK_SHARE * self.device.memory_bytes:
            self.needs_restart = True

    def device_lost(self) -> bool:
        """Whether a fault has left this process unable to use the device. If so, it asks for a restart."""
        try:
            self.device.synchronize()
        except Exception:
            self.needs_restart = True
            return True
        return False

    # The methods of backends.base.Observer

    def compile(self, build: Callable[[], Build | None], here: Callable[[], Any]) -> Any:
        if self._compile_elsewhere and (request := build()) is not None:
            raise CacheMiss(request)
        self.local_compiles += 1
        with self.staged("compile"):
            try:
                return here()
            except Exception:
                self.compile_failed = True
                raise

    def require_accelerator(self, advice: str) -> None:
        if self.device.torch_device != "cpu" or self.pretending:
            return
        if self.checking_only:
            raise NotRunnable("only a GPU can run it: TileLang and Gluon have no interpreter")
        raise Unavailable(f"this worker has only a CPU: {advice}. `tunefleet check` works without a device.")

    def refuse_timing(self, reason: str) -> None:
        self.has_interpreted = True
        if not self.checking_only:
            raise Unavailable(reason)

    def launched(self, binary: Binary) -> None:
        for launches in self._launch_lists:
            launches.append(binary)

    def note(self, message: str) -> None:
        self.send(p.Note(message))
