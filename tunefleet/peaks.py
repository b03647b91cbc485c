"""The vendors' peak rates of common data-centre GPUs, to which ``explain`` compares a kernel's."""

from __future__ import annotations

from tunefleet.model import Target

# Dense 16-bit TFLOP/s, and GB/s of memory. The first name that a device model matches counts.
_PEAKS = {
    "h100 pcie": (756, 2000),
    "h100 nvl": (835, 3900),
    "h100": (989, 3350),
    "h200 nvl": (835, 4800),
    "h200": (989, 4800),
    "b200": (2250, 8000),
    "a100 40gb": (312, 1555),
    "a100 80gb pcie": (312, 1935),
    "a100 80gb": (312, 2039),
    "a10": (125, 600),
    "l4": (121, 300),
    "l40s": (362, 864),
    "mi300x": (1307, 5300),
}
_RATE_BY_DTYPE = {"float16": 1, "bfloat16": 1, "float32": 0.5, "float8": 2, "int8": 2}  # float32 as TF32


def _peaks(target: Target) -> tuple[int, int] | None:
    return next((peaks for name, peaks in _PEAKS.items() if target.matches(name)), None)


def peak_tflops(target: Target, dtype: str) -> float | None:
    """Of its matrix units, for inputs of this dtype."""
    peaks, rate = _peaks(target), _RATE_BY_DTYPE.get(dtype.partition("_")[0])
    return peaks[0] * rate if peaks and rate else None


def peak_gbps(target: Target) -> float | None:
    peaks = _peaks(target)
    return peaks[1] if peaks else None
