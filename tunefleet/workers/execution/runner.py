"""Checks and times one kernel's configs within a case."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.backends.base import Binary
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput
from tunefleet.model import Case, Config, Outcome, Resources, Status, Timing
from tunefleet.runtime.tunable import Tunable, TunableCall
from tunefleet.workers import blame, host_info
from tunefleet.workers.accuracy import memory
from tunefleet.workers.execution import survey
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.module_state import Snapshot
from tunefleet.workers.execution.pinning import Operation, Pins, Spaces, Visit
from tunefleet.workers.execution.prepared_case import PreparedCase, Verdict
from tunefleet.workers.execution.recorded_case import RecordedCase
from tunefleet.workers.protocol import TIMED_CALLS, KernelKey, PinnedCase, Reference, Scope
from tunefleet.workers.timing.timers import Stopwatch

_KEPT_CASES = 64
_KEPT_SHARE = 0.3  # of the device's memory, which the kept cases may fill
_INSPECTED_LAUNCHES = 64
_MOST_LISTED_FOR_SURVEY = 50_000

# What the user's code may raise and still leave the child running: anything, such as pytest's skip or asyncio's
# cancellation. `TrialRunner.failure` raises tunefleet's own signals again.
USER_ERRORS = (BaseException,)

MakeWatch = Callable[[str], Stopwatch]  # takes the name of a timing method
TakeTimes = Callable[[dict[Any, MakeWatch]], dict[Any, Timing]]  # decides how many samples to take of each


class Refused(BaseException):
    """``where`` or the library's own pruning refuses the config for these arguments."""


@dataclass(frozen=True)
class Subject:
    """What a trial is about: one kernel and key, within one case."""

    pinned_case: PinnedCase
    kernel_key: KernelKey

    def pins_with(self, config: Config) -> Pins:
        return {**self.pinned_case.pins, self.kernel_key: config}


