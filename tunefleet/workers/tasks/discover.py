"""Finds a case's kernels, keys and spaces, on the device that it will be tuned on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tunefleet.backends.hooks import COMPILERS, KernelCall, Planned
from tunefleet.errors import BadInput
from tunefleet.model import Basis, Config, Fields, Status, digest, plain
from tunefleet.naming import qualified_name
from tunefleet.runtime.fingerprint import Walk, first_fingerprint, wrapped_by
from tunefleet.runtime.tunable import Tunable, TunableCall
from tunefleet.runtime.workload import Workload
from tunefleet.search_spaces.space import Listed, Space, compile_effort
from tunefleet.workers import protocol as p
from tunefleet.workers.accuracy.compare import COMPARISON_VERSION
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.context import CacheMiss
from tunefleet.workers.execution.pinning import kernel_key_of, steered, visiting
from tunefleet.workers.execution.prepared_case import PreparedCase
from tunefleet.workers.execution.runner import TrialRunner

LISTED_UP_TO = 50_000  # A larger grid stays a grid, and `where` is applied as its configs are drawn.
_ATTEMPTS = 24


@functools.cache
def _is_direct(workload: Workload) -> bool:
    """Whether the workload's function is a tunable that reaches no other kernel with a config."""
    if not isinstance(workload.function, Tunable):
        return False
    reached = Walk(workload.function.function).reached
    return not any(isinstance(other, Tunable) or hasattr(other, "configs") for other in reached)


def _kernel_name(wrapper: Any) -> str | None:
    if isinstance(wrapper, Tunable):
        return wrapper.name
    function = wrapped_by(wrapper)
    return qualified_name(function) if inspect.isfunction(function) else None


def signature(runner: TrialRunner, task: p.Inspect) -> p.Signature:
    runner.context.case = task.case
    with runner.context.staged("import"):
        workload = loading.load_workload(task.case.workload)
        reached = Walk(workload.function).reached if task.kernels else []
    named, open_ended = loading.parameters_of(workload)
    return p.Signature(
        task.case.workload,
        tuple(named),
        frozenset(name for name, parameter in named.items() if parameter.default is parameter.empty)
        - workload.grid.keys(),
        frozenset(n for n, v in named.items() if isinstance(v.default, float) or v.annotation in (float, "float")),
        open_ended,
        frozenset(filter(None, map(_kernel_name, reached))),
        {name: plain(list(values)) for name, values in workload.grid.items()},
    )


def allowed_configs(runner: TrialRunner, call: KernelCall, kernel_key: p.KernelKey) -> Space:
    target = runner.context.hello.target
    with loading.blaming(f"listing the space of {kernel_key.kernel} failed"):
        space = runner.spaces.of(call, kernel_key)
        if not space.size:
            raise BadInput(f"its space is empty for {kernel_key.key}")
        if space.size > LISTED_UP_TO:
            call.allows(space[0], target)
            return space
        allowed = Listed(config for config in space if call.allows(config, target))
        if not allowed.size:
            raise BadInput(f"its space is empty for {kernel_key.key}: `where` refuses all {space.size} configs")
        return allowed


def _info(runner: TrialRunner, call: KernelCall, kernel_key: p.KernelKey) -> p.KernelInfo:
    space, target = allowed_configs(runner, call, kernel_key), runner.context.hello.target
    with loading.blaming(f"listing the hints of {kernel_key.kernel} failed"):
        hints = tuple(config for config in call.hints(target) if call.allows(config, target))
    if hints and isinstance(space, Listed):
        space = Listed([*space, *hints])
    return p.KernelInfo(kernel_key, first_fingerprint(*call.code), space, call.default(), hints)


def _prefetch(runner: TrialRunner, call: KernelCall, configs: list[Config]) -> None:
    """Puts the compile workers to work before the trials begin, unless the first config needs no compile."""
    context = runner.context
    random.Random(0).shuffle(configs)  # Compiles that are done in groups then get groups of even cost.
    for index, config in enumerate(configs):
        context.keep_alive()
        try:
            with contextlib.suppress(Exception, Planned), context.planning_only():
                call.run(config)
        except CacheMiss as deferred:
            context.send(deferred.needs(call.kernel, config, wanted=False, more=len(configs) - index - 1))
        else:
            if index == 0:
                return


