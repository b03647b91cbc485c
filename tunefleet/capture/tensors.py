"""Describes the tensors and arrays of one call: their layouts, the memory that they share, and their values."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy

from tunefleet.capture import addresses, values
from tunefleet.model import dtype_name
from tunefleet.recording.folder import MAX_BLOB_BYTES
from tunefleet.recording.values import ALIGNMENT
from tunefleet.workers.accuracy import memory, pytree
from tunefleet.workers.accuracy.tolerance import precision_of

# A kernel may reach past the view that it is given, so the memory around one is kept too, up to this much on each side.
_MARGIN_BYTES = 64 << 20
_MARGIN_BYTES_OF_INDICES = 512  # Their values are kept, and a batch may be a view of a whole corpus.
_MAX_ITEM_BYTES = 8
_ADDRESS_SHARE = 1 / 8  # of a tensor's values that are not zero. Fewer are taken for leftovers in unwritten memory.


class NotReplayable(Exception):
    """The message says why, to follow a kernel's name."""


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides the torch operations of a block from the program's own modes, such as that of activation checkpointing."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch._C.DisableTorchFunction())
            stack.enter_context(torch._C._DisableTorchDispatch())
            stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(numpy.errstate(all="ignore"))
        yield


def _address(array: Any) -> int:
    return int(array.data_ptr() if pytree.is_torch(array) else array.ctypes.data)


def _byte_strides(array: Any) -> tuple[int, ...]:
    return tuple(stride * array.itemsize for stride in array.stride()) if pytree.is_torch(array) else array.strides


