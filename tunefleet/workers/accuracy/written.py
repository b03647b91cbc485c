"""Compares the tensors that two configs of a recorded call have written to.

A recording does not say which arguments are outputs, and an output's unwritten cells hold anything. So what counts is
what a run has changed. Some of that may be scratch, such as one partial sum for each tile, which configs lay out
differently by design.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunefleet.workers.accuracy import compare, pytree
from tunefleet.workers.accuracy.tolerance import Tolerance, precision_of

_LEAST_CELL_RATIO = 1.2  # Two layouts differ if one writes this many times the other's cells.
_LEAST_DIFFERENCE = 0.1  # of the values in the cells that both write
_MOST_LEFT_IN_TOTALS = 0.02  # of the cells' differences, if those are to count as cancelling
_LEAST_UNWRITTEN = 1 / 8  # of a buffer, if it is to count as sized for more than one config needs
_MOST_COUNTERS = 4096
_ROUNDING = 1e-3


def _bits(array: Any) -> Any:
    if pytree.is_torch(array):
        return array.view(getattr(sys.modules["torch"], f"int{8 * array.itemsize}"))
    return array.view(f"i{array.itemsize}")


def changed_cells(after: Any, before: Any) -> Any:
    return _bits(after) != _bits(before)


def _library(array: Any) -> Any:
    return sys.modules["torch" if pytree.is_torch(array) else "numpy"]


def _as_floats(array: Any) -> Any:
    if "complex" in str(array.dtype):
        return abs(array)
    if pytree.is_torch(array):
        return array if array.dtype is sys.modules["torch"].float64 else array.float()
    return array.astype("float64")


def _only(cells: Any, array: Any) -> Any:
    """The array as floats, with zero outside these cells."""
    floats = _as_floats(array)
    return _library(array).where(cells, floats, _library(array).zeros_like(floats))


def _norm(array: Any) -> float:
    return float(_library(array).linalg.norm(array.reshape(-1)))


def is_zero(array: Any) -> bool:
    return not _as_floats(array).any()


def is_finite(array: Any, cells: Any = None) -> bool:
    """Minus infinity in a few cells is a usual result, as for a row that is masked out."""
    if not precision_of(getattr(array, "dtype", "")) or not math.prod(array.shape):
        return not isinstance(array, float) or math.isfinite(array)
    if not pytree.is_torch(array):
        array = sys.modules["numpy"].asarray(array)
    values = _as_floats(array) if cells is None else _only(cells, array)
    written = math.prod(array.shape) if cells is None else int(cells.sum())
    return bool((values < math.inf).all()) and 2 * int((values == -math.inf).sum()) <= written


@dataclass(frozen=True)
class Difference:
    """How one tensor differs between two configs.

    With one partial sum for each tile, two tile sizes may leave [3, 7, -, -] and [1, 2, 3, 4]. That is another layout
    with the same totals. Partial maxima, [2, 4, -, -] against [1, 2, 3, 4], are only another layout, which a bug can
    look like too.
    """

    name: str
    problem: str
    other_layout: bool = False  # They write different numbers of cells, and other values in the cells that both write.
    same_totals: bool = False  # They split the same sums differently.
    is_counter: bool = False  # It is a few integers that go from zero to one count, and is not the only output.


class Written:
    """Holds what one run has left in the tensors that it wrote to. It never changes."""

    def __init__(self, before: Mapping[str, Any], after: Mapping[str, Any], tolerance: Tolerance) -> None:
        """``before`` has every tensor, and ``after`` those whose memory has changed."""
        self._before = before
        self.after = after
        self.cells = {name: changed_cells(array, before[name]) for name, array in after.items()}
        self._is_partial = {name: not bool(cells.all()) for name, cells in self.cells.items()}
        self._expected = {
            name: compare.Expected({name: self._without_leftovers(name, array)}, tolerance)
            for name, array in after.items()
        }

    def _without_leftovers(self, name: str, array: Any) -> Any:
        """Where this run wrote nothing, the change since ``before``. Large leftovers would loosen the tolerance."""
        if not self._is_partial[name] or not precision_of(array.dtype) or "complex" in str(array.dtype):
            return array
        floats = _as_floats(array)
        kept = _library(array).where(self.cells[name], floats, floats - _as_floats(self._before[name]))
        return kept.to(array.dtype) if pytree.is_torch(array) else kept.astype(array.dtype)

    def differences(self, tensors: Mapping[str, Any], *, tf32: bool) -> list[Difference]:
        """``tensors`` are as another run has left them."""
        found = []
        for name, expected in self._expected.items():
            if problem := expected.mismatch({name: self._without_leftovers(name, tensors[name])}, tf32=tf32):
                found.append(self._explain(name, tensors[name], problem))
        return found

    def _explain(self, name: str, other: Any, problem: str) -> Difference:
        before = self._before[name]
        is_small_integers = not precision_of(before.dtype) and math.prod(before.shape) <= _MOST_COUNTERS
        if is_small_integers and len(self.after) > 1 and not before.any():
            counts = self.after[name][self.cells[name]]
            if (counts == counts[:1]).all():
                return Difference(name, problem, is_counter=True)
        own_cells, other_cells = self.cells[name], changed_cells(other, self._before[name])
        common = own_cells & other_cells
        own_common = _only(common, self.after[name])
        if not _norm(_only(common, other) - own_common) > _LEAST_DIFFERENCE * _norm(own_common):
            return Difference(name, problem)  # One of them has left part of the work out.
        same_totals = _have_same_totals(_only(own_cells, self.after[name]), _only(other_cells, other))
        fewer, more = sorted([int(own_cells.sum()), int(other_cells.sum())])
        has_spare_room = int(own_cells.sum()) <= (1 - _LEAST_UNWRITTEN) * math.prod(own_cells.shape)
        other_layout = more >= _LEAST_CELL_RATIO * fewer and (same_totals or has_spare_room)
        return Difference(name, problem, other_layout=other_layout, same_totals=same_totals)


def _have_same_totals(one: Any, other: Any) -> bool:
    """Whether the differences cancel along some axis, for no duller reason than a shuffle or a normalisation."""
    if math.isclose(_norm(one), _norm(other), rel_tol=_ROUNDING):
        return False
    limit = _MOST_LEFT_IN_TOTALS * _norm(one - other)
    for axis in (*range(one.ndim), tuple(range(one.ndim))):
        totals = one.sum(axis).reshape(-1)
        if _norm(totals - other.sum(axis).reshape(-1)) <= limit:
            is_normalised = any(float(abs(totals - usual).max()) < 10 * _ROUNDING for usual in (0, 1))
            return not is_normalised
    return False