class _Discovery:
    """Runs a workload until it finds, for each kernel that it reaches, a config with which the whole is right."""

    def __init__(self, runner: TrialRunner, task: p.Discover, has_reference: bool) -> None:
        self._studio, self._task, self._has_reference = runner, task, has_reference
        self._skipped: dict[p.KernelKey, int] = defaultdict(lambda: task.skip)
        self._failed_in: p.KernelKey | None = None
        self._mistake: BadInput | None = None
        self.infos: dict[p.KernelKey, p.KernelInfo] = {}
        self.calls: dict[p.KernelKey, KernelCall] = {}
        self.pins: dict[p.KernelKey, Config] = {}

    def _starters(self, call: KernelCall, kernel_key: p.KernelKey) -> Iterator[Config]:
        """All waits for the first compile, so a library's first tiles come with the most warps that it lists."""
        starters = self._studio.spaces.starters(call, kernel_key)
        if not self._has_reference or isinstance(call, TunableCall) or call.default() is not None:
            return starters
        first, *others = starters
        alike = (config for config in (first, *others) if {**config, "num_warps": 0} == {**first, "num_warps": 0})
        return iter(dict.fromkeys([min(alike, key=compile_effort), first, *others]))

    def _visit(self, call: KernelCall, kernel_key: p.KernelKey) -> Any:
        runner = self._studio
        if kernel_key not in self.infos:
            try:
                self.infos[kernel_key] = _info(runner, call, kernel_key)
            except BadInput as error:
                self._mistake = error
                raise
            # The first config is about to be compiled here.
            # A library's author has chosen its few configs, so all are likely to be tried.
            if not isinstance(call, TunableCall) and self.infos[kernel_key].space.size <= 4 * self._task.prefetch:
                _prefetch(runner, call, list(self._starters(call, kernel_key))[1:])
        if kernel_key not in self.pins:
            starters = list(itertools.islice(self._starters(call, kernel_key), self._skipped[kernel_key] + 1))
            self.pins[kernel_key] = starters[-1]
        self.calls[kernel_key] = call
        try:
            return call.run(self.pins[kernel_key])
        except Exception:
            self._failed_in = self._failed_in or kernel_key
            raise

    def run(self, bench: PreparedCase) -> None:
        runner, workload = self._studio, bench.workload
        function = steered(workload.function, self._visit)
        wrong_runs = 0
        for _ in range(_ATTEMPTS):
            self.pins, self._failed_in = {}, None
            runner.context.stage("validate")
            try:
                with visiting(None):
                    if workload.reference is None:
                        bench.run(function, bench.arguments.fresh())
                        runner.context.device.synchronize()
                        return
                    problem = bench.check(function).problem
            except (Exception, SystemExit) as error:
                if self._mistake is not None:
                    raise self._mistake from None
                if runner.failure(error).status is Status.CRASHED:
                    raise SystemExit(f"the device was lost: {error}") from None  # The next child skips these configs.
                kernel_key = self._failed_in
                if kernel_key is None:
                    raise BadInput(
                        f"the function of {workload.name} failed: {loading.users_traceback(error)}"
                    ) from None
                problem = loading.users_traceback(error)
                self._skipped[kernel_key] += 1
                if self._skipped[kernel_key] < self.infos[kernel_key].space.size:
                    continue
                if len(self.infos) == 1 and workload.reference is not None:
                    return  # Its trials will say how each config fails.
                break
            # With one kernel, each trial stands alone. With several, the others must be right while one is varied.
            if problem is None or len(self.pins) <= 1:
                return
            wrong_runs += 1
            if wrong_runs > min(2 * len(self.pins), _ATTEMPTS // 2):
                break
            self._vary(wrong_runs)
        raise BadInput(f"{self._task.case} is not right with any of its kernels' first configs: {problem}")

    def _vary(self, attempt: int) -> None:
        """Moves one kernel at a time to a later config."""
        sites = list(self.pins)
        steps, index = divmod(attempt - 1, len(sites))
        if attempt > 1:
            self._skipped[sites[index - 1]] -= steps + (index > 0)
        self._skipped[sites[index]] += steps + 1


def _amount(workload: Workload, name: str, params: dict[str, Any]) -> float | None:
    function = getattr(workload, name)
    with loading.blaming(f"the {name} function of {workload.name} failed"):
        return None if function is None else float(loading.call_with(function, params))


def describe(runner: TrialRunner, task: p.Discover) -> p.Discovered:
    context = runner.context
    context.case, context.config = task.case, None
    with context.staged("import"):
        workload = loading.load_workload(task.case.workload)
    direct = _is_direct(workload)
    inputs = first_fingerprint(workload.build)
    function = "" if direct else first_fingerprint(workload.function)
    reference = None if workload.reference is None else first_fingerprint(workload.reference)
    tolerance: dict[str, Any] = dict(
        rtol=workload.rtol, atol=workload.atol, check=workload.check and first_fingerprint(workload.check)
    )
    tolerance.update(backward=workload.backward, version=COMPARISON_VERSION)

    pinned_case = p.PinnedCase(task.case, scope=p.Scope.DIRECT if direct else p.Scope.OPERATION)
    bench = runner.new_bench(pinned_case)
    if isinstance(workload.function, Tunable):
        call = TunableCall(workload.function, *bench.arguments.original)
        with loading.blaming(f"{call.kernel} can't take the arguments that {workload.name} builds"):
            kernel_key = kernel_key_of(call)
    infos = [_info(runner, call, kernel_key)] if direct else []
    compiles = any(name in sys.modules for name in COMPILERS)
    if direct and compiles and not task.skip and infos[0].space.size <= task.prefetch:
        with context.staged("plan"), visiting(None):
            _prefetch(runner, TunableCall(call.tunable, *bench.arguments.fresh()), list(infos[0].space))
    if workload.reference is not None:
        with visiting(None):
            bench.expected()
    if not direct or workload.reference is None:
        discovery = _Discovery(runner, task, workload.reference is not None)
        discovery.run(bench)
        if not discovery.pins:
            hint = "Decorate a function with @tunefleet.tunable, or name a Triton kernel in tunefleet.override."
            raise BadInput(f"{task.case} calls no kernel that has a config. {hint}")
        direct = direct and len(discovery.pins) == 1
        pinned_case = p.PinnedCase(
            task.case,
            {at: Config(plain(config)) for at, config in discovery.pins.items()},
            p.Scope.DIRECT if direct else p.Scope.OPERATION,
        )
        infos = [
            dataclasses.replace(
                discovery.infos[at],
                scope=pinned_case.scope if direct or discovery.calls[at].steers_others() else p.Scope.CALLS,
            )
            for at in discovery.pins
        ]
        own = [discovery.calls[at].reference() for at in discovery.pins] if workload.reference is None else [None]
        if all(own):
            references = list(filter(None, own))
            reference = first_fingerprint(*(found.function for found in references))
            limits = [
                max(filter(None, (getattr(r, name) for r in references)), default=None) for name in ("rtol", "atol")
            ]
            tolerance["own"] = limits
            pinned_case = dataclasses.replace(
                pinned_case, reference=p.Reference.KERNELS, tolerance=(limits[0], limits[1])
            )
        elif workload.reference is None:
            tolerance["against"] = digest(sorted(config.text for config in pinned_case.pins.values()))
    if workload.reference is not None:
        runner.keep(task.case, bench)
    basis = Basis(Fields(plain(bench.params)), inputs, function, reference, Fields(tolerance))
    amounts = (_amount(workload, name, bench.params) for name in ("flops", "bytes"))
    return p.Discovered(pinned_case, tuple(infos), basis, *amounts)
