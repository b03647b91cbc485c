"""Compares a result with the reference's, and says which output is wrong, where, and by how much."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunefleet.model import dtype_name
from tunefleet.workers.accuracy import pytree

# Stored with every verdict. Raise it when the default comparison changes.
COMPARISON_VERSION = 1


class Limits(NamedTuple):
    rms: float  # the whole error, over the whole of the true values
    relative: float  # one element's error, over its true value ...
    scaled: float  # ... plus this much of the size of its neighbours, because sums cancel


LIMITS = {
    "float64": Limits(1e-9, 1e-8, 1e-8),
    "float32": Limits(1e-4, 5e-4, 5e-4),
    "tf32": Limits(2e-3, 5e-3, 1e-2),
    "float16": Limits(5e-3, 1e-2, 2e-2),
    "bfloat16": Limits(2e-2, 4e-2, 1e-1),
    "float8_e4m3": Limits(5e-2, 0.14, 1e-1),
    "float8_e5m2": Limits(1e-1, 0.27, 1e-1),
}
_COMPLEX = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}


def precision(dtype: Any) -> str | None:
    """The row of ``LIMITS`` for a dtype. None for one that compares exactly."""
    name = dtype_name(dtype)
    return _COMPLEX.get(name) or next((row for row in LIMITS if name.startswith(row)), None)


def coarsest(*rows: str | None) -> str:
    return max((row or "float64" for row in rows), key=list(LIMITS).index)


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    inputs: str = "float64"  # A result is no more precise than the arithmetic on its inputs.
    tf32: bool = False


def _library(array: Any) -> Any:
    return sys.modules["torch" if pytree.is_torch(array) else "numpy"]


def _is_array(value: Any) -> bool:
    numbers = isinstance(value, list) and pytree.children(value) is None
    scalar = isinstance(value, int | float | complex) or type(value).__module__ == "numpy"
    return numbers or scalar or pytree.is_torch(value)


def _as_array(value: Any, like: Any = None) -> Any:
    import numpy

    if pytree.is_torch(value):
        value = value.detach()
        value = value if value.layout is sys.modules["torch"].strided else value.to_dense()
        return value.to(like.device) if pytree.is_torch(like) else value
    value = numpy.asarray(value)
    return sys.modules["torch"].as_tensor(value, device=like.device) if pytree.is_torch(like) else value


def _widened(array: Any, wide: bool) -> Any:
    if "complex" in str(array.dtype):
        return array
    name = "float64" if wide else "float32"
    return array.to(getattr(sys.modules["torch"], name)) if pytree.is_torch(array) else array.astype(name)


def _scale(size: Any) -> Any:
    """The typical magnitude around each element: its row's or the whole output's, whichever is larger.

    Each row's largest value is left out wherever it occurs, so that an outlier or a mask can't excuse errors elsewhere.
    """
    xp = _library(size)
    rows = size if size.ndim > 1 and size.shape[-1] >= 8 else size.reshape(1, -1)
    rest = rows < xp.amax(rows, -1)[..., None]
    typical = (rows * rest).sum(-1) / (rest.sum(-1) + 1e-9)
    typical = typical.to(size.dtype) if pytree.is_torch(size) else typical.astype(size.dtype)
    return xp.maximum(typical, typical.mean())[..., None] if rows is size else typical[0]


class Expected:
    """A reference's result, which keeps what each comparison with it would otherwise work out again."""

    def __init__(self, want: dict[str, Any], tolerance: Tolerance) -> None:
        self.want, self._tolerance = want, tolerance
        self._bounds: dict[tuple[str, str], _Bound] = {}

    def mismatch(self, got: dict[str, Any]) -> str | None:
        for label, want in self.want.items():
            found = self._tree(label, got[label], want)
            if found:
                return found
        return None

    def _tree(self, label: str, got: Any, want: Any) -> str | None:
        wanted, given = pytree.children(want), pytree.children(got)
        if (isinstance(want, list) and isinstance(got, tuple)) or (isinstance(want, tuple) and isinstance(got, list)):
            wanted, given = dict(enumerate(want)), dict(enumerate(got))
        if wanted is None:
            return self._leaf("output 0" if label == "output" else label, got, want)
        if given is None or given.keys() != wanted.keys():
            return f"{label}: got {_outline(got)}, want {_outline(want)}"
        for name, item in wanted.items():
            # None in a reference's result means that it has no opinion there.
            inner = f"output {name}" if label == "output" else f"{label}[{name!r}]"
            if item is not None and (found := self._tree(inner, given[name], item)):
                return found
        return None

    def _leaf(self, label: str, got: Any, want: Any) -> str | None:
        if not (_is_array(want) and _is_array(got)) or (type(want) in (int, bool) and type(got) in (int, bool)):
            same = _is_array(want) == _is_array(got) and bool(got == want)
            return None if same else f"{label}: got {_outline(got)}, want {_outline(want)}"
        got = _as_array(got, want)
        if (label, str(got.dtype)) not in self._bounds:
            self._bounds[label, str(got.dtype)] = _Bound(_as_array(want, got), got.dtype, self._tolerance)
        found = self._bounds[label, str(got.dtype)].mismatch(got)
        return found and f"{label}: {found}"


