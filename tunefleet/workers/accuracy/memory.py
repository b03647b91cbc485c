"""The bytes behind tensors: clean copies to restore them from, and guard bands that show a write past their end."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from tunefleet.workers.accuracy import pytree

GUARD_BYTES = 4096
GUARD_FILL = 0xA5  # Not all ones, which a NaN written past the end would leave as it is.

Address = tuple[str, int]  # a torch device or "numpy", and a pointer


def raw_bytes(array: Any) -> Any:
    """All of the memory that a tensor or array is a view of, as bytes. None if it isn't one plain block."""
    if pytree.is_torch(array):
        torch = sys.modules["torch"]
        if not pytree.has_own_memory(array):
            return None
        return torch.empty(0, dtype=torch.uint8, device=array.device).set_(array.untyped_storage())
    if not pytree.is_numpy(array) or array.dtype.hasobject:
        return None
    while pytree.is_numpy(array.base):
        array = array.base
    array = sys.modules["numpy"].asarray(array)  # A subclass may change what the methods below do.
    return array.ravel(order="K").view("uint8") if array.flags.c_contiguous or array.flags.f_contiguous else None


def address(raw: Any) -> Address:
    return (str(raw.device), raw.data_ptr()) if pytree.is_torch(raw) else ("numpy", raw.ctypes.data)


def any_on_device(addresses: Iterable[Address]) -> bool:
    return any(place not in ("cpu", "numpy") for place, _ in addresses)


def view_like(array: Any, old: Any, new: Any) -> Any:
    """A view of the bytes ``new`` that has the class of ``array``, and is laid out as it is in the bytes ``old``."""
    if pytree.is_numpy(array):
        offset = array.ctypes.data - old.ctypes.data if array.size else 0
        view = sys.modules["numpy"].ndarray(array.shape, array.dtype, new, offset, array.strides).view(type(array))
        view.flags.writeable = array.flags.writeable
        return view
    with sys.modules["torch"].inference_mode(array.is_inference()):
        return _tensor_like(array, new)


def _tensor_like(array: Any, new: Any) -> Any:
    torch = sys.modules["torch"]
    view = torch.empty(0, dtype=array.dtype, device=array.device)
    view.set_(new.untyped_storage(), array.storage_offset(), array.shape, array.stride())
    if array.is_conj():
        view = view.conj()
    if array.is_neg():
        view = view._neg_view()
    return _with_class_of(array, view)


def clone(tensor: Any) -> Any:
    """A copy of a tensor that is not a view of one block, such as a sparse one."""
    with sys.modules["torch"].inference_mode(tensor.is_inference()):
        return _with_class_of(tensor, tensor.detach().clone())


def _with_class_of(array: Any, view: Any) -> Any:
    torch = sys.modules["torch"]
    if type(array) is torch.Tensor:
        return view.requires_grad_(array.requires_grad)
    return torch.Tensor._make_subclass(type(array), view, array.requires_grad)  # Its constructor is not run.


def _words(raw: Any) -> Any:
    """The bytes as 64-bit integers, which are quicker to go through. Up to seven at the end are left out."""
    whole = raw[: len(raw) // 8 * 8]
    if not len(whole):
        return whole
    return whole.view(sys.modules["torch"].int64 if pytree.is_torch(raw) else "int64")


def same_bytes(one: Any, other: Any) -> bool:
    if not pytree.is_torch(one):
        return bool((one == other).all())
    if len(one) % 8 == 0:
        one, other = _words(one), _words(other)
    return bool(sys.modules["torch"].equal(one, other))


def sparse_parts(value: Any) -> list[Any]:
    """The indices and the values of a sparse tensor. Empty for anything else."""
    if not pytree.is_torch(value):
        return []
    torch = sys.modules["torch"]
    if value.layout is torch.sparse_coo:
        return [value._indices(), value._values()]
    if value.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [value.crow_indices(), value.col_indices(), value.values()]
    if value.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [value.ccol_indices(), value.row_indices(), value.values()]
    return []


def checksum(value: Any) -> list[int]:
    """A sum over the memory of each array in a nested value."""
    blocks = (raw_bytes(leaf) for _, leaf in pytree.leaves(value))
    return [int(_words(raw).sum()) for raw in blocks if raw is not None]


def filled(like: Any, size: int, byte: int) -> Any:
    """``size`` copies of a byte, in the same library and on the same device as ``like``."""
    if pytree.is_torch(like):
        torch = sys.modules["torch"]
        return torch.full((size,), byte, dtype=torch.uint8, device=like.device)
    return sys.modules["numpy"].full(size, byte, "uint8")


def breached(guards: list[Any]) -> bool:
    """Whether any guard band has lost its fill. A device's bands are joined, so that the host waits for it once."""
    by_place: dict[str, list[Any]] = {}
    for guard in guards:
        place, _ = address(guard)
        by_place.setdefault(place, []).append(guard)
    for place, bands in by_place.items():
        joined = sys.modules["numpy"].concatenate(bands) if place == "numpy" else sys.modules["torch"].cat(bands)
        if (joined != GUARD_FILL).any():
            return True
    return False


class Block:
    """Holds ``live`` bytes, which a call may change, and a ``clean`` copy to restore them from."""

    def __init__(self, clean: Any, live: Any, guard: Any = None) -> None:
        self.clean = clean
        self.live = live
        self.guard = guard  # the band right after the live bytes, if there is one

    @classmethod
    def guarded_copy(cls, raw: Any) -> Block:
        """Keeps ``raw`` as the clean bytes. The live ones are new, and are filled by the first ``restore``."""
        whole = filled(raw, len(raw) + GUARD_BYTES, GUARD_FILL)
        if pytree.is_torch(raw) and raw.is_cpu and raw.is_pinned():  # Kernels can read such memory directly.
            whole = whole.pin_memory()
        return cls(clean=raw, live=whole[: len(raw)], guard=whole[len(raw) :])

    @classmethod
    def in_place(cls, raw: Any) -> Block:
        """Keeps ``raw`` as the live bytes."""
        return cls(clean=raw.clone() if pytree.is_torch(raw) else raw.copy(), live=raw)

    def changed(self) -> bool:
        return not same_bytes(self.live, self.clean)

    def restore(self) -> None:
        if pytree.is_torch(self.live):
            self.live.copy_(self.clean)
        else:
            self.live[:] = self.clean


def blocks_of(value: Any) -> dict[Address, Any]:
    """The distinct blocks of memory in a nested value."""
    found = (raw_bytes(leaf) for _, leaf in pytree.leaves(value))
    return {address(raw): raw for raw in found if raw is not None and len(raw)}
