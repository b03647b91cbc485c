"""Runs a workload to find the kernels that it calls, their spaces, and a working config for each."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tunefleet.backends.base import LaunchReached
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Config, Status, dtype_name
from tunefleet.runtime.factories import factory_fingerprint
from tunefleet.runtime.fingerprint import fingerprint, first_fingerprint
from tunefleet.runtime.keys import is_tensor
from tunefleet.runtime.tunable import TunableCall
from tunefleet.search_spaces.sifting import Allowed
from tunefleet.search_spaces.space import Joined, Listed, Space, as_space, compile_effort
from tunefleet.search_spaces.sums import LISTED_UP_TO
from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.context import CacheMiss
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.prepared_case import PreparedCase
from tunefleet.workers.execution.runner import USER_ERRORS, TrialRunner

_MAX_RUNS = 24
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # The fractional parts of its multiples spread more evenly than any other number's.
# A library's author has chosen its configs one by one, so all are likely to be tried. Its space is compiled ahead of
# time up to this many times the size that a tunable's is.
_LIBRARY_PREFETCH_FACTOR = 4


def allowed_configs(runner: TrialRunner, call: KernelCall, kernel_key: p.KernelKey) -> Allowed:
    """The kernel's space for this key, less what ``where`` is known to refuse."""
    with loading.blaming(f"listing the space of {kernel_key.kernel} failed"):
        size = runner.spaces.of(call, kernel_key).size
        if not size:
            raise BadInput(f"its space is empty for {kernel_key.key}")
        allowed = runner.spaces.allowed(call, kernel_key)
        if allowed.is_drawn and not allowed.space.size:
            raise BadInput(
                f"its {size:,} configs are too many to put to `where`, which refuses all that were drawn at random for "
                f"{kernel_key.key}: make the grid smaller, or list the configs"
            )
        if not allowed.space.size:
            raise BadInput(f"its space is empty for {kernel_key.key}: `where` refuses all {size} configs")
        return allowed


def _with_extras(space: Space, extras: list[Config]) -> Space:
    """Hints and a default join any space but a large grid."""
    if not isinstance(space, Listed | Joined) or all(space.find(config) is not None for config in extras):
        return space
    return Listed([*space, *extras]) if isinstance(space, Listed) else Joined([*space.parts, Listed(extras)])


def _hints(runner: TrialRunner, call: KernelCall) -> tuple[Config, ...]:
    target = runner.spaces.target
    try:
        with loading.blaming(f"listing the hints of {call.kernel} failed"):
            return tuple(config for config in call.hints(target) if call.allows(config, target))
    except Unavailable:
        if target == runner.context.hello.target:
            raise
        runner.context.note(f"The hints of {call.kernel} need a GPU, and are left out.")  # by `check`
        return ()


def kernel_info(runner: TrialRunner, call: KernelCall, kernel_key: p.KernelKey) -> p.KernelInfo:
    allowed = allowed_configs(runner, call, kernel_key)
    declared = runner.spaces.of(call, kernel_key)
    hints = _hints(runner, call)
    default = call.default()
    extras = list(hints)
    if default is not None and _competes(runner, call, default):
        extras.append(default)
    is_tunable = isinstance(call, TunableCall)
    code = getattr(call.function, "__code__", None) if is_tunable else None
    return p.KernelInfo(
        kernel_key,
        first_fingerprint(*call.code),
        _with_extras(allowed.space, extras),
        default=default,
        declared=_with_extras(declared, extras) if declared.size > LISTED_UP_TO else None,
        is_drawn=allowed.is_drawn,
        hints=hints,
        factory=factory_fingerprint(call),
        is_tunable=is_tunable,
        function_names=(getattr(call.function, "__name__", ""), *(code.co_names if code else ())),
        call_key=_as_triton_key(call),
    )


def _as_triton_key(call: KernelCall) -> tuple[str, ...]:
    arguments, fields = call.without_override().key_parts()
    dtypes = (f"torch.{dtype_name(value.dtype)}" for value in arguments.values() if is_tensor(value))
    return (*map(str, (fields or {}).values()), *dtypes)