class TrialRunner:
    """Holds the cases that a child has set up, the least recently used first. Only the child's tasks use it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.spaces = Spaces(context.hello.target, context.keep_alive)
        self._prepared: dict[Case, PreparedCase] = {}
        self.untouched: Snapshot | None = None  # the workload's modules, from before any config ran
        self._on_device: dict[Case, bool] = {}  # whether each case was seen to use the accelerator
        self.last_precision = "float64"  # of the outputs in the latest check
        self.last_launches: list[Binary] = []  # the subject's, in the latest check
        self.last_error_may_be_workers = False  # The latest failure read like a fault of the host.
        self.on_error: Callable[[BaseException], None] = lambda error: None  # `repro` prints the traceback with this

    # Prepared cases

    @property
    def held_bytes(self) -> int:
        return sum(prepared.size_bytes for prepared in self._prepared.values())

    def prepare(self, pinned_case: PinnedCase, seed: int = 0) -> PreparedCase:
        """Builds new inputs, which are not kept."""

        def substitute(prepared: PreparedCase) -> Operation:
            if pinned_case.reference is Reference.KERNELS:
                run_pinned = self.spaces.pinned(pinned_case.pins)
                return Operation(prepared.workload.function, functools.partial(_run_own_reference, run_pinned))
            return self.operation(prepared, pinned_case, pinned_case.pins)

        kind = PreparedCase if pinned_case.replay is None else RecordedCase
        prepared = kind(self.context, pinned_case, seed=seed, substitute=substitute)
        if self.untouched is None:  # No config has run yet.
            self.untouched = Snapshot(prepared.modules)
            self.context.background.accept_present_threads()
        return prepared

    def prepared(self, pinned_case: PinnedCase) -> PreparedCase:
        """The kept inputs of a case, which becomes the one that is being run."""
        case = pinned_case.case
        self.context.case = case
        if case not in self._prepared:
            self.keep(case, self.prepare(pinned_case))
        self._prepared[case] = self._prepared.pop(case)  # It moves to the end.
        self._prepared[case].apply_settings()
        return self._prepared[case]

    def keep(self, case: Case, prepared: PreparedCase) -> None:
        room = _KEPT_SHARE * self.context.device.memory_bytes - prepared.size_bytes
        while self._prepared and (len(self._prepared) >= _KEPT_CASES or self.held_bytes > room):
            self.forget(next(iter(self._prepared)))
        self._prepared[case] = prepared

    def shrink_to(self, share: float) -> None:
        """Drops cases until this process holds no more than this share of the device's memory."""
        keep_bytes = share * self.context.device.memory_bytes
        while self._prepared and self.held_bytes > keep_bytes:
            self.forget(next(iter(self._prepared)))
        self.context.device.release_memory(keep_bytes)

    def forget(self, case: Case) -> None:
        self._prepared.pop(case, None)

    def operation(self, prepared: PreparedCase, pinned_case: PinnedCase, pins: Pins) -> Operation:
        """The workload's function with these configs."""
        if not pinned_case.direct:
            return Operation(prepared.workload.function, self.spaces.pinned(pins))
        # The function is given its config directly, so that no interception enters its time.
        ((kernel_key, config),) = pins.items()
        call = direct_call(prepared)
        return Operation(functools.partial(call.function, config=self.spaces.live(call, kernel_key, config)))

    # Checking

    def check(self, prepared: PreparedCase, subject: Subject, config: Config, *, poison_variant: int = 0) -> Outcome:
        """Validates one config. Raises ``Refused``, ``CacheMiss``, and errors that are not the config's fault."""
        context = self.context
        prepared.expected()
        prepared.apply_settings()
        context.config = config
        context.compile_failed = False
        context.stage("validate")
        self.last_launches = []
        run = self._check_direct if subject.pinned_case.direct else self._check_within_operation
        try:
            verdict = run(prepared, subject, config, poison_variant=poison_variant)
            if verdict is None:  # An operation's first run in a process may take another path than the later ones.
                verdict = run(prepared, subject, config, poison_variant=poison_variant)
        except USER_ERRORS as error:
            return self.failure(error)
        if verdict is None:
            if prepared.seed != 0:
                raise Refused  # Inputs from another seed may lead to another key.
            kernel_key = subject.kernel_key
            raise BadInput(
                f"{subject.pinned_case.case} called {kernel_key.kernel} with {kernel_key.key} at first, but not when "
                "it was run again. Its inputs and its calls must be the same in every run and every process."
            )
        if verdict.problem and isinstance(prepared, RecordedCase) and prepared.seed == 0 and prepared.intact():
            self._survey(prepared, subject, config)
        self._on_device[subject.pinned_case.case] = verdict.on_device
        self.last_precision = verdict.precision
        status = Status.WRONG if verdict.problem else Status.OK
        return Outcome(
            status,
            verdict.problem or "",
            resources=combined_resources(each.resources() for each in self.last_launches[:_INSPECTED_LAUNCHES]),
        )

    def _survey(self, prepared: RecordedCase, subject: Subject, config: Config) -> None:
        """A config has disagreed with a recorded call's first. This raises if that does not show it to be wrong."""
        if prepared.is_surveyed:
            return
        pinned_case = subject.pinned_case
        first = pinned_case.pins[subject.kernel_key]
        listed: list[Config] = []
        run_pinned = self.spaces.pinned(pinned_case.pins)

        def list_configs(call: KernelCall, called: KernelKey) -> Any:
            if called == subject.kernel_key:
                listed[:] = itertools.islice(self.spaces.first_configs(call, called), _MOST_LISTED_FOR_SURVEY)
            return run_pinned(call, called)

        prepared.run(Operation(prepared.workload.function, list_configs), prepared.arguments.fresh())
        survey.require_trustworthy_first_config(
            self.context,
            prepared,
            configs=list(dict.fromkeys([first, config, *survey.spread_over(listed)])),
            operation_for=lambda each: self.operation(prepared, pinned_case, subject.pins_with(each)),
        )
        prepared.is_surveyed = True

    def allowed_config(self, call: KernelCall, kernel_key: KernelKey, config: Config) -> Config:
        """The user's own form of a config. Raises ``Refused`` if the call may not run with it."""
        live = self.spaces.live(call, kernel_key, config)
        if not call.allows(live, self.spaces.target):
            raise Refused
        if self.spaces.of(call, kernel_key).find(config) is None and not call.survives_pruning(live):
            raise Refused
        return live

    def _check_direct(
        self, prepared: PreparedCase, subject: Subject, config: Config, *, poison_variant: int
    ) -> Verdict | None:
        """None if the call does not have the subject's key, under which its result would be stored."""
        call = direct_call(prepared)
        if KernelKey(call.kernel, call.key) != subject.kernel_key:
            return None
        self.allowed_config(call, subject.kernel_key, config)
        operation = self.operation(prepared, subject.pinned_case, subject.pins_with(config))
        with self.context.collecting_launches(self.last_launches):
            return prepared.check(operation, poison_variant)

    def _check_within_operation(
        self, prepared: PreparedCase, subject: Subject, config: Config, *, poison_variant: int
    ) -> Verdict | None:
        """None if the operation made no call with the subject's key."""
        run_pinned = self.spaces.pinned(subject.pins_with(config))
        was_called = False
        in_its_calls: list[Binary] = []
        in_the_whole: list[Binary] = []

        def visit(call: KernelCall, called: KernelKey) -> Any:
            nonlocal was_called
            if called != subject.kernel_key:
                return run_pinned(call, called)
            self.allowed_config(call, subject.kernel_key, config)
            was_called = True
            with self.context.collecting_launches(in_its_calls):
                return run_pinned(call, called)

        self.last_launches = in_its_calls if subject.pinned_case.scope is Scope.CALLS else in_the_whole
        with self.context.collecting_launches(in_the_whole):
            verdict = prepared.check(Operation(prepared.workload.function, visit), poison_variant)
        return verdict if was_called else None

    def failure(self, error: BaseException) -> Outcome:
        """The outcome for an exception from a config's run. Raises it again if it is surely not the config's fault."""
        context = self.context
        if blame.surely_not_configs(error, host_info.disks_are_sound):
            raise error
        reads_like_host = blame.may_be_workers(error)
        self.on_error(error)
        if context.device_lost():
            status = Status.CRASHED
        elif reads_like_host:
            status = Status.ERROR
        else:
            status = blame.status_of(error, compiling=context.compile_failed)
        self.last_error_may_be_workers = reads_like_host and status is Status.ERROR
        if status is Status.CRASHED or blame.out_of_memory(error):
            context.needs_restart = True
        return Outcome(status, blame.message_of(error))

    # Timing

    def timer_for(self, pinned_case: PinnedCase) -> str:
        """The job's timer, or the host's clock for a case that has no tensor on the accelerator."""
        return self.context.setup.timer if self._on_device.get(pinned_case.case, True) else "wall"

    def operation_watch(
        self, prepared: PreparedCase, operation: Operation, changed: list[memory.Block] | None = None
    ) -> MakeWatch:
        """Times a whole operation. ``changed`` is the memory that it writes to; if not given, one run finds that."""

        def make(timer: str) -> Stopwatch:
            nonlocal changed
            call = prepared.arguments.fresh(changed)

            def run() -> None:
                prepared.run(operation, call)

            def reset() -> None:
                nonlocal call
                call = prepared.arguments.fresh(changed)

            if changed is None:
                run()
                changed = prepared.arguments.changed_blocks()
            needs_reset = bool(changed) or prepared.arguments.has_objects
            return Stopwatch(self.context.device, run, reset if needs_reset else None, timer)

        return make

    def time(
        self, subject: Subject, configs: Sequence[Config], take: TakeTimes, *, just_checked: bool = False
    ) -> dict[Any, Timing]:
        """Gives ``take`` a stopwatch for each config, and returns its times.

        ``just_checked`` says that the one config has just run, so the memory that it writes to is known.
        """
        pinned_case = subject.pinned_case
        prepared = self.prepared(pinned_case)
        if pinned_case.scope is Scope.CALLS:
            return self._time_calls(subject, configs, take)
        operations = {config: self.operation(prepared, pinned_case, subject.pins_with(config)) for config in configs}
        changed = prepared.arguments.changed_blocks() if just_checked else None
        return take({config: self.operation_watch(prepared, each, changed) for config, each in operations.items()})

    def _time_calls(self, subject: Subject, configs: Sequence[Config], take: TakeTimes) -> dict[Any, Timing]:
        """Runs the workload once, and stops at each of the kernel's first few calls to time every config there."""
        prepared = self.prepared(subject.pinned_case)
        run_pinned = self.spaces.pinned(subject.pinned_case.pins)
        by_call: list[dict[Any, Timing]] = []

        def visit(call: KernelCall, called: KernelKey) -> Any:
            if called == subject.kernel_key and len(by_call) < TIMED_CALLS:
                blocks = [memory.Block.in_place(raw) for raw in memory.blocks_of((call.args, call.kwargs)).values()]
                live = {config: self.spaces.live(call, called, config) for config in configs}
                by_call.append(take({config: self._call_watch(call, live[config], blocks) for config in configs}))
                for block in blocks:
                    block.restore()
            return run_pinned(call, called)

        prepared.run(Operation(prepared.workload.function, visit), prepared.arguments.fresh())
        if not by_call:
            kernel_key = subject.kernel_key
            raise RuntimeError(f"the workload did not call {kernel_key.kernel} with {kernel_key.key} this time")
        totals = {config: _total([timings[config] for timings in by_call]) for config in configs}
        return {**by_call[0], **totals}  # `take` may have timed other things too, such as the controls.

    def _call_watch(self, call: KernelCall, config: Config, blocks: list[memory.Block]) -> MakeWatch:
        """Times one kernel call. ``blocks`` is the memory of its arguments, as it was before the call."""

        def make(timer: str) -> Stopwatch:
            run = functools.partial(call.run, config)
            for block in blocks:
                block.restore()
            run()
            changed = [block for block in blocks if block.changed()]

            def reset() -> None:
                for block in changed:
                    block.restore()

            return Stopwatch(self.context.device, run, reset if changed else None, timer)

        return make


