"""``tunefleet check`` in the child: runs configs against the reference, on the device or in an interpreter."""

from __future__ import annotations

from collections.abc import Iterator

from tunefleet.backends.base import NotRunnable
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput
from tunefleet.model import Case, Config, Outcome, Status
from tunefleet.workers import check_messages as m
from tunefleet.workers import protocol as p
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.pinning import Spaces
from tunefleet.workers.execution.runner import Refused, Subject, TrialRunner, direct_call
from tunefleet.workers.replay.shipping import is_recorded
from tunefleet.workers.tasks import lack_of_gpu
from tunefleet.workers.tasks.check_compiles import Compiler
from tunefleet.workers.tasks.discover import discover
from tunefleet.workers.tasks.measure import validate


class _SpacesLessBroken(Spaces):
    """While one kernel's configs are checked, the others run with configs that are not known to be broken."""

    task: m.Check

    def first_configs(self, call: KernelCall, kernel_key: p.KernelKey) -> Iterator[Config]:
        broken = self.task.broken.get(kernel_key, ())
        has_any = False
        for config in super().first_configs(call, kernel_key):
            if config not in broken:
                has_any = True
                yield config
        if not has_any:
            yield from super().first_configs(call, kernel_key)


class Checker:
    """Holds what a child has set up for its mode, and the cases that it has discovered."""

    def __init__(self, runner: TrialRunner, first: m.Check) -> None:
        self._runner = runner
        self._context = context = runner.context
        self._discovered: dict[Case, p.Discovered] = {}
        mode = first.mode
        context.checking_only = True
        runner.spaces = self._spaces = _SpacesLessBroken(mode.target or context.hello.target, context.keep_alive)
        # The workload is imported before anything pretends. A library that saw a GPU then would go on to ask about it.
        context.case = first.case
        with context.importing(first.case.workload):
            if is_recorded(first.case.workload):
                loading.load_recorded_kernel(context, first.case.workload)
            else:
                loading.load_workload(first.case.workload)
        self._compiler = Compiler(runner, mode.target) if mode.target and mode.compile_only else None
        if mode.target and mode.as_cuda:
            from tunefleet.workers.devices.disguise import disguise_as

            disguise_as(mode.target)

    def check(self, task: m.Check) -> None:
        self._spaces.task = task
        self._context.case = task.case
        try:
            if self._compiler is not None:
                self._compiler.compile(task)
            else:
                self._run(task)
        except NotRunnable as error:
            self._context.send(m.Stopped(str(error)))
        except BadInput as error:
            if not (excuse := self._excuse_for(str(error))):
                raise
            self._context.send(m.Stopped(excuse))

    def _excuse_for(self, message: str) -> str:
        return lack_of_gpu.excuse_for(message) if self._context.device.torch_device == "cpu" else ""

    def _run(self, task: m.Check) -> None:
        if task.case not in self._discovered:
            self._discovered[task.case] = discover(self._runner, p.Discover(task.case))
        discovered = self._discovered[task.case]
        if task.kernel_key is None:
            self._run_first_configs(discovered)
        for kernel in discovered.kernels:
            if kernel.kernel_key == task.kernel_key:
                for config in task.configs:
                    if not self._run_config(discovered, kernel, config):
                        return  # It may have spoilt this process for the others.

    def _run_first_configs(self, discovered: p.Discovered) -> None:
        runner, pinned_case = self._runner, discovered.pinned_case
        for kernel_key, reason in discovered.skipped.items():
            self._context.send(m.Skipped(f"{kernel_key.kernel} is skipped: {reason}"))
        firsts = []
        for kernel in discovered.kernels:
            config = pinned_case.pins.get(kernel.kernel_key)
            if config is None:  # A tunable that has a reference is discovered without being run, so it has no pin.
                config = next(runner.spaces.first_configs(direct_call(runner.prepared(pinned_case)), kernel.kernel_key))
            firsts.append((kernel, config))
            self._context.send(m.Found(kernel.kernel_key, kernel.space, config, kernel.is_drawn))
        for kernel, config in firsts:
            self._run_config(discovered, kernel, config)

    def _run_config(self, discovered: p.Discovered, kernel: p.KernelInfo, config: Config) -> bool:
        """Returns False if it has failed."""
        context = self._context
        context.send(m.Trying(kernel.kernel_key, config))
        outcome: Outcome | None = None
        why_not = ""
        try:
            outcome = validate(self._runner, Subject(discovered.pinned_for(kernel), kernel.kernel_key), config)
        except NotRunnable as error:
            why_not = str(error)
        except Refused:
            why_not = "`where` refuses it"
        if outcome is not None and outcome.status is Status.ERROR:
            why_not = self._excuse_for(outcome.message)
            if why_not:
                outcome = None
        verified = discovered.basis.verified
        context.send(m.Checked(kernel.kernel_key, config, outcome, why_not, verified, context.has_interpreted))
        return outcome is None or outcome.status is Status.OK
