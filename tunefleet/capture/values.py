"""Describes a tensor's values for a recording: indices and masks as they are, and the rest by its distribution."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable
from typing import Any

import numpy

from tunefleet.capture import addresses
from tunefleet.recording.values import PROBABILITIES
from tunefleet.workers.accuracy import pytree

MAX_KEPT_ELEMENTS = 1 << 24
_SAMPLED_ELEMENTS = 1 << 15
_DIGITS = 3  # The figures are rounded, so that none is one of the user's values.
# Memory that was never written holds bits of other dtypes, which read as floats of any size.
_LARGEST_PLAUSIBLE = 1e12
_MOST_SENTINELS = 16  # An index tensor may mark cells with a few special values, such as the largest integer.
_MASKED_BELOW = -1e4  # An additive mask has zero and a very negative number.
# By the size of an integer in bytes, the magnitude from which it looks like packed bits rather than an index.
_PACKED_FROM = {4: 1 << 28, 8: 1 << 48}
_PACKED_IF_NEGATIVE_FROM = 1 << 16  # A relative position may be negative, but not by much.

Keep = Callable[[bytes], str]  # stores bytes, and returns the name of their blob


def on_host(array: Any) -> Any:
    """As a NumPy array. Floats that NumPy lacks become float32."""
    if not pytree.is_torch(array):
        return numpy.asarray(array)
    host = array.cpu()
    return (host.float() if host.is_floating_point() and host.element_size() < 4 else host).numpy()


def element_bytes(array: Any) -> bytes:
    """In row-major order."""
    if not pytree.is_torch(array):
        return numpy.asarray(array).tobytes()
    import torch

    return bytes(array.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())


def _thinned(array: Any) -> Any:
    """A view of evenly spread elements. Odd steps keep it from falling into step with a kernel's tiles."""
    while (elements := math.prod(array.shape)) > _SAMPLED_ELEMENTS:
        longest = max(range(array.ndim), key=lambda axis: array.shape[axis])
        step = math.ceil(elements / _SAMPLED_ELEMENTS) | 1
        array = array[(slice(None),) * longest + (slice(None, None, step),)]
    return array


def looks_uniform(array: Any) -> bool:
    sample = on_host(_thinned(array)).ravel()
    return bool((sample == sample[0]).all())


def describe(array: Any, keep: Keep) -> dict[str, Any]:
    sample = on_host(_thinned(array)).ravel()
    if sample.dtype.kind == "c":
        return _quantiles(sample.real)
    is_float = sample.dtype.kind == "f"
    if _is_data(sample) and not (is_float and _may_be_mask(sample)):
        return _quantiles(sample) if is_float or sample.itemsize == 1 else {"kind": "bits"}
    if math.prod(array.shape) > MAX_KEPT_ELEMENTS:
        return _constant(sample) or _quantiles(sample)
    whole = on_host(array).ravel()
    if constant := _constant(whole):
        return constant
    if not is_float:
        return {"kind": "kept", "blob": keep(addresses.cleared(whole).tobytes())}
    if _is_mask(whole):
        return {"kind": "kept", "blob": keep(element_bytes(array))}
    return _quantiles(whole if whole.size <= _SAMPLED_ELEMENTS else numpy.append(sample, [whole.min(), whole.max()]))


def _is_data(sample: Any) -> bool:
    """Whether these may be weights or activations. Integers may, when they are quantised or packed."""
    if sample.dtype.kind == "f":
        return True
    if sample.dtype.kind == "b" or (sample[1:] >= sample[:-1]).all():  # Offsets are sorted.
        return False
    if sample.itemsize == 1:
        return bool(((sample != 0) & (sample != 1)).any())
    if sample.itemsize == 2:  # An index of this size can be as large as any, but is rarely negative.
        unlike_indices = sample[sample.view("int16") < 0]
    else:
        wide = sample.astype(float)
        unlike_indices = sample[(abs(wide) >= _PACKED_FROM[sample.itemsize]) | (wide <= -_PACKED_IF_NEGATIVE_FROM)]
    return 3 * unlike_indices.size > sample.size and numpy.unique(unlike_indices).size > _MOST_SENTINELS


def _may_be_mask(sample: Any) -> bool:
    return bool(numpy.unique(sample).size <= 2)


def _is_mask(values: Any) -> bool:
    others = values[values != 0]
    return bool((others == others[0]).all() and (others[0] == 1 or others[0] <= _MASKED_BELOW))


def _constant(values: Any) -> dict[str, Any] | None:
    first = values[0].item()
    same = numpy.isnan(values) if math.isnan(first) else values == first
    if not same.all():
        return None
    if isinstance(first, float) and math.isfinite(first) and not first.is_integer():
        first = float(f"{first:.{_DIGITS}g}")
    return {"kind": "constant", "value": 0 if addresses.among(values[:1]).any() else first}


def _quantiles(sample: Any) -> dict[str, Any]:
    values = sample.astype(float)
    values = values[numpy.isfinite(values)]
    plausible = values[abs(values) <= _LARGEST_PLAUSIBLE]
    if 2 * plausible.size >= values.size:
        values = plausible
    if not values.size:
        return {"kind": "constant", "value": 0}
    points = numpy.quantile(values, PROBABILITIES).tolist()
    # Large half-precision values are all whole, which says nothing.
    is_whole = sample.dtype.kind != "f" or bool((values == values.round()).all() and abs(values).min() < 128)
    return {"kind": "quantiles", "points": points if is_whole else _rounded(points), "whole": is_whole}


def _rounded(points: list[float]) -> list[float]:
    """The ends are rounded inwards, since a kernel may need its inputs to be below one, say, or above zero."""
    low, high = points[0], points[-1]
    digits = _DIGITS
    if high > low:  # A narrow range that is far from zero needs more.
        digits += max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))))

    def rounded(value: float, way: str) -> float:
        return float(decimal.Context(digits, way).create_decimal_from_float(value))

    low, high = sorted([rounded(low, decimal.ROUND_CEILING), rounded(high, decimal.ROUND_FLOOR)])
    return [min(max(rounded(point, decimal.ROUND_HALF_EVEN), low), high) for point in points]
