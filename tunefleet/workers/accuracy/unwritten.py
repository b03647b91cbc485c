"""Finds the cells that a reference leaves unwritten, such as a buffer's padding, so that they are not compared."""

from __future__ import annotations

import math
import sys
from typing import Any

from tunefleet.workers.accuracy import memory, pytree
from tunefleet.workers.accuracy.poison import looks_poisoned
from tunefleet.workers.accuracy.pytree import Path

Masks = dict[Path, Any]  # True where a cell is unwritten, by the path of the array within the labelled outputs


def _arrays(outputs: dict[str, Any]) -> dict[Path, Any]:
    return {
        path: leaf.detach() if pytree.is_torch(leaf) else sys.modules["numpy"].asarray(leaf)
        for path, leaf in pytree.leaves(outputs)
        if memory.raw_bytes(leaf) is not None and (pytree.is_torch(leaf) or leaf.dtype.kind in "bfciu")
    }


def _is_bool(array: Any) -> bool:
    return "bool" in str(array.dtype)


def shows_poison(outputs: dict[str, Any], variant: int) -> bool:
    return any(looks_poisoned(array, variant).any() for array in _arrays(outputs).values() if not _is_bool(array))


def holds_poison(outputs: dict[str, Any], variant: int) -> bool:
    """Whether some cell may be unwritten. Any bool may be: only ``find`` can tell its poison from a result."""
    return any(map(_is_bool, _arrays(outputs).values())) or shows_poison(outputs, variant)


def find(first: dict[str, Any], second: dict[str, Any]) -> Masks:
    """The cells that follow the poison. ``first`` and ``second`` are the reference's outputs under its two variants."""
    masks = {}
    seconds = _arrays(second)
    for path, array in _arrays(first).items():
        other = seconds.get(path)
        if other is None or other.shape != array.shape:
            continue
        mask = array != other
        if not _is_bool(array):  # A bool that was computed from poison may have either value.
            both_nan = (array != array) & (other != other)
            mask = mask & looks_poisoned(array, 0) & ~both_nan
        if mask.any():
            masks[path] = mask
    return masks


def count(masks: Masks) -> int:
    return sum(int(mask.sum()) for mask in masks.values())


def cells_in(outputs: dict[str, Any]) -> int:
    """A value that is not an array counts as one."""
    return sum(math.prod(getattr(leaf, "shape", ())) for _, leaf in pytree.leaves(outputs) if leaf is not None)


def clear(outputs: dict[str, Any], masks: Masks) -> None:
    """Sets the unwritten cells to zero, in place. An output of another shape is left for the comparison to report."""
    arrays = _arrays(outputs) if masks else {}
    for path, mask in masks.items():
        array = arrays.get(path)
        if array is None or tuple(array.shape) != tuple(mask.shape):
            continue
        if pytree.is_torch(array):
            torch = sys.modules["torch"]
            with torch.inference_mode():  # This also allows a write to a tensor that was made in that mode.
                array.copy_(torch.where(torch.as_tensor(mask, device=array.device), torch.zeros_like(array), array))
        else:
            array[mask.cpu().numpy() if pytree.is_torch(mask) else mask] = 0