def direct_call(prepared: PreparedCase) -> TunableCall:
    """The call that a workload makes whose function is itself a tunable."""
    tunable = prepared.workload.function
    assert isinstance(tunable, Tunable)
    return TunableCall(tunable, *prepared.arguments.original)


def _run_own_reference(run_pinned: Visit, call: KernelCall, kernel_key: KernelKey) -> Any:
    """Only a kernel that is skipped, because it runs once, can lack a reference."""
    reference = call.reference()
    return run_pinned(call, kernel_key) if reference is None else reference.run()


def _total(timings: list[Timing]) -> Timing:
    return Timing(
        time_us=sum(timing.time_us for timing in timings),
        spread_us=sum(timing.spread_us for timing in timings),
        samples=min(timing.samples for timing in timings),
        timer=timings[0].timer,
    )


def combined_resources(of_launches: Iterable[Resources]) -> Resources:
    """The most that any of a config's kernels uses, and the sum of their compile times."""
    distinct = set(of_launches)

    def combined(field: str, combine: Callable[[list[Any]], Any]) -> Any:
        known = [getattr(each, field) for each in distinct if getattr(each, field) is not None]
        return combine(known) if known else None

    return Resources(
        registers=combined("registers", max),
        spills=combined("spills", max),
        shared_bytes=combined("shared_bytes", max),
        compile_s=combined("compile_s", sum),
    )
