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

from tunefleet.backends import cache_files, interception, registry
from tunefleet.backends.base import Build, BuildResult
from tunefleet.errors import NotTunable, TunefleetError
from tunefleet.model import Outcome
from tunefleet.workers import blame, check_messages
from tunefleet.workers import protocol as p
from tunefleet.workers.devices import open_device
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.runner import TrialRunner
from tunefleet.workers.tasks import check, confirm, discover, final, measure, verify

_MAX_COMPILER_GROWTH_BYTES = 1 << 30  # Compilers leak, so a child that has grown by this much is replaced.

Send = Callable[[Any], None]


def open_runner(setup: p.Setup, device: int, send: Send) -> TrialRunner:
    """Takes the device, and has this process's compilers and autotuners report to the tuner."""
    context = Context(setup, open_device(device), send)
    setup.sources.install()
    interception.set_observer(context)
    registry.observe()
    registry.route_calls()
    return TrialRunner(context)


class _DeviceWorker:
    """Runs the tasks that need a device. It holds the trial runner, which it opens at its first task."""

    def __init__(self, setup: p.Setup, device: int, send: Send) -> None:
        self._runner = functools.cache(lambda: open_runner(setup, device, send))
        self._send = send
        self._checker: check.Checker | None = None

    def run(self, task: Any, siblings: int) -> p.Finished:
        try:
            runner = self._runner()
        except Exception as error:
            message = str(error) if isinstance(error, TunefleetError) else blame.message_of(error)
            self._send(p.WorkerError(message, fatal=True))
            return p.Finished(needs_restart=True)
        context = runner.context
        context.config = None
        context.device.own_processes = 1 + siblings
        try:
            for artifact in getattr(task, "artifacts", ()):
                registry.BACKENDS[artifact.backend].install(artifact.build, cache_files.unpack(artifact.data))
            self._dispatch(runner, task)
        except TunefleetError as error:
            assert context.case is not None
            kind = error.kind if isinstance(error, NotTunable) else None
            self._send(p.WorkloadError(context.case, str(error), error.exit_code, kind=kind))
            return p.Finished(needs_restart=context.device_lost())
        except Exception as error:
            # Anything but a known fault of the machine is a bug of ours, and its traceback is what helps.
            message = blame.message_of(error) if blame.machine_fault(error) else traceback.format_exc()
            self._send(p.WorkerError(message, fatal=blame.device_broken(error)))
            return p.Finished(needs_restart=True)
        context.look_for_leaks(runner.held_bytes)
        return p.Finished(context.needs_restart)

    def _dispatch(self, runner: TrialRunner, task: Any) -> None:
        context = runner.context
        match task:
            case p.Identify():
                self._send(p.Identified(context.hello, context.device.count))
            case p.Wait():
                runner.shrink_to(task.memory_share)
            case p.Inspect():
                self._send(discover.signature(runner, task))
            case p.Discover():
                with context.exclusive():
                    self._send(discover.discover(runner, task))
            case check_messages.Check():
                # Nothing is timed, so children may share the host's cores.
                with contextlib.nullcontext() if context.device.torch_device == "cpu" else context.exclusive():
                    self._checker = self._checker or check.Checker(runner, task)
                    self._checker.check(task)
            case p.Measure():
                measure.measure(runner, task)
            case p.HealthCheck():
                if measure.is_healthy(runner, task):
                    self._send(p.Healthy())
            case p.Final():
                self._send(final.final(runner, task))
            case p.Confirm():
                self._send(confirm.confirm(runner, task))


class _CompileWorker:
    """Compiles, with no device in sight. It holds the size that its process had at first, to notice leaks."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._first_bytes = psutil.Process().memory_info().rss
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="")
        os.nice(10)  # When cores are short, the processes that feed devices come first.

    def run(self, task: p.Compile | p.Warm, siblings: int) -> p.Finished:
        if isinstance(task, p.Warm):
            return self._warm(task)
        try:
            backend = registry.BACKENDS[task.builds[0].backend]
            backend.observe()
            self._send(p.Stage("compile"))
            backend.compile_builds(task.builds, functools.partial(self._report, task))
        except Exception as error:
            self._send(p.WorkerError(blame.message_of(error)))
            return p.Finished(needs_restart=True)
        grown_bytes = psutil.Process().memory_info().rss - self._first_bytes
        return p.Finished(needs_restart=grown_bytes > _MAX_COMPILER_GROWTH_BYTES)

    def _warm(self, task: p.Warm) -> p.Finished:
        from tunefleet.workers.tasks.warm import warm  # It loads NumPy, which other tasks may do without.

        self._send(p.Stage("compile"))
        try:
            reply = warm(task)
        except Exception as error:
            self._send(p.Warmed(blame.message_of(error)))
        else:
            self._send(reply)
        return p.Finished()

    def _report(self, task: p.Compile, build: Build, result: BuildResult) -> None:
        if isinstance(result, Path):
            self._send(p.Built(build.id, artifact=cache_files.pack(result) if task.ship else None))
        elif result is None:
            self._send(p.Built(build.id, usable=False))
        elif blame.host_could_cause(result):
            # The device's process tries this build, so that one config can't take out each compile worker in turn.
            self._send(p.Built(build.id, usable=False))
            self._send(p.WorkerError(blame.message_of(result)))
        else:
            self._send(p.Built(build.id, Outcome(blame.status_of(result, compiling=True), blame.message_of(result))))


def main(connection: int, log: int) -> None:
    """Runs tasks until the supervisor closes the connection. Both arguments are file descriptors."""
    pipe = Connection(connection)
    setup, device = pipe.recv()
    if not setup.verbose:
        os.dup2(log, 1)
        os.dup2(log, 2)
    for fd in (connection, log):
        os.set_inheritable(fd, False)
    faulthandler.enable(all_threads=False)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, the system should kill this first.
    worker = _CompileWorker(pipe.send) if device is None else _DeviceWorker(setup, device, pipe.send)
    while True:
        try:
            task, siblings = pipe.recv()
        except EOFError:
            return
        finished = verify.verify(setup, task, pipe.send) if isinstance(task, p.Verify) else worker.run(task, siblings)
        sys.stdout.flush()
        pipe.send(finished)