def _competes(runner: TrialRunner, call: KernelCall, default: Config) -> bool:
    """A default from outside the space may lack a parameter that ``where`` reads. Its trial will report that."""
    try:
        return call.allows(default, runner.spaces.target)
    except Exception:
        return True


def _evenly_mixed(ranked: list[Config]) -> list[Config]:
    """An order in which any run of configs has its share of the long compiles, so that groups of them end together."""
    return [config for _, config in sorted(enumerate(ranked), key=lambda pair: pair[0] * _GOLDEN_RATIO % 1)]


def _ask_for_compile(runner: TrialRunner, call: KernelCall, config: Config, *, more: int) -> p.CompileNeeded | None:
    """Returns the request that it has sent, if the config needs one. ``more`` configs are about to follow."""
    context = runner.context
    context.keep_alive()
    try:
        with contextlib.suppress(Exception, LaunchReached), context.stopping_at_first_kernel():
            call.run(config)
    except CacheMiss as miss:
        request = miss.request(call.kernel, config, wanted=False, more=more)
        context.send(request)
        return request
    return None


def prefetch(runner: TrialRunner, call: KernelCall, configs: list[Config]) -> None:
    """Asks for these configs' compiles before the trials begin, the longest first unless they are done in groups.

    The quickest is tried before those, as it is the likeliest to compile. If it has been, the cache is taken as warm.
    """
    ranked = sorted(configs, key=compile_effort, reverse=True)
    first = _ask_for_compile(runner, call, ranked.pop(), more=len(ranked)) if ranked else None
    if first is not None:
        for index, config in enumerate(ranked if first.group_size == 1 else _evenly_mixed(ranked)):
            _ask_for_compile(runner, call, config, more=len(ranked) - index - 1)


