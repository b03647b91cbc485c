"""A case, set up on the device: its inputs, its reference's result, and the check of one run against that."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Case
from tunefleet.workers.accuracy import compare, memory, pytree
from tunefleet.workers.accuracy.arguments import Arguments, Call
from tunefleet.workers.accuracy.poison import Poison
from tunefleet.workers.blame import machine_fault, message_of, out_of_memory
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.context import Context

Function = Callable[..., Any]


@dataclass(frozen=True)
class Checked:
    problem: str | None
    on_device: bool  # some tensor that it took or gave is on the accelerator
    precision: str = "float64"  # of its coarsest output


class PreparedCase:
    def __init__(
        self, context: Context, case: Case, stand_in: Callable[[], Function], seed: int, limits: tuple[Any, Any]
    ) -> None:
        """``stand_in`` gives what to compare with, and ``limits`` its tolerance, if there is no reference."""
        self._context, self._stand_in, self.seed, self._limits = context, stand_in, seed, limits
        with context.staged("import"):
            self.workload = loading.load_workload(case.workload)
        self.params = loading.bind_params(self.workload, case)
        with context.staged("inputs"), context.deferring(False):
            call = loading.build_inputs(self.workload, self.params, seed, context.device.torch_device)
            self._backward: Any = None
            if self.workload.backward:
                from tunefleet.workers.accuracy import gradients

                gradients.mark_leaves(call)
                self._backward = gradients.Backward()
            with loading.blaming(f"the input builder {self.workload.name} failed"):
                self.arguments = Arguments(call)
                context.device.synchronize()
        self._expected: compare.Expected | None = None
        self._compared: list[tuple[Any, ...]] = []
        self._checksum: list[int] = []
        self._want_bytes = 0

    @property
    def size_bytes(self) -> int:
        return 2 * self.arguments.size_bytes + 4 * self._want_bytes

    def run(self, function: Function, call: Call) -> tuple[Any, dict[tuple[Any, ...], Any]]:
        """The result, and with ``backward`` the gradients."""
        if self._backward is None:
            return function(*call[0], **call[1]), {}
        outcome: tuple[Any, dict[tuple[Any, ...], Any]] = self._backward(function, call)
        return outcome

    def _name(self, path: tuple[Any, ...]) -> str:
        part, name, *rest = path
        with contextlib.suppress(ValueError, TypeError, IndexError):
            parameter = list(inspect.signature(self.workload.function).parameters.values())[name]
            name = name if part or parameter.kind is parameter.VAR_POSITIONAL else parameter.name
        return f"{name}{''.join(f'[{step!r}]' for step in rest)}"

    def _labelled(self, result: Any, gradients: dict[tuple[Any, ...], Any], call: Call) -> dict[str, Any]:
        parts = {"output": result}
        parts.update({f"argument {self._name(path)}": pytree.at(call, path) for path in self._compared})
        parts.update({f"gradient of {self._name(path)}": gradient for path, gradient in gradients.items()})
        return parts

    def expected(self) -> compare.Expected:
        """Runs the reference, once."""
        if self._expected is None:
            workload, device = self.workload, self._context.device
            copies = Arguments(self.arguments.original)
            call = copies.fresh()
            if workload.reference is None:
                loading.seed_everything(self.seed)
                blame = loading.blaming(f"what {workload.name} is compared with failed")
                with self._context.deferring(False), blame, Poison().active():
                    result, gradients = self.run(self._stand_in(), call)
            else:
                with self._context.staged("reference"), self._context.deferring(False):
                    loading.seed_everything(self.seed)
                    with loading.blaming(f"the reference of {workload.name} failed"):
                        result, gradients = self.run(workload.reference, call)
                        device.synchronize()
            self._compared = copies.changed_paths(call)
            want = {label: v for label, v in self._labelled(result, gradients, call).items() if v is not None}
            if workload.reference is not None and workload.check is None:
                _refuse_empty(want, workload.name)
            rows = [compare.precision(getattr(leaf, "dtype", "")) for _, leaf in pytree.leaves(call)]
            # Products of fp8 values are exact in the accumulator, but tensor cores add them with fewer bits.
            inputs = compare.coarsest(*("float16" if row and "float8" in row else row for row in rows), None)
            rtol, atol = (
                self._limits if workload.rtol is None and workload.atol is None else (workload.rtol, workload.atol)
            )
            tolerance = compare.Tolerance(rtol, atol, inputs, device.has_tf32)
            self._expected = compare.Expected(want, tolerance)
            self._checksum = memory.checksum((self.arguments.original, want))
            self._want_bytes = sum(map(len, memory.blocks_of(want).values()))
        return self._expected

    def intact(self) -> bool:
        """Whether the clean inputs and the reference's result have escaped stray writes."""
        return self._checksum == memory.checksum((self.arguments.original, self.expected().want))

    def check(self, function: Function, poison: int = 0) -> Checked:
        """Runs a candidate on clean inputs. What it raises is passed on."""
        call = self.arguments.fresh()
        with Poison(poison).active() as fresh:
            result, gradients = self.run(function, call)
        self._context.device.synchronize()
        expected = self.expected()
        on_device = self.arguments.on_device() or any(k not in ("cpu", "numpy") for k, _ in memory.blocks_of(result))
        if memory.breached(self.arguments.guards + fresh.guards):
            self.arguments.mend_guards()
            return Checked("it wrote past the end of an argument or of a tensor that it allocated", on_device)
        got = self._labelled(result, gradients, call)
        if self.workload.check is None:
            dtypes = (getattr(leaf, "dtype", "") for _, leaf in pytree.leaves(result))
            return Checked(expected.mismatch(got), on_device, compare.coarsest(None, *map(compare.precision, dtypes)))
        return Checked(self._users_check(self.workload.check, got, expected.want), on_device)

    def clobbered(self) -> frozenset[str]:
        """The arguments that the last run changed and the reference does not. Blank ones count as scratch space."""
        paths = (path for path in self.arguments.changed_arrays() if path not in self._compared)
        return frozenset(self._name(path) for path in paths if not _is_blank(pytree.at(self.arguments.original, path)))

    def _users_check(self, check: Callable[[Any, Any], Any], got: dict[str, Any], want: dict[str, Any]) -> str | None:
        """The user's check sees the result, and then each changed argument and each gradient in turn."""
        for label in want or ["output"]:
            try:
                verdict = check(got[label], want.get(label))
            except Exception as error:
                if machine_fault(error) or out_of_memory(error):
                    raise
                return f"{'output 0' if label == 'output' else label}: check raised {message_of(error)}"
            # Someone will pass torch.allclose, which reports by returning.
            if not _all(verdict):
                return f"{'output 0' if label == 'output' else label}: check returned False"
        return None


def _is_blank(array: Any) -> bool:
    flat = array.reshape(-1)
    return bool(((flat == flat[0]) | (flat != flat)).all())


def _all(verdict: Any) -> bool:
    """False if there is a False anywhere in it."""
    if isinstance(verdict, list | tuple):
        return all(map(_all, verdict))
    if "bool" not in str(getattr(verdict, "dtype", type(verdict))):
        return True
    return bool(verdict if isinstance(verdict, bool) else verdict.all())


def _refuse_empty(want: dict[str, Any], name: str) -> None:
    """A comparison that nothing could fail must not pass for a check."""
    if all(leaf is None for _, leaf in pytree.leaves(want)):
        raise BadInput(f"the reference of {name} returns nothing and changes no argument, so nothing can be checked")
    for label, value in want.items():
        for _, leaf in pytree.leaves(value):
            if memory.raw_bytes(leaf) is not None and 0 not in leaf.shape and bool((leaf != leaf).all()):
                hint = "Is an input made with empty(), or out of the function's domain?"
                raise BadInput(f"the reference of {name} gives only NaN for its {label}. {hint}")
