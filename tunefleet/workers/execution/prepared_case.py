"""A case, set up on the device: its inputs, its reference's result, and the check of one run against that."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunefleet.backends.base import Binary
from tunefleet.errors import BadInput
from tunefleet.runtime.workload import Workload
from tunefleet.workers.accuracy import compare, custom_check, memory, pytree, tolerance, unwritten
from tunefleet.workers.accuracy.arguments import Arguments, Call
from tunefleet.workers.accuracy.poison import Poison
from tunefleet.workers.accuracy.pytree import Path
from tunefleet.workers.accuracy.tf32 import Tf32Watch
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.module_state import Modules
from tunefleet.workers.execution.parameters import bind_params
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.settings import seed_everything
from tunefleet.workers.protocol import PinnedCase

Gradients = dict[Path, Any]  # by the path of the argument

_UNWRITTEN_HINT = (
    "\nSome values hold NaN or the poison of fresh memory, so they may be never written, or added to without being "
    "cleared. If that is padding, leave it unwritten in the reference too, or return only the rest."
)


@dataclass(frozen=True)
class _Run:
    """What a run that is to be compared has given."""

    result: Any
    gradients: Gradients
    used_tf32: bool


@dataclass(frozen=True)
class Verdict:
    """What one checked run showed."""

    problem: str | None  # None: it was right
    on_device: bool  # Some tensor that it took or gave is on the accelerator.
    precision: str = "float64"  # of its coarsest output


class PreparedCase:
    """Holds a case's arguments and, once they are asked for, its expected results. The trial runner owns it."""

    def __init__(
        self, context: Context, pinned_case: PinnedCase, *, seed: int, substitute: Callable[[PreparedCase], Operation]
    ) -> None:
        """``substitute`` gives what to compare with, if the workload has no reference."""
        self._context = context
        self._pinned_case = pinned_case
        self._substitute = substitute
        self.seed = seed
        with context.importing(pinned_case.case.workload):
            self.workload = self._load_workload()
        self.params = bind_params(self.workload, pinned_case.case)
        with context.staged("inputs"), context.compiling_here():
            self.modules = Modules(self.workload)
            context.settings.begin_build(self.modules)
            try:
                call = loading.build_inputs(self.workload, self.params, seed=seed, device=context.device.torch_device)
            finally:
                self._settings = context.settings.end_build()
            self._backward: Callable[..., tuple[Any, Gradients]] | None = None
            if self.workload.backward:
                from tunefleet.workers.accuracy import gradients

                gradients.require_gradients(call)
                self._backward = gradients.Backward()
            with loading.blaming(f"the input builder {self.workload.name} failed"):
                self.arguments = Arguments(call)
                context.device.synchronize()
        self._input_precision = tolerance.input_precision(call)
        self._own_check = self.workload.check
        if self._own_check is not None:
            self._own_check = custom_check.with_arguments(self._own_check, self.workload.function, call)
        self._expected: compare.Expected | None = None
        self._reference_used_tf32 = False
        self._unwritten: unwritten.Masks | None = None  # None: not looked for yet
        self._changed_by_reference: list[Path] = []  # These arguments are outputs too.
        self._checksum: list[int] = []
        self._expected_bytes = 0

    def _load_workload(self) -> Workload:
        return loading.load_workload(self._pinned_case.case.workload)

    @property
    def size_bytes(self) -> int:
        """The arguments are held clean and as a working copy. A comparison holds a few arrays for each result."""
        return 2 * self.arguments.size_bytes + 4 * self._expected_bytes

    def apply_settings(self) -> None:
        """Undoes what other cases, or earlier configs, have done to the process's settings."""
        self._context.settings.apply(self._settings)

    def run(self, operation: Operation, call: Call) -> tuple[Any, Gradients]:
        """The result, and with ``backward`` the gradients."""
        args, kwargs = call
        with operation.intercepting():
            if self._backward is None:
                return operation.function(*args, **kwargs), {}
            return self._backward(operation.function, call)

    def _run_to_compare(self, operation: Operation, call: Call) -> _Run:
        """Every such run starts from the same settings and random state, so that dropout drops the same values."""
        context = self._context
        self.apply_settings()
        seed_everything(self.seed, context.device.torch_device)
        tf32_matters = context.device.has_tf32 and self._input_precision in ("float32", "float64")
        watch = Tf32Watch()
        launches: list[Binary] = []
        with contextlib.ExitStack() as stack:
            stack.callback(context.exit_if_forked)
            if tf32_matters:
                stack.enter_context(context.collecting_launches(launches))
                if "torch" in sys.modules:
                    stack.enter_context(watch.active())
            result, gradients = self.run(operation, call)
        return _Run(result, gradients, used_tf32=watch.seen or any(each.uses_tensor_cores() for each in launches))

    def _argument_name(self, path: Path) -> str:
        """Such as ``state['cache']``. A positional argument goes by its parameter's name, where that can be found."""
        part, name, *steps = path
        is_positional = part == 0
        if is_positional:
            with contextlib.suppress(ValueError, TypeError, IndexError):
                parameter = list(inspect.signature(self.workload.function).parameters.values())[name]
                if parameter.kind is not parameter.VAR_POSITIONAL:
                    name = parameter.name
        return str(name) + "".join(f"[{step!r}]" for step in steps)

    def _outputs(self, run: _Run, call: Call) -> dict[str, Any]:
        """All that is compared after a run, by the labels that messages use."""
        outputs = {"output": run.result}
        for path in self._changed_by_reference:
            outputs[f"argument {self._argument_name(path)}"] = pytree.at(call, path)
        for path, gradient in run.gradients.items():
            outputs[f"gradient of {self._argument_name(path)}"] = gradient
        return outputs

    # The expected results

    def expected(self) -> compare.Expected:
        """Runs the reference, the first time that it is called."""
        if self._expected is None:
            want = self._run_reference()
            if self.workload.reference is not None and self.workload.check is None:
                _require_something_to_compare(want, self.workload.name)
            self._expect(want)
            if self.workload.reference is None and unwritten.holds_poison(want, variant=0):
                self._ignore_unwritten_cells()
        assert self._expected is not None
        return self._expected

    def _expect(self, want: dict[str, Any]) -> None:
        rtol, atol = self.workload.rtol, self.workload.atol
        if rtol is None and atol is None:
            rtol, atol = self._pinned_case.tolerance
        self._expected = compare.Expected(want, tolerance.Tolerance(rtol, atol, inputs=self._input_precision))
        self._checksum = memory.checksum((self.arguments.original, want))
        self._expected_bytes = sum(map(len, memory.blocks_of(want).values()))

    def _run_reference(self, poison: Poison | None = None) -> dict[str, Any]:
        """Its outputs by label. A workload's own reference is poisoned only on request, because that slows it."""
        workload, context = self.workload, self._context
        copies = Arguments(self.arguments.original)
        call = copies.fresh()
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.compiling_here())
            if workload.reference is None:
                stack.enter_context(loading.blaming(f"what {workload.name} is compared with failed"))
                operation = self._substitute(self)
                poison = poison or Poison()
            else:
                stack.enter_context(context.staged("reference"))
                stack.enter_context(loading.blaming(f"the reference of {workload.name} failed"))
                operation = Operation(workload.reference)
            if poison is not None:
                stack.enter_context(poison.active())
            run = self._run_to_compare(operation, call)
            context.device.synchronize()
        self._reference_used_tf32 = run.used_tf32
        self._note_changes(copies, call)
        return {label: value for label, value in self._outputs(run, call).items() if value is not None}

    def _note_changes(self, copies: Arguments, call: Call) -> None:
        """``call`` is the working copy of ``copies``, as the reference has left it."""
        self._changed_by_reference = copies.changed_paths(call)

    def _ignore_unwritten_cells(self) -> None:
        """Runs the reference under each poison. From now on, the cells that follow it are zeroed on both sides."""
        want = self._run_reference(Poison(0))
        self._unwritten = unwritten.find(want, self._run_reference(Poison(1)))
        if not self._unwritten:
            return
        source = "its first configs" if self.workload.reference is None else "its reference"
        count = unwritten.count(self._unwritten)
        if count == unwritten.cells_in(want):
            raise BadInput(
                f"{self.workload.name} is compared with {source}, whose result is never written or is added to "
                "uninitialised memory, so nothing can be checked"
            )
        self._context.note(
            f"{self._pinned_case.case}: {count:,} values are never written by {source}, and not compared"
        )
        unwritten.clear(want, self._unwritten)
        self._expect(want)

    def intact(self) -> bool:
        """Whether the clean inputs and the expected results have escaped stray writes."""
        return self._checksum == memory.checksum((self.arguments.original, self.expected().want))

    # Checking a candidate

    def check(self, operation: Operation, poison_variant: int = 0) -> Verdict:
        """Runs a candidate on clean inputs. What it raises is passed on."""
        self.expected()
        call = self.arguments.fresh()
        with Poison(poison_variant).active() as poison:
            run = self._run_to_compare(operation, call)
        self._context.device.synchronize()
        on_device = self.arguments.on_device() or memory.any_on_device(memory.blocks_of(run.result))
        if memory.breached(self.arguments.guards + poison.guards):
            self.arguments.refill_guards()
            return Verdict("it wrote past the end of an argument or of a tensor that it allocated", on_device)
        got = self._outputs(run, call)
        problem = self._mismatch(got, call, tf32=run.used_tf32 or self._reference_used_tf32)
        if problem is not None and unwritten.holds_poison(got, poison_variant):
            if self._unwritten is None and self.intact():
                self._ignore_unwritten_cells()
                if self._unwritten:
                    return self.check(operation, poison_variant)
            if unwritten.shows_poison(got, poison_variant):
                problem += _UNWRITTEN_HINT
        if self._own_check is not None:
            return Verdict(problem, on_device)
        return Verdict(problem, on_device, tolerance.coarsest_in(run.result))

    def _clear_unwritten(self, got: dict[str, Any]) -> None:
        unwritten.clear(got, self._unwritten or {})

    def _mismatch(self, got: dict[str, Any], call: Call, *, tf32: bool) -> str | None:
        """``call`` is the arguments as the run has left them."""
        self._clear_unwritten(got)
        if self._own_check is not None:
            return custom_check.mismatch(self._own_check, got, self.expected().want)
        return self.expected().mismatch(got, tf32=tf32)

    def overwritten_inputs(self) -> frozenset[str]:
        """The arguments that the last run changed and the reference does not. Scratch buffers don't count."""
        return frozenset(
            self._argument_name(path)
            for path in self.arguments.changed_arrays()
            if path not in self._changed_by_reference and not _is_scratch(pytree.at(self.arguments.original, path))
        )


def _is_scratch(array: Any) -> bool:
    """An input that holds one value throughout, or only NaN, is taken to be a buffer from ``zeros`` or ``empty``."""
    flat = array.reshape(-1)
    is_nan = flat != flat
    return bool(((flat == flat[0]) | is_nan).all())


def _require_something_to_compare(want: dict[str, Any], name: str) -> None:
    """A comparison that nothing could fail must not pass for a check."""
    if all(leaf is None for _, leaf in pytree.leaves(want)):
        raise BadInput(f"the reference of {name} returns nothing and changes no argument, so nothing can be checked")
    for label, value in want.items():
        for _, leaf in pytree.leaves(value):
            is_filled_array = memory.raw_bytes(leaf) is not None and 0 not in leaf.shape
            if is_filled_array and bool((leaf != leaf).all()):
                hint = "Is an input made with empty(), or out of the function's domain?"
                raise BadInput(f"the reference of {name} gives only NaN for its {label}. {hint}")