def _span(array: Any) -> tuple[int, int]:
    """The address of its first byte, and of the one after its last."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, _byte_strides(array), strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return _address(array) + below, _address(array) + sum(reaches) - below + array.itemsize


def _without_repeats(array: Any) -> Any:
    """One element along each axis that is broadcast."""
    return array[(*(slice(None) if stride else slice(1) for stride in _byte_strides(array)), ...)]


def _dtype(array: Any) -> str:
    return dtype_name(array.dtype) if pytree.is_torch(array) else str(array.dtype.str)


def _place(array: Any) -> str:
    if not pytree.is_torch(array):
        return "numpy"
    if not array.is_cpu:
        return "device"
    return "pinned" if array.is_pinned() else "cpu"


@dataclass
class _Block:
    """One allocation, and the call's views of it."""

    raw: Any  # all of its bytes
    views: list[Any] = field(default_factory=list)

    def kept_range(self) -> tuple[int, int]:
        """As addresses."""
        starts, ends = zip(*map(_span, self.views), strict=True)
        base = _address(self.raw)
        has_indices = any(precision_of(view.dtype) is None for view in self.views)
        margin = _MARGIN_BYTES_OF_INDICES if has_indices else _MARGIN_BYTES
        start = max(base, (min(starts) - margin) // ALIGNMENT * ALIGNMENT)
        end = min(base + len(self.raw), max(ends) + margin)
        return start, end


class Tensors:
    """Holds the tensors that a pickler has met in one call, and describes them once it has met them all."""

    def __init__(self, keep: values.Keep, *, with_values: bool) -> None:
        self._keep = keep
        self._with_values = with_values
        self._numbers: dict[int, int] = {}  # by id
        self._originals: list[Any] = []  # kept, so that their ids are not reused
        self._arrays: list[Any] = []

    def add(self, array: Any) -> int:
        """Returns its number."""
        if id(array) not in self._numbers:
            self._numbers[id(array)] = len(self._arrays)
            self._originals.append(array)
            self._arrays.append(_plain(array))
        return self._numbers[id(array)]

    def number_of(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def describe(self) -> dict[str, Any]:
        """The ``blocks`` and ``tensors`` of a sample. It waits for the device, which a graph's capture forbids."""
        blocks: dict[memory.Address, _Block] = {}
        block_of = {}
        for number, array in enumerate(self._arrays):
            if math.prod(array.shape):
                raw = memory.raw_bytes(array)
                block_of[number] = memory.address(raw)
                blocks.setdefault(block_of[number], _Block(raw)).views.append(array)
        tensors = []
        for number, array in enumerate(self._arrays):
            tensor = dict(place=_place(array), dtype=_dtype(array), shape=array.shape, strides=_byte_strides(array))
            if number in block_of:
                start, _ = blocks[block_of[number]].kept_range()
                tensor["block"] = list(blocks).index(block_of[number])
                tensor["offset"] = _address(array) - start + start % ALIGNMENT
                if not self._with_values:
                    tensor["values"] = values.describe(_without_repeats(array), self._keep)
            tensors.append(tensor)
        return {"blocks": [self._describe_block(block) for block in blocks.values()], "tensors": tensors}

    def _describe_block(self, block: _Block) -> dict[str, Any]:
        """Its ``values`` are of all of it, and are left out where one view has them all."""
        start, end = block.kept_range()
        first = block.views[0]
        base = _address(block.raw)
        described = {"place": _place(first), "lead": start % ALIGNMENT, "bytes": end - start, "dtype": _dtype(first)}
        whole_items = (end - start) // first.itemsize * first.itemsize
        flat = block.raw[start - base :][:whole_items].view(first.dtype)
        if self._with_values:
            if end - start >= MAX_BLOB_BYTES:
                raise NotReplayable(
                    f"one of its tensors has {(end - start) >> 20:,} MB, which is too much for --values"
                )
            described["blob"] = self._keep(values.element_bytes(block.raw[start - base : end - base]))
        described["covered"] = any(_without_repeats(view).nbytes == end - start for view in block.views)
        if not described["covered"] and not self._with_values:
            # Read as another dtype, floats could pass for indices and be kept.
            has_one_dtype = len({view.dtype for view in block.views}) == 1
            described["values"] = (
                values.describe(flat, self._keep) if has_one_dtype else {"kind": "constant", "value": 0}
            )
        return described

    def uniform_among(self, numbers: Iterable[int]) -> list[int]:
        """Those of these tensors that have several elements, all with one value."""
        arrays = ((number, self._arrays[number]) for number in numbers if number < len(self._arrays))
        return [number for number, array in arrays if math.prod(array.shape) > 1 and values.looks_uniform(array)]

    def holding_addresses(self, numbers: list[int] | None = None) -> list[int]:
        """The numbers of the tensors, or of those among ``numbers``, that are tables of addresses."""
        found = []
        for number in range(len(self._arrays)) if numbers is None else numbers:
            array = self._arrays[number]
            may_be_table = "int" in str(array.dtype) and array.itemsize == 8
            if may_be_table and math.prod(array.shape) <= values.MAX_KEPT_ELEMENTS:
                host = values.on_host(array)
                if addresses.among(host).sum() > _ADDRESS_SHARE * numpy.count_nonzero(host):
                    found.append(number)
        return found


def _plain(array: Any) -> Any:
    """The same memory, without a subclass or a gradient."""
    if pytree.is_torch(array):
        if not pytree.has_own_memory(array) or array.is_conj() or array.is_neg():
            kind = "meta" if array.is_meta else "sparse, quantized, nested or wrapped"
            raise NotReplayable(f"it is given a {kind} tensor, which can't be rebuilt")
        plain = array.detach().as_subclass(sys.modules["torch"].Tensor)
    else:
        plain = numpy.asarray(array)
        if type(array) is numpy.ma.MaskedArray or plain.dtype.kind not in "bfciu" or memory.raw_bytes(plain) is None:
            raise NotReplayable(f"it is given a {type(array).__name__} of {plain.dtype} that can't be rebuilt")
    if plain.itemsize > _MAX_ITEM_BYTES:
        raise NotReplayable(f"it is given a tensor of {_dtype(plain)}, which can't be rebuilt")
    return plain
