"""How much error each floating-point precision is allowed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tunefleet.model import dtype_name
from tunefleet.workers.accuracy import pytree


class Limits(NamedTuple):
    """The error of each value may be ``relative`` times its own size, plus ``scaled`` times that of its neighbours.

    The second part is for sums that cancel: their result is small, and their rounding error is that of their terms.
    """

    rms: float  # the most that the whole error may be, as a share of the true values
    relative: float
    scaled: float


# By precision, from the finest to the coarsest.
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


def precision_of(dtype: Any) -> str | None:
    """A dtype's name in ``LIMITS``. None for one that is compared exactly, such as an integer."""
    name = dtype_name(dtype)
    return _COMPLEX.get(name) or next((precision for precision in LIMITS if name.startswith(precision)), None)


def coarsest(*precisions: str | None) -> str:
    return max((precision for precision in precisions if precision), key=list(LIMITS).index, default="float64")


def _precisions_in(value: Any) -> list[str]:
    found = (precision_of(getattr(leaf, "dtype", "")) for _, leaf in pytree.leaves(value))
    return [precision for precision in found if precision]


def coarsest_in(value: Any) -> str:
    """The precision of the coarsest tensor in a nested value."""
    return coarsest(*_precisions_in(value))


def input_precision(arguments: Any) -> str:
    """How precise arithmetic on these arguments can be.

    fp8 counts as float16: its products are exact, but tensor cores add them with fewer bits than float32 has.
    """
    return coarsest(*("float16" if "float8" in each else each for each in _precisions_in(arguments)))


@dataclass(frozen=True)
class Tolerance:
    """What a case's results are held to: the user's ``rtol`` and ``atol``, or else one of the ``LIMITS``."""

    rtol: float | None = None
    atol: float | None = None
    inputs: str = "float64"  # their precision
    tf32: bool = False  # float32 products may have been rounded to TF32.

    @property
    def explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def limits_for(self, got_dtype: Any, want_dtype: Any) -> Limits:
        """A result is no more precise than its own dtype, the reference's, or the arithmetic on its inputs."""
        precision = coarsest(precision_of(got_dtype), precision_of(want_dtype))
        computed_in_float64 = precision == "float64" and self.inputs == "float32"  # as both sides have widened them
        if not computed_in_float64:
            precision = coarsest(precision, self.inputs)
        if precision == "float32" and self.tf32:
            precision = "tf32"
        return LIMITS[precision]
