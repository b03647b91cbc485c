"""A sample of a recording, set up on the device. Each config is compared with the kernel's first that runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tunefleet.runtime.workload import Workload, workload
from tunefleet.workers.accuracy import compare, memory, pytree, tolerance
from tunefleet.workers.accuracy.arguments import Arguments, Call
from tunefleet.workers.accuracy.poison import Poison
from tunefleet.workers.accuracy.written import Difference, Written, is_finite, is_zero
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.pinning import Operation
from tunefleet.workers.execution.prepared_case import PreparedCase
from tunefleet.workers.protocol import PinnedCase

if TYPE_CHECKING:
    from tunefleet.workers.replay.kernels import Replayed


def _replayed(call: Call) -> Replayed:
    (replayed,), _ = call
    return replayed


def _other_dtype(got: dict[str, Any], want: dict[str, Any]) -> str | None:
    """The program goes on with what a call returns, so a config may not change its dtype."""
    for path, wanted in pytree.leaves(want):
        given = pytree.at(got, path)
        if hasattr(wanted, "dtype") and hasattr(given, "dtype") and given.dtype != wanted.dtype:
            return f"it returns {given.dtype}, and the kernel's first config returns {wanted.dtype}"
    return None


class Result(NamedTuple):
    """All that one run gave."""

    returned: compare.Expected
    written: Written
    used_tf32: bool


class RecordedCase(PreparedCase):
    """Holds a sample's rebuilt arguments, and what the kernel's own config makes of them."""

    def __init__(
        self, context: Context, pinned_case: PinnedCase, *, seed: int, substitute: Callable[[PreparedCase], Operation]
    ) -> None:
        self._written: Written | None = None
        self._written_checksum: list[int] = []
        self.is_surveyed = False  # A survey has found it fair to judge configs by the first.
        self._unused: dict[str, bool] = {}  # for each tensor that some config overwrites, and the first does not
        super().__init__(context, pinned_case, seed=seed, substitute=substitute)
        self._before = _replayed(self.arguments.original).tensors

    def _load_workload(self) -> Workload:
        case, replay = self._pinned_case.case, self._pinned_case.replay
        assert replay is not None
        self.kernel = kernel = loading.load_recorded_kernel(self._context, case.workload)
        self.sample = sample = kernel.sample(str(case.params.get("call")))

        def recorded_call(call: str, shape: str) -> tuple[Replayed]:
            return (kernel.arguments(sample, scale_down=replay.scaled_down),)

        return workload(functools.partial(kernel.call, sample["entry"]))(recorded_call)

    @property
    def size_bytes(self) -> int:
        return super().size_bytes + 2 * self.arguments.size_bytes

    # The expected results

    def _note_changes(self, copies: Arguments, call: Call) -> None:
        """Tensors are compared by ``Written``. A launch's other arguments are only changed by its config's hook."""
        self._written = self._written_in(copies, call)
        self._written_checksum = memory.checksum(self._written.after)
        arrays = copies.changed_arrays()
        paths = copies.changed_paths(call) if self.kernel.is_host_code else []
        self._changed_by_reference = [path for path in paths if path not in arrays]

    def _written_in(self, arguments: Arguments, call: Call) -> Written:
        after = _replayed(call).tensors
        changed = {name: after[name] for name in self._names_changed(arguments)}
        return Written(self._before, changed, tolerance.Tolerance(inputs=self._input_precision))

    def _names_changed(self, arguments: Arguments) -> list[str]:
        """Of the tensors whose memory has been written to, through them or through others."""
        changed = {id(pytree.at(arguments.original, path)) for path in arguments.changed_arrays()}
        return [name for name, array in self._before.items() if id(array) in changed]

    def own_result(self) -> Result:
        returned = self.expected()
        assert self._written is not None
        return Result(returned, self._written, self._reference_used_tf32)

    def intact(self) -> bool:
        return super().intact() and self._written_checksum == memory.checksum(self.own_result().written.after)

    def gives_anything(self) -> bool:
        own = self.own_result()
        return bool(own.written.after) or any(leaf is not None for _, leaf in pytree.leaves(own.returned.want))

    def gives_only_zeros(self) -> bool:
        own = self.own_result()
        outputs = [leaf for _, leaf in pytree.leaves((own.returned.want, own.written.after)) if hasattr(leaf, "shape")]
        return bool(outputs) and all(map(is_zero, outputs))

    def gives_finite_values(self) -> bool:
        own = self.own_result()
        returned = (is_finite(leaf) for _, leaf in pytree.leaves(own.returned.want))
        written = (is_finite(array, own.written.cells[name]) for name, array in own.written.after.items())
        return all(returned) and all(written)

    # Checking a candidate

    def _mismatch(self, got: dict[str, Any], call: Call, *, tf32: bool) -> str | None:
        if problem := super()._mismatch(got, call, tf32=tf32) or _other_dtype(got, self.expected().want):
            return problem
        differences = self._without_scratch(self.own_result(), _replayed(call).tensors, tf32=tf32)
        if differences:
            return differences[0].problem
        overwritten = [
            name for name in self._names_changed(self.arguments) if name not in self.own_result().written.after
        ]
        needed = next((name for name in overwritten if not self._is_unused(name)), None)
        return None if needed is None else f"it overwrites {needed}, which the kernel's first config only reads"

    def _without_scratch(self, result: Result, tensors: dict[str, Any], *, tf32: bool) -> list[Difference]:
        """Partial sums in another layout are passed over, as long as some other output is left to go by."""
        differences = result.written.differences(tensors, tf32=tf32)
        scratch = {each.name for each in differences if each.other_layout and each.same_totals}
        others = (cells.any() for name, cells in result.written.cells.items() if name not in scratch)
        if not scratch or not (result.returned.want or any(others)):
            return differences
        for name in scratch:
            self._context.note(f"{self.kernel.name}: {name} is not compared, since its layout depends on the config")
        return [each for each in differences if each.name not in scratch]

    def _is_unused(self, name: str) -> bool:
        """Whether the first config does without a tensor, as it may do without the workspace that another needs."""
        array = self._before[name]
        if name not in self._unused:
            # A poisoned index could crash the kernel, so integers count as unused if they are zeros, as locks are.
            is_float = tolerance.precision_of(array.dtype) is not None
            self._unused[name] = self._ignores_poison_in(name) if is_float else not array.any()
        return self._unused[name]

    def _ignores_poison_in(self, name: str) -> bool:
        copies = Arguments(self.arguments.original)
        call = copies.fresh()
        Poison().poison_in_place(_replayed(call).tensors[name])
        return not self.differences(self.own_result(), self._substitute(self), call)

    # Comparing any two configs

    def result_of(self, operation: Operation) -> Result:
        copies = Arguments(self.arguments.original)
        call = copies.fresh()
        got, used_tf32 = self._run_poisoned(operation, call)
        returned = compare.Expected(got, tolerance.Tolerance(inputs=self._input_precision))
        return Result(returned, self._written_in(copies, call), used_tf32)

    def differences(self, result: Result, operation: Operation, call: Call | None = None) -> list[Difference]:
        """Runs an operation, and compares it with an earlier result. ``call`` is by default the clean arguments."""
        call = call or self.arguments.fresh()
        got, used_tf32 = self._run_poisoned(operation, call)
        tf32 = used_tf32 or result.used_tf32
        got = {label: got.get(label) for label in result.returned.want}
        if problem := result.returned.mismatch(got, tf32=tf32) or _other_dtype(got, result.returned.want):
            return [Difference("what it returns", problem)]
        return self._without_scratch(result, _replayed(call).tensors, tf32=tf32)

    def _run_poisoned(self, operation: Operation, call: Call) -> tuple[dict[str, Any], bool]:
        with Poison().active():
            run = self._run_to_compare(operation, call)
        self._context.device.synchronize()
        got = {label: value for label, value in self._outputs(run, call).items() if value is not None}
        self._clear_unwritten(got)
        return got, run.used_tf32
