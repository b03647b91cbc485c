"""Compares a result with the reference's, and says which output is wrong, where, and by how much.

It works on torch tensors and on NumPy arrays. ``xp`` is whichever of the two libraries an array belongs to.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any

from tunefleet.workers.accuracy import pytree
from tunefleet.workers.accuracy.tolerance import Tolerance, precision_of

# Stored with every verdict. Raise it when the default comparison changes, so that stored verdicts are not reused.
COMPARISON_VERSION = 2

_SHORTEST_ROW = 8  # Fewer values than this say too little about their typical size.
# Among very many rounded values, a few land a little past any bound that is tight enough to be of use.
_VALUES_PER_OUTLIER = 100_000
_OUTLIER_EXCESS = 2.0  # times its bound
_OUTLIERS_SHARE_OF_ERROR = 0.5
_EXACT_INTEGERS_FROM = 2**53  # Larger ones are hashes or addresses, and a float can't hold their difference.


def _library(array: Any) -> Any:
    return sys.modules["torch" if pytree.is_torch(array) else "numpy"]


def _is_numeric(value: Any) -> bool:
    """Whether it can be compared as an array."""
    is_list_of_numbers = isinstance(value, list) and pytree.children(value) is None
    is_numpy_or_scalar = (
        isinstance(value, int | float | complex) or pytree.is_numpy(value) or type(value).__module__ == "numpy"
    )
    return is_list_of_numbers or is_numpy_or_scalar or pytree.is_torch(value)


def _as_array(value: Any, like: Any = None) -> Any:
    """A dense array, on the device of ``like`` if that is a tensor."""
    import numpy

    if pytree.is_torch(value):
        value = value.detach()
        if pytree.has_own_memory(value):  # A subclass may change what arithmetic does.
            value = value.as_subclass(sys.modules["torch"].Tensor)
        if value.layout is not sys.modules["torch"].strided:
            value = value.to_dense()
        return value.to(like.device) if pytree.is_torch(like) else value
    value = numpy.asarray(value)
    return sys.modules["torch"].as_tensor(value, device=like.device) if pytree.is_torch(like) else value


def _is_meta(value: Any) -> bool:
    return pytree.is_torch(value) and value.is_meta


def _is_masked(value: Any) -> bool:
    return "numpy.ma" in sys.modules and isinstance(value, sys.modules["numpy.ma"].MaskedArray)


def _mask_of(value: Any) -> Any:
    """True where a cell is masked. An array of another kind has no such cell."""
    import numpy

    return numpy.ma.getmaskarray(value) if _is_masked(value) else numpy.zeros(numpy.shape(value), bool)


def _masked_as_zero(value: Any) -> Any:
    """What lies under a mask is arbitrary."""
    return value.filled(sys.modules["numpy"].zeros((), value.dtype)) if _is_masked(value) else value


def _cast(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if pytree.is_torch(array) else array.astype(dtype)


def _typical_size(size: Any) -> Any:
    """The mean magnitude around each element: its row's or the whole output's, whichever is larger.

    Each row's largest value is left out wherever it occurs, so that an outlier or a mask can't excuse errors elsewhere.
    """
    xp = _library(size)
    has_rows = size.ndim > 1 and size.shape[-1] >= _SHORTEST_ROW
    rows = size if has_rows else size.reshape(1, -1)
    counted = rows < xp.amax(rows, -1)[..., None]
    by_row = _cast((rows * counted).sum(-1) / (counted.sum(-1) + 1e-9), size.dtype)
    if not has_rows:
        return by_row[0]
    return xp.maximum(by_row, by_row.mean())[..., None]


def _outline(value: Any) -> str:
    if _is_meta(value):
        return f"a meta tensor of shape {tuple(value.shape)} and {value.dtype}"
    if hasattr(value, "shape"):
        return f"a tensor of shape {tuple(value.shape)}"
    items = pytree.children(value)
    return repr(value)[:80] if items is None else f"a {type(value).__name__} with {list(items)[:8]}"


class Expected:
    """Holds a reference's outputs by label. It works out each one's error bounds at the first comparison with it."""

    def __init__(self, want: dict[str, Any], tolerance: Tolerance) -> None:
        self.want = want
        self._tolerance = tolerance
        self._bounds: dict[tuple[str, str, bool], _Bounds] = {}  # by label, by the candidate's dtype, and by TF32
        self._has_floats = any(
            isinstance(leaf, float) or precision_of(getattr(leaf, "dtype", "")) for _, leaf in pytree.leaves(want)
        )

    def mismatch(self, got: dict[str, Any], *, tf32: bool = False) -> str | None:
        """The first thing that is wrong with these outputs, if anything is. ``tf32``: either side has used TF32."""
        self._tolerance = dataclasses.replace(self._tolerance, tf32=tf32)
        for label, want in self.want.items():
            if found := self._tree_mismatch(label, got[label], want):
                return found
        return None

    def _tree_mismatch(self, label: str, got: Any, want: Any) -> str | None:
        wanted, given = pytree.children(want), pytree.children(got)
        if (isinstance(want, list) and isinstance(got, tuple)) or (isinstance(want, tuple) and isinstance(got, list)):
            # A list of numbers is one leaf and a tuple of them is not, so take both apart.
            wanted, given = dict(enumerate(want)), dict(enumerate(got))
        if wanted is None:
            return self._leaf_mismatch("output 0" if label == "output" else label, got, want)
        if given is None or given.keys() != wanted.keys():
            return f"{label}: got {_outline(got)}, want {_outline(want)}"
        for name, item in wanted.items():
            if item is None:  # The reference has no opinion there.
                continue
            inner_label = f"output {name}" if label == "output" else f"{label}[{name!r}]"
            if found := self._tree_mismatch(inner_label, given[name], item):
                return found
        return None

    def _leaf_mismatch(self, label: str, got: Any, want: Any) -> str | None:
        too_large_for_an_array = any(type(value) is int and abs(value) >= _EXACT_INTEGERS_FROM for value in (got, want))
        if too_large_for_an_array or not (_is_numeric(want) and _is_numeric(got)):
            if _is_numeric(want) == _is_numeric(got) and got == want:
                return None
            return f"{label}: got {_outline(got)}, want {_outline(want)}"
        if _is_meta(got) or _is_meta(want):  # It has no values, so its outline is all there is to it.
            return None if _outline(got) == _outline(want) else f"{label}: got {_outline(got)}, want {_outline(want)}"
        if _is_masked(got) or _is_masked(want):
            got_mask, want_mask = _mask_of(got), _mask_of(want)
            if got_mask.shape == want_mask.shape and (found := _Exact(want_mask).mismatch(got_mask)):
                return f"the mask of {label}: {found}"
            got, want = _masked_as_zero(got), _masked_as_zero(want)
        got = _as_array(got, like=want)
        which = (label, str(got.dtype), self._tolerance.tf32)
        if which not in self._bounds:
            self._bounds[which] = self._bounds_for(_as_array(want, like=got), got.dtype)
        bounds = self._bounds[which]
        if tuple(got.shape) != tuple(bounds.want.shape):
            return f"{label}: got shape {tuple(got.shape)}, want {tuple(bounds.want.shape)}"
        found = bounds.mismatch(got)
        return None if found is None else f"{label}: {found}"

    def _bounds_for(self, want: Any, got_dtype: Any) -> _Bounds:
        tolerance = self._tolerance
        if math.prod(want.shape) == 0:
            return _Exact(want)
        if precision_of(want.dtype) and (precision_of(got_dtype) or tolerance.explicit):
            return _Approximate(want, got_dtype, tolerance)
        if not tolerance.explicit or "int" not in str(want.dtype):
            return _Exact(want)
        if self._has_floats:  # Then rtol is meant for those. It would excuse a wrong index for being large.
            tolerance = dataclasses.replace(tolerance, rtol=0.0)
        wide = _cast(want, _library(want).float64)
        if not (tolerance.rtol or tolerance.atol) or float(abs(wide).max()) >= _EXACT_INTEGERS_FROM:
            return _Exact(want)
        return _Approximate(wide, wide.dtype, tolerance)


def _index_of_largest(array: Any) -> tuple[int, ...]:
    flat = int(array.argmax())
    index: list[int] = []
    for extent in reversed(array.shape):
        flat, position = divmod(flat, extent)
        index.insert(0, position)
    return tuple(index)


def _count_wrong(wrong: Any) -> str:
    return f"{int(wrong.sum())} of {math.prod(wrong.shape)} values are wrong"


class _Exact:
    """Holds one expected array that must be matched exactly."""

    def __init__(self, want: Any) -> None:
        self.want = want

    def mismatch(self, got: Any) -> str | None:
        differs = got != self.want
        if not differs.any():
            return None
        at = _index_of_largest(_cast(differs, _library(differs).uint8))
        return f"{_count_wrong(differs)}; worst at {list(at)}: got {got[at].item()}, want {self.want[at].item()}"


class _Approximate:
    """Holds one expected array, and how far each value of an output of one dtype may be from it. It never changes."""

    def __init__(self, want: Any, got_dtype: Any, tolerance: Tolerance) -> None:
        xp = self._xp = _library(want)
        limits = tolerance.limits_for(got_dtype, want.dtype)
        is_double = "64" in str(got_dtype) or "128" in str(got_dtype)
        self._working_dtype = xp.float64 if is_double else xp.float32
        self.want = self._widened(want)
        got_format = xp.finfo(got_dtype if precision_of(got_dtype) else self.want.dtype)
        self._largest = float(got_format.max)

        size = abs(self.want)
        finite = xp.isfinite(self.want)
        self._not_finite = None
        if not finite.all():
            self._not_finite = ~finite
            size = xp.where(finite, size, xp.zeros_like(size))

        self._rms_limit: float | None = None
        if tolerance.explicit:
            self._allowed = size * (tolerance.rtol or 0.0) + (tolerance.atol or 0.0)
            return
        # The gap between the output's smallest values. Below that, no relative precision is possible.
        least_step = max(float(got_format.tiny) * float(got_format.eps), float(xp.finfo(size.dtype).tiny))
        self._allowed = size * limits.relative + _typical_size(size) * limits.scaled + least_step
        self._rms_limit = limits.rms
        self._unit = float(size.max()) or 1.0
        self._want_norm = self._norm(size)
        self._rounding_norm = least_step / self._unit * math.sqrt(math.prod(want.shape))

    def _widened(self, array: Any) -> Any:
        return array if "complex" in str(array.dtype) else _cast(array, self._working_dtype)

    def _norm(self, size: Any) -> float:
        """In units of the largest true value. Extreme values are divided first, or their squares would not fit."""
        if 1e-9 < self._unit < 1e9:
            return float(self._xp.linalg.norm(size.reshape(-1))) / self._unit
        return float(self._xp.linalg.norm((size / self._unit).reshape(-1)))

    def mismatch(self, got: Any) -> str | None:
        xp, want = self._xp, self.want
        # torch widens half precision inside the subtraction, which saves a pass over the memory.
        widens_itself = pytree.is_torch(got) and got.ndim and precision_of(got.dtype) in ("float16", "bfloat16")
        if not widens_itself:
            got = self._widened(got)
        error = abs(got - want)
        if self._not_finite is not None:
            same = (got == want) | (xp.isnan(got) & xp.isnan(want))
            error = xp.where(self._not_finite & same, xp.zeros_like(error), error)
        if not (error <= self._allowed).all():
            # A true value past the output's range rightly comes out infinite.
            overflowed = xp.isinf(got) & (abs(want) > self._largest) & (xp.sign(got.real) == xp.sign(want.real))
            error = xp.where(overflowed, xp.zeros_like(error), error)
            wrong = ~(error <= self._allowed)  # Written this way, a NaN error is wrong.
            if wrong.any() and not self._are_rounding_outliers(error, wrong):
                excess = xp.nan_to_num(error / (self._allowed + 1e-37), nan=1e37)
                return f"{_count_wrong(wrong)}; worst {self._describe(got, _index_of_largest(excess * wrong))}"
        if self._rms_limit is None:
            return None
        error_norm = self._norm(error)
        if error_norm > self._rms_limit * self._want_norm + self._rounding_norm:
            rms = f"relative RMS error {error_norm / (self._want_norm or 1):.3g}, allowed {self._rms_limit:g}"
            return f"{rms}; worst {self._describe(got, _index_of_largest(error))}"
        return None

    def _are_rounding_outliers(self, error: Any, wrong: Any) -> bool:
        """Whether the values past their bounds are the tail of the rounding error that the whole output has.

        They must be rare and close, and the output's error must be about the same without them.
        """
        if self._rms_limit is None or int(wrong.sum()) * _VALUES_PER_OUTLIER > math.prod(wrong.shape):
            return False
        if not (error <= _OUTLIER_EXCESS * self._allowed).all():
            return False
        return self._norm(error * wrong) <= _OUTLIERS_SHARE_OF_ERROR * self._norm(error)

    def _describe(self, got: Any, at: tuple[int, ...]) -> str:
        value, want = got[at].item(), self.want[at].item()
        off = f"off by {abs(value - want):.3g}, allowed {float(self._allowed[at]):.3g}"
        return f"at {list(at)}: got {value:.6g}, want {want:.6g} ({off})"


_Bounds = _Exact | _Approximate
