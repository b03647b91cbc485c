"""The killable child's main loop. All of the user's code and every compile run here."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from tunefleet.backends import cache_files, hooks
from tunefleet.errors import TunefleetError
from tunefleet.model import Outcome
from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.devices import open_device
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.runner import TrialRunner
from tunefleet.workers.tasks import check, discover, final, measure

_COMPILER_GROWTH_BYTES = 1 << 30


def open_runner(setup: p.Setup, device: int, send: Callable[[Any], None]) -> TrialRunner:
    """Takes the device, and puts this process's compilers under observation."""
    context = Context(setup, open_device(device), send)
    setup.sources.install()
    hooks.observer = context
    for name in hooks.COMPILERS:
        hooks.when_imported(name, functools.partial(_observe, name))
    hooks.route_libraries()
    return TrialRunner(context)


def _observe(compiler: str) -> None:
    hooks.backend(compiler).observe()


class _DeviceWorker:
    def __init__(self, setup: p.Setup, device: int, send: Callable[[Any], None]) -> None:
        self._open = functools.cache(lambda: open_runner(setup, device, send))
        self._send = send

    def run(self, task: Any) -> bool:
        """Returns whether the child is needs_restart."""
        try:
            runner = self._open()
        except Exception as error:
            self._send(
                p.WorkerError(str(error) if isinstance(error, TunefleetError) else blame.message_of(error), True)
            )
            return True
        context = runner.context
        context.config = None
        try:
            for artifact in getattr(task, "artifacts", ()):
                hooks.backend(artifact.backend).install(artifact.build, cache_files.unpack(artifact.data))
            self._dispatch(runner, task)
        except TunefleetError as error:
            assert context.case is not None
            self._send(p.WorkloadError(context.case, str(error), error.exit_code))
            return context.device_lost()
        except Exception as error:
            known = blame.machine_fault(error)
            self._send(
                p.WorkerError(blame.message_of(error) if known else traceback.format_exc(), blame.device_broken(error))
            )
            return True
        return context.check_wear(runner.held_bytes)

    def _dispatch(self, runner: TrialRunner, task: Any) -> None:
        context = runner.context
        match task:
            case p.Identify():
                self._send(p.Identified(context.hello, context.device.count))
            case p.Inspect():
                self._send(discover.signature(runner, task))
            case p.Discover():
                with context.exclusive():
                    self._send(discover.describe(runner, task))
            case p.Check():
                with context.exclusive():
                    for checked in check.check(runner, task):
                        self._send(checked)
            case p.Measure():
                measure.measure(runner, task)
            case p.HealthCheck():
                measure.vouch(runner, task)
            case p.Final():
                final.final(runner, task)
            case p.Confirm():
                final.confirm(runner, task)


class _CompileWorker:
    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send
        self._first_bytes = psutil.Process().memory_info().rss
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="")
        os.nice(10)  # The process that feeds a device comes first.

    def run(self, task: p.Compile) -> bool:
        try:
            backend = hooks.backend(task.builds[0].backend)
            backend.observe()
            self._send(p.Stage("compile"))
            backend.compile_builds(task.builds, functools.partial(self._done, task))
        except Exception as error:
            self._send(p.WorkerError(blame.message_of(error)))
            return True
        return bool(psutil.Process().memory_info().rss - self._first_bytes > _COMPILER_GROWTH_BYTES)

    def _done(self, task: p.Compile, build: hooks.Build, result: Path | Exception | None) -> None:
        if isinstance(result, Path):
            self._send(p.Built(build.id, artifact=cache_files.pack(result) if task.ship else None))
        elif result is None:
            self._send(p.Built(build.id, usable=False))
        elif blame.machine_fault(result) or blame.out_of_memory(result):
            self._send(p.WorkerError(blame.message_of(result)))
        else:
            self._send(p.Built(build.id, Outcome(blame.status_of(result, True), blame.message_of(result))))


def main(connection: int, log: int) -> None:
    pipe = Connection(connection)
    setup, device = pipe.recv()
    if not setup.verbose:
        os.dup2(log, 1)
        os.dup2(log, 2)
    for fd in (connection, log):
        os.set_inheritable(fd, False)
    faulthandler.enable(all_threads=False)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Short of memory, the system should take this first.
    worker = _CompileWorker(pipe.send) if device is None else _DeviceWorker(setup, device, pipe.send)
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        needs_restart = worker.run(task)
        sys.stdout.flush()
        if not setup.verbose:
            os.ftruncate(log, 0)  # The log is only for a dying child's last words.
            os.lseek(log, 0, os.SEEK_SET)
        pipe.send(p.Finished(needs_restart))