def _outline(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"a tensor of shape {tuple(value.shape)}"
    items = pytree.children(value)
    return repr(value)[:80] if items is None else f"a {type(value).__name__} with {list(items)[:8]}"


class _Bound:
    """How far one output of one dtype may be from its reference."""

    def __init__(self, want: Any, dtype: Any, tolerance: Tolerance) -> None:
        self.xp = xp = _library(want)
        self.want, self.allowed, self.special, self.rms_limit = want, None, None, None
        explicit = tolerance.rtol is not None or tolerance.atol is not None
        if not math.prod(want.shape) or precision(want.dtype) is None or not (precision(dtype) or explicit):
            return
        row = coarsest(precision(dtype), precision(want.dtype))
        row = coarsest(row, tolerance.inputs if tolerance.inputs != "float32" or row != "float64" else None)
        limits = LIMITS["tf32" if row == "float32" and tolerance.tf32 else row]
        self.wide = "64" in str(dtype) or "128" in str(dtype)
        self.want = want = _widened(want, self.wide)
        info = xp.finfo(dtype if precision(dtype) else want.dtype)
        size = abs(want)
        finite = xp.isfinite(want)
        if not bool(finite.all()):
            self.special = ~finite
            size = xp.where(finite, size, xp.zeros_like(size))
        self.largest = float(info.max)
        spacing = max(float(info.tiny) * float(info.eps), float(xp.finfo(size.dtype).tiny))
        if explicit:
            self.allowed = size * (tolerance.rtol or 0.0) + (tolerance.atol or 0.0)
            return
        self.allowed = size * limits.relative + _scale(size) * limits.scaled + spacing
        self.unit = float(size.max()) or 1.0  # Dividing by it keeps squares from overflowing or vanishing.
        self.norm = self._norm(size)
        self.rms_limit = limits.rms
        self.rounding = spacing / self.unit * math.sqrt(math.prod(want.shape))

    def _norm(self, size: Any) -> float:
        if 1e-9 < self.unit < 1e9:
            return float(self.xp.linalg.norm(size.reshape(-1))) / self.unit
        return float(self.xp.linalg.norm((size / self.unit).reshape(-1)))

    def mismatch(self, got: Any) -> str | None:
        if tuple(got.shape) != tuple(self.want.shape):
            return f"got shape {tuple(got.shape)}, want {tuple(self.want.shape)}"
        if self.allowed is None:
            differs = got != self.want
            return self._worst(got, differs, differs * 1) if bool(differs.any()) else None
        xp = self.xp
        # torch widens half precision inside the subtraction, which saves a pass.
        half = pytree.is_torch(got) and got.ndim and precision(got.dtype) in ("float16", "bfloat16")
        value = got if half else _widened(got, self.wide)
        error = abs(value - self.want)
        if self.special is not None:
            agree = (value == self.want) | (xp.isnan(value) & xp.isnan(self.want))
            error = xp.where(self.special & agree, xp.zeros_like(error), error)
        if not bool((error <= self.allowed).all()):
            # A true value past the output's range rightly comes out infinite.
            overflowed = (
                xp.isinf(value) & (abs(self.want) > self.largest) & (xp.sign(value.real) == xp.sign(self.want.real))
            )
            error = xp.where(overflowed, xp.zeros_like(error), error)
            bad = ~(error <= self.allowed)
            if bool(bad.any()):
                return self._worst(value, bad, xp.nan_to_num(error / (self.allowed + 1e-37), nan=1e37) * bad)
        if self.rms_limit is not None and (norm := self._norm(error)) > self.rms_limit * self.norm + self.rounding:
            excess = f"relative RMS error {norm / (self.norm or 1):.3g}, allowed {self.rms_limit:g}"
            return f"{excess}; worst {self._place(value, error)}"
        return None

    def _worst(self, got: Any, bad: Any, badness: Any) -> str:
        return f"{int(bad.sum())} of {math.prod(bad.shape)} values are wrong; worst {self._place(got, badness)}"

    def _place(self, got: Any, badness: Any) -> str:
        flat = int(badness.argmax())
        index: list[int] = []
        for extent in reversed(got.shape):
            flat, position = divmod(flat, extent)
            index.insert(0, position)
        value, want = got[tuple(index)].item(), self.want[tuple(index)].item()
        if self.allowed is None:
            return f"at {index}: got {value}, want {want}"
        off = f"off by {abs(value - want):.3g}, allowed {float(self.allowed[tuple(index)]):.3g}"
        return f"at {index}: got {value:.6g}, want {want:.6g} ({off})"
