"""Tells memory addresses from other integers. An address means nothing in another process, so it is never replayed."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy

LEAST = 1 << 32  # Below this an integer is likelier to be a size or an index.
_LEAST_IN_HEAP = 1 << 22  # The heap of a program that is linked for a fixed address starts above this.
_HEAP_ALIGNMENT = 16
# Linux maps devices' memory between these, whether or not the process's own map shows it.
_DEVICE_RANGE = (0x7E00_0000_0000, 0x8000_0000_0000)


def _mapped_ranges() -> Any:
    """The starts and ends of this process's mappings, in order."""
    edges: list[int] = []
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        edges = [int(edge, 16) for line in maps for edge in line.split(maxsplit=1)[0].split(b"-")]
    return numpy.array(edges, "uint64")


def among(values: Any) -> Any:
    """Which of a NumPy array's values are addresses."""
    if values.dtype.kind not in "iu" or values.itemsize != 8 or not values.size or values.max() < _LEAST_IN_HEAP:
        return numpy.zeros(values.shape, bool)
    unsigned = values.astype("uint64")
    is_mapped = numpy.searchsorted(_mapped_ranges(), unsigned, side="right") % 2 == 1
    if (is_mapped & (unsigned % _HEAP_ALIGNMENT == 0) | (unsigned == 0)).all():
        return is_mapped
    low, high = _DEVICE_RANGE
    return (is_mapped & (unsigned >= LEAST)) | ((low <= unsigned) & (unsigned < high))


def cleared(values: Any) -> Any:
    """With zero in place of each address."""
    found = among(values)
    return numpy.where(found, 0, values).astype(values.dtype) if found.any() else values
