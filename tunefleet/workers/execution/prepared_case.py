"""A case, set up on the device: its inputs, its reference's result, and the check of one run against that."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.workers.accuracy import compare, custom_check, memory, pytree, tolerance
from tunefleet.workers.accuracy.arguments import Arguments, Call
from tunefleet.workers.accuracy.poison import Poison
from tunefleet.workers.accuracy.pytree import Path
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.parameters import bind_params
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.protocol import PinnedCase

Gradients = dict[Path, Any]  # by the path of the argument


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
        with context.staged("import"):
            self.workload = loading.load_workload(pinned_case.case.workload)
        self.params = bind_params(self.workload, pinned_case.case)
        with context.staged("inputs"), context.compiling_here():
            call = loading.build_inputs(self.workload, self.params, seed=seed, device=context.device.torch_device)
            self._backward: Callable[..., tuple[Any, Gradients]] | None = None
            if self.workload.backward:
                from tunefleet.workers.accuracy import gradients

                gradients.require_gradients(call)
                self._backward = gradients.Backward()
            with loading.blaming(f"the input builder {self.workload.name} failed"):
                self.arguments = Arguments(call)
                context.device.synchronize()
        self._expected: compare.Expected | None = None
        self._changed_by_reference: list[Path] = []  # These arguments are outputs too.
        self._checksum: list[int] = []
        self._expected_bytes = 0

    @property
    def size_bytes(self) -> int:
        """The arguments are held clean and as a working copy. A comparison holds a few arrays for each result."""
        return 2 * self.arguments.size_bytes + 4 * self._expected_bytes

    def run(self, operation: Operation, call: Call) -> tuple[Any, Gradients]:
        """The result, and with ``backward`` the gradients."""
        args, kwargs = call
        with operation.intercepting():
            if self._backward is None:
                return operation.function(*args, **kwargs), {}
            return self._backward(operation.function, call)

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

    def _outputs(self, result: Any, gradients: Gradients, call: Call) -> dict[str, Any]:
        """All that is compared after a run, by the labels that messages use."""
        outputs = {"output": result}
        for path in self._changed_by_reference:
            outputs[f"argument {self._argument_name(path)}"] = pytree.at(call, path)
        for path, gradient in gradients.items():
            outputs[f"gradient of {self._argument_name(path)}"] = gradient
        return outputs

    # The expected results

    def expected(self) -> compare.Expected:
        """Runs the reference, the first time that it is called."""
        if self._expected is None:
            copies = Arguments(self.arguments.original)
            call = copies.fresh()
            result, gradients = self._run_reference(call)
            self._changed_by_reference = copies.changed_paths(call)
            outputs = self._outputs(result, gradients, call)
            want = {label: value for label, value in outputs.items() if value is not None}
            if self.workload.reference is not None and self.workload.check is None:
                _require_something_to_compare(want, self.workload.name)
            self._expected = compare.Expected(want, self._tolerance(call))
            self._checksum = memory.checksum((self.arguments.original, want))
            self._expected_bytes = sum(map(len, memory.blocks_of(want).values()))
        return self._expected

    def _run_reference(self, call: Call) -> tuple[Any, Gradients]:
        workload, context = self.workload, self._context
        loading.seed_everything(self.seed)
        if workload.reference is None:
            blaming = loading.blaming(f"what {workload.name} is compared with failed")
            with context.compiling_here(), blaming, Poison().active():
                return self.run(self._substitute(self), call)
        blaming = loading.blaming(f"the reference of {workload.name} failed")
        with context.staged("reference"), context.compiling_here(), blaming:
            outcome = self.run(Operation(workload.reference), call)
            context.device.synchronize()
        return outcome

    def _tolerance(self, call: Call) -> tolerance.Tolerance:
        rtol, atol = self.workload.rtol, self.workload.atol
        if rtol is None and atol is None:
            rtol, atol = self._pinned_case.tolerance
        return tolerance.Tolerance(
            rtol, atol, inputs=tolerance.input_precision(call), tf32=self._context.device.has_tf32
        )

    def intact(self) -> bool:
        """Whether the clean inputs and the expected results have escaped stray writes."""
        return self._checksum == memory.checksum((self.arguments.original, self.expected().want))

    # Checking a candidate

    def check(self, operation: Operation, poison_variant: int = 0) -> Verdict:
        """Runs a candidate on clean inputs. What it raises is passed on."""
        call = self.arguments.fresh()
        with Poison(poison_variant).active() as poison:
            result, gradients = self.run(operation, call)
        self._context.device.synchronize()
        expected = self.expected()
        on_device = self.arguments.on_device() or memory.any_on_device(memory.blocks_of(result))
        if memory.breached(self.arguments.guards + poison.guards):
            self.arguments.refill_guards()
            return Verdict("it wrote past the end of an argument or of a tensor that it allocated", on_device)
        got = self._outputs(result, gradients, call)
        if self.workload.check is not None:
            return Verdict(custom_check.mismatch(self.workload.check, got, expected.want), on_device)
        return Verdict(expected.mismatch(got), on_device, tolerance.coarsest_in(result))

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
