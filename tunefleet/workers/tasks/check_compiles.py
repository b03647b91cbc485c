"""``tunefleet check`` in the child: compiles configs for a GPU that is not there. No kernel runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tunefleet.backends.base import CompileFailure
from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import TunefleetError, Unavailable
from tunefleet.model import Config, Outcome, Resources, Status, Target
from tunefleet.wording import one_line
from tunefleet.workers import blame
from tunefleet.workers import check_messages as m
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.context import CacheMiss
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.runner import Refused, TrialRunner, combined_resources
from tunefleet.workers.replay.shipping import is_recorded
from tunefleet.workers.tasks import lack_of_gpu
from tunefleet.workers.tasks.find_kernels import kernel_info

_FIRST_CONFIGS_TRIED = 24


class _Done(BaseException):
    """Ends a run of the workload early. Not an ``Exception``, which the user's code might catch."""


class Compiler:
    """Has this process's compilers pretend, and holds what they have compiled during the present call."""

    def __init__(self, runner: TrialRunner, target: Target) -> None:
        self._runner = runner
        self._context = runner.context
        self._target = target
        self._compiled: list[Resources] = []
        self._context.pretending = True
        self._context.max_shared_bytes = target.shared_bytes
        for name, backend in BACKENDS.items():
            when_imported(name, functools.partial(backend.compile_only, target.arch, self._note_compiled))

    def _note_compiled(self, used: Resources) -> None:
        """A compile stops by itself when it needs too much, but the cache may hold one from before."""
        limit = self._target.shared_bytes
        if limit is not None and (used.shared_bytes or 0) > limit:
            message = f"shared memory: needs {used.shared_bytes} bytes, and the device has {limit}"
            raise CompileFailure(Status.OUT_OF_RESOURCES, message)
        self._compiled.append(used)

    def compile(self, task: m.Check) -> None:
        """Runs the workload's host code, as far as the task's kernel if it has one."""
        replay = p.Replay() if is_recorded(task.case.workload) else None
        prepared = self._runner.prepared(p.PinnedCase(task.case, replay=replay))
        pins: dict[p.KernelKey, Config] = {}

        def visit(call: KernelCall, kernel_key: p.KernelKey) -> Any:
            if kernel_key == task.kernel_key:
                self._compile_each(call, kernel_key, task.configs)
                raise _Done
            if kernel_key not in pins:
                pins[kernel_key] = self._first_that_compiles(call, kernel_key, report=task.kernel_key is None)
            return call.run(pins[kernel_key])

        self._context.stage("compile")
        try:
            prepared.run(Operation(prepared.workload.function, visit), prepared.arguments.fresh())
        except _Done:
            pass
        except TunefleetError:
            raise
        except Exception as error:  # It may have tripped over what the kernels have not written.
            cause = one_line(blame.message_of(error))
            self._context.send(m.Stopped(f"its host code fails when no kernel runs: {cause}"))

    def _first_that_compiles(self, call: KernelCall, kernel_key: p.KernelKey, *, report: bool) -> Config:
        configs = list(itertools.islice(self._runner.spaces.first_configs(call, kernel_key), _FIRST_CONFIGS_TRIED))
        if report:
            info = kernel_info(self._runner, call, kernel_key)
            self._context.send(m.Found(kernel_key, info.space, configs[0], info.is_drawn))
        for config in configs:
            checked = self._compile_one(call, kernel_key, config)
            if checked.outcome is None or checked.outcome.status is Status.OK:
                return config
        if report:
            self._context.send(m.Stopped(f"none of the first configs of {kernel_key.kernel} compiles"))
        raise _Done

    def _compile_each(self, call: KernelCall, kernel_key: p.KernelKey, configs: Sequence[Config]) -> None:
        allowed = []
        for config in configs:
            try:
                allowed.append(self._runner.allowed_config(call, kernel_key, config))
            except Refused:
                self._context.send(m.Checked(kernel_key, config, None, "`where` refuses it"))
        if len(allowed) > 1:
            self._compile_in_groups(call, allowed)
        for config in allowed:
            self._compile_one(call, kernel_key, config)

    def _compile_in_groups(self, call: KernelCall, configs: Sequence[Config]) -> None:
        """Fills the cache of a backend whose compiles can share work. Those that fail are done again alone."""
        builds = {}
        for config in configs:
            try:
                with contextlib.suppress(Exception), self._context.compiling_elsewhere():
                    call.run(config)
            except CacheMiss as miss:
                if BACKENDS[miss.build.backend].group_size == 1:
                    return
                builds[miss.build.id] = miss.build
        for name, backend in BACKENDS.items():
            if own := [build for build in builds.values() if build.backend == name]:
                backend.compile_builds(own, lambda build, result: self._context.stage("compile"))

    def _compile_one(self, call: KernelCall, kernel_key: p.KernelKey, config: Config) -> m.Checked:
        context = self._context
        context.send(m.Trying(kernel_key, config))
        context.compile_failed = False
        context.stage("compile")
        before = len(self._compiled)
        try:
            call.run(config)
        except Exception as error:
            checked = self._failure(kernel_key, config, error)
        else:
            used = self._compiled[before:]
            outcome = Outcome(Status.OK, resources=combined_resources(used)) if used else None
            checked = m.Checked(kernel_key, config, outcome, "" if used else "it launches no GPU kernel")
        context.send(checked)
        return checked

    def _failure(self, kernel_key: p.KernelKey, config: Config, error: Exception) -> m.Checked:
        outcome = self._runner.failure(error)
        if self._runner.last_error_may_be_workers and self._context.compile_failed:
            raise Unavailable(f"can't compile for {self._target.arch} here: {one_line(outcome.message)}")
        if outcome.status is Status.ERROR and (excuse := lack_of_gpu.excuse_for(outcome.message)):
            return m.Checked(kernel_key, config, None, excuse)
        return m.Checked(kernel_key, config, outcome)