class KernelFinder:
    """Runs a workload until it has, for each kernel that it calls, a config with which the whole is right.

    After ``run``, ``pins`` holds those configs, and ``infos`` and ``calls`` describe the kernels. ``called_once`` has
    those that a second run does not call, such as one that fills a cached table.
    """

    def __init__(self, runner: TrialRunner, task: p.Discover, prepared: PreparedCase) -> None:
        self._runner = runner
        self._task = task
        self._prepared = prepared
        self._has_reference = prepared.workload.reference is not None
        self._skipped: dict[p.KernelKey, int] = defaultdict(lambda: task.skip)  # of each kernel's first configs
        self._failed_in: p.KernelKey | None = None  # the kernel that raised in the latest run
        self._bad_input: BadInput | None = None  # kept, in case the user's code catches or wraps it
        self.infos: dict[p.KernelKey, p.KernelInfo] = {}
        self.calls: dict[p.KernelKey, KernelCall] = {}
        self.pins: dict[p.KernelKey, Config] = {}
        self.called_once: list[p.KernelKey] = []
        self.counts: Counter[p.KernelKey] = Counter()  # of the calls in the latest run

    def run(self) -> None:
        self._find_working_configs()
        first_pins = self.pins
        try:
            self._run_once(check=False)
        except USER_ERRORS as error:
            if self._runner.failure(error).status is Status.CRASHED:
                raise SystemExit(f"the device was lost: {error}") from None
        else:
            self.called_once = [kernel_key for kernel_key in first_pins if kernel_key not in self.pins]
        self.pins = {**first_pins, **self.pins}

    def _find_working_configs(self) -> None:
        wrong_runs = 0
        for _ in range(_MAX_RUNS):
            try:
                problem = self._run_once(check=self._has_reference)
            except USER_ERRORS as error:
                failed = self._kernel_to_blame(error)
                problem = loading.users_traceback(error)
                self._skipped[failed] += 1
                if self._skipped[failed] < self.infos[failed].space.size:
                    continue
                if len(self.infos) == 1 and self._has_reference:
                    return  # Every config of the only kernel raises. Its trials will record how.
                if blame.machine_fault(error):
                    raise  # No config has got past it.
                break
            # A kernel on its own needs no right config yet. With several, the others must be right while one is varied.
            if problem is None or len(self.pins) <= 1:
                return
            wrong_runs += 1
            if wrong_runs > min(2 * len(self.pins), _MAX_RUNS // 2):
                break
            self._vary_one_kernel(wrong_runs)
        raise BadInput(f"{self._task.case} is not right with any of its kernels' first configs: {problem}")

    def _run_once(self, check: bool) -> str | None:
        """Returns how the result is wrong, if it is."""
        context, prepared = self._runner.context, self._prepared
        operation = Operation(prepared.workload.function, self._visit)
        self.pins = {}
        self.counts.clear()
        self._failed_in = None
        context.stage("validate")
        if check:
            return prepared.check(operation).problem
        prepared.run(operation, prepared.arguments.fresh())
        context.device.synchronize()
        return None

    def _kernel_to_blame(self, error: BaseException) -> p.KernelKey:
        """The kernel that raised. If trying its next config can't help, this raises instead."""
        if self._bad_input is not None:
            raise self._bad_input from None
        if self._runner.failure(error).status is Status.CRASHED:
            raise SystemExit(f"the device was lost: {error}") from None  # The next child skips these configs.
        if self._failed_in is None:
            if blame.machine_fault(error):
                raise error
            name = self._prepared.workload.name
            raise BadInput(f"the function of {name} failed: {loading.users_traceback(error)}") from None
        return self._failed_in

    def _vary_one_kernel(self, attempt: int) -> None:
        """Moves each kernel in turn one config on, with the others put back; then each two configs on, and so on."""
        kernels = list(self.pins)

        def move(of_attempt: int) -> tuple[p.KernelKey, int]:
            laps, index = divmod(of_attempt - 1, len(kernels))
            return kernels[index], laps + 1

        if attempt > 1:
            kernel, steps = move(attempt - 1)
            self._skipped[kernel] -= steps
        kernel, steps = move(attempt)
        self._skipped[kernel] += steps

    def _visit(self, call: KernelCall, kernel_key: p.KernelKey) -> Any:
        if kernel_key not in self.infos:
            self._add_kernel(call, kernel_key)
        elif call.owner is not self.calls[kernel_key].owner:
            self._require_same_kernel(call, kernel_key)
        if kernel_key not in self.pins:
            reached = list(itertools.islice(self._first_configs(call, kernel_key), self._skipped[kernel_key] + 1))
            self.pins[kernel_key] = reached[-1]
        self.calls[kernel_key] = call
        self.counts[kernel_key] += 1
        try:
            return call.run(self.pins[kernel_key])
        except Exception:
            if self._failed_in is None:  # Where kernels nest, the innermost is the first to get here.
                self._failed_in = kernel_key
            raise

    def _require_same_kernel(self, call: KernelCall, kernel_key: p.KernelKey) -> None:
        """Two kernels that were given one ``name`` would take each other's configs."""
        space = as_space(call.space(self._runner.spaces.target))
        same_space = space.digest == self._runner.spaces.of(call, kernel_key).digest
        if not same_space or fingerprint(*call.code) != fingerprint(*self.calls[kernel_key].code):
            self._bad_input = BadInput(f"two different kernels are both named {call.kernel}: give each its own name")
            raise self._bad_input

    def _add_kernel(self, call: KernelCall, kernel_key: p.KernelKey) -> None:
        try:
            info = kernel_info(self._runner, call, kernel_key)
        except BadInput as error:
            self._bad_input = error
            raise
        self.infos[kernel_key] = info
        if not isinstance(call, TunableCall) and info.space.size <= _LIBRARY_PREFETCH_FACTOR * self._task.prefetch:
            _, *others = self._first_configs(call, kernel_key)  # The first is about to be compiled here.
            prefetch(self._runner, call, others)

    def _first_configs(self, call: KernelCall, kernel_key: p.KernelKey) -> Iterator[Config]:
        """The whole job waits for the first config's compile, so a library's kernel starts with a quick one.

        That is its first config's tiles with the most warps that it lists for them: each thread then has least code.
        """
        configs = self._runner.spaces.first_configs(call, kernel_key)
        if not self._has_reference or isinstance(call, TunableCall) or call.default() is not None:
            return configs
        first, *others = configs
        same_tiles = (each for each in (first, *others) if {**each, "num_warps": 0} == {**first, "num_warps": 0})
        return iter(dict.fromkeys([min(same_tiles, key=compile_effort), first, *others]))
