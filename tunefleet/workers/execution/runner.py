"""Checks and times one kernel's configs within a case."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

from tunefleet.backends import hooks
from tunefleet.backends.hooks import KernelCall
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Case, Config, Outcome, Status, Timing
from tunefleet.runtime.tunable import TunableCall
from tunefleet.workers import blame
from tunefleet.workers.accuracy import memory
from tunefleet.workers.execution.context import Context, combined
from tunefleet.workers.execution.pinning import Spaces, Visit, steered, visiting
from tunefleet.workers.execution.prepared_case import Function, PreparedCase
from tunefleet.workers.protocol import KernelKey, PinnedCase, Reference, Scope
from tunefleet.workers.timing.timers import Stopwatch

_KEPT_CASES = 64
_KEPT_SHARE = 0.3  # of the device's memory
_TIMED_CALLS = 4  # of one kernel at one key, within one run of the workload

MakeWatch = Callable[[str], Stopwatch]


class Refused(BaseException):
    """``where`` or the library's own pruning refuses the config for these arguments."""


class TrialRunner:
    """The cases that a child has set up, the least recently used first."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.spaces = Spaces(context.hello.target)
        self._benches: collections.OrderedDict[Case, PreparedCase] = collections.OrderedDict()
        self._on_device: dict[Case, bool] = {}
        self.last_precision = "float64"
        self.last_launches: list[hooks.Binary] = []
        self.on_error: Callable[[BaseException], None] = lambda error: None

    @property
    def held_bytes(self) -> int:
        return sum(bench.size_bytes for bench in self._benches.values())

    def new_bench(self, pinned_case: PinnedCase, seed: int = 0) -> PreparedCase:
        def stand_in() -> Function:
            if pinned_case.reference is Reference.KERNELS:
                return steered(bench.workload.function, lambda call, kernel_key: call.reference().run())  # type: ignore[union-attr]
            return self.operation(bench, pinned_case, pinned_case.pins)

        with visiting(None):
            bench = PreparedCase(self.context, pinned_case.case, stand_in, seed, pinned_case.tolerance)
        return bench

    def bench(self, pinned_case: PinnedCase) -> PreparedCase:
        self.context.case = pinned_case.case
        if pinned_case.case not in self._benches:
            self.keep(pinned_case.case, self.new_bench(pinned_case))
        self._benches.move_to_end(pinned_case.case)
        return self._benches[pinned_case.case]

    def keep(self, case: Case, bench: PreparedCase) -> None:
        room = _KEPT_SHARE * self.context.device.memory_bytes - bench.size_bytes
        while self._benches and (len(self._benches) >= _KEPT_CASES or self.held_bytes > room):
            self._benches.popitem(last=False)
        self._benches[case] = bench

    def forget(self, case: Case) -> None:
        self._benches.pop(case, None)

    def operation(
        self, bench: PreparedCase, pinned_case: PinnedCase, pins: Mapping[KernelKey, Config], visit: Visit | None = None
    ) -> Function:
        """The workload's function with its kernels' configs chosen."""
        function: Any = bench.workload.function
        if not pinned_case.direct:
            return steered(function, visit or self.spaces.pinned(pins))
        ((kernel_key, config),) = pins.items()
        call = TunableCall(function, *bench.arguments.original)
        return functools.partial(function.function, config=self.spaces.live(call, kernel_key, config))

    def check(
        self, bench: PreparedCase, pinned_case: PinnedCase, kernel_key: KernelKey, config: Config, poison: int = 0
    ) -> Outcome:
        """Validates one config. Raises ``Refused``, ``CacheMiss``, and what is not the config's fault."""
        context, target = self.context, self.context.hello.target
        pins = {**pinned_case.pins, kernel_key: config}
        pinned = self.spaces.pinned(pins)
        launches = self.last_launches = []
        met_it = [True] * pinned_case.direct

        def require_allowed(call: KernelCall) -> None:
            if not call.allows(self.spaces.live(call, kernel_key, config), target):
                raise Refused

        def visit(call: KernelCall, met: KernelKey) -> Any:
            if met != kernel_key:
                return pinned(call, met)
            require_allowed(call)
            met_it.append(True)
            if pinned_case.scope is not Scope.CALLS:
                return pinned(call, met)
            context.launches = launches
            try:
                return pinned(call, met)
            finally:
                context.launches = None

        with visiting(None):
            bench.expected()
            context.config, context.compile_error = config, None
            context.stage("validate")
            try:
                if pinned_case.direct:
                    require_allowed(TunableCall(bench.workload.function, *bench.arguments.original))  # type: ignore[arg-type]
                context.launches = launches if pinned_case.scope is not Scope.CALLS else None
                checked = bench.check(self.operation(bench, pinned_case, pins, visit), poison)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                return self.failure(error)
            finally:
                context.launches = None
        if not met_it and bench.seed:
            raise Refused  # These inputs lead to another key.
        if not met_it:
            raise BadInput(
                f"{pinned_case.case} called {kernel_key.kernel} with {kernel_key.key} once, but not when it was run again. "
                "If it keeps the compiled kernel, have it ask for the kernel on every call."
            )
        self._on_device[pinned_case.case], self.last_precision = checked.on_device, checked.precision
        status = Status.WRONG if checked.problem else Status.OK
        return Outcome(status, checked.problem or "", resources=combined(launches))

    def failure(self, error: BaseException) -> Outcome:
        """The verdict for an exception from a config's run. Raises it again if it is not the config's fault."""
        context = self.context
        if isinstance(error, Unavailable) or blame.machine_fault(error):
            raise error
        self.on_error(error)
        status = blame.status_of(error, compiling=context.compile_error is not None)
        status = Status.CRASHED if context.device_lost() else status
        context.needs_restart |= status is Status.CRASHED or blame.out_of_memory(error)
        return Outcome(status, blame.message_of(error))

    def timer_for(self, pinned_case: PinnedCase) -> str:
        return self.context.setup.timer if self._on_device.get(pinned_case.case, True) else "wall"

    def whole_watch(
        self, bench: PreparedCase, function: Function, dirty: list[memory.Block] | None = None
    ) -> MakeWatch:
        """Times a function of the case's arguments. ``dirty`` is what it has just been seen to change, if it has."""

        def make(timer: str) -> Stopwatch:
            nonlocal dirty
            call = bench.arguments.fresh(dirty)

            def run() -> None:
                hooks.intercept = None
                bench.run(function, call)

            def reset() -> None:
                nonlocal call
                call = bench.arguments.fresh(dirty)

            if dirty is None:
                run()
                dirty = bench.arguments.changed_blocks()
            return Stopwatch(self.context.device, run, reset if dirty or bench.arguments.has_objects else None, timer)

        return make

    def timed(
        self,
        bench: PreparedCase,
        pinned_case: PinnedCase,
        kernel_key: KernelKey,
        configs: tuple[Config, ...],
        take: Callable[[dict[Any, MakeWatch]], dict[Any, Timing]],
        just_checked: bool = False,
    ) -> dict[Any, Timing]:
        """Gives ``take`` a stopwatch for each config: of the whole function, or of each of the kernel's calls in it."""
        with visiting(None):
            if pinned_case.scope is not Scope.CALLS:
                runs = {c: self.operation(bench, pinned_case, {**pinned_case.pins, kernel_key: c}) for c in configs}
                dirty = bench.arguments.changed_blocks() if just_checked else None
                return take({config: self.whole_watch(bench, run, dirty) for config, run in runs.items()})
            pinned = self.spaces.pinned(pinned_case.pins)
            taken: list[dict[Any, Timing]] = []

            def visit(call: KernelCall, met: KernelKey) -> Any:
                if met == kernel_key and len(taken) < _TIMED_CALLS:
                    blocks = [memory.Block.in_place(raw) for raw in memory.blocks_of((call.args, call.kwargs)).values()]
                    taken.append(take({c: self._call_watch(call, kernel_key, c, blocks) for c in configs}))
                    for block in blocks:
                        block.restore()
                return pinned(call, met)

            bench.run(self.operation(bench, pinned_case, pinned_case.pins, visit), bench.arguments.fresh())
        if not taken:
            raise RuntimeError(f"the workload did not call {kernel_key.kernel} with {kernel_key.key} this time")
        return {**taken[0], **{config: _total([timings[config] for timings in taken]) for config in configs}}

    def _call_watch(
        self, call: KernelCall, kernel_key: KernelKey, config: Config, blocks: list[memory.Block]
    ) -> MakeWatch:
        def make(timer: str) -> Stopwatch:
            run = functools.partial(call.run, self.spaces.live(call, kernel_key, config))

            def reset() -> None:
                for block in dirty:
                    block.restore()

            dirty = blocks
            reset()
            run()
            dirty = [block for block in blocks if block.changed()]
            return Stopwatch(self.context.device, run, reset if dirty else None, timer)

        return make


def _total(timings: list[Timing]) -> Timing:
    time_us, spread_us = sum(t.time_us for t in timings), sum(t.spread_us for t in timings)
    return Timing(time_us, spread_us, min(t.samples for t in timings), timings[0].timer)
