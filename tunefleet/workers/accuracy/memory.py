"""The bytes behind tensors: clean copies to restore them from, and guard bands that show a write past their end."""

from __future__ import annotations

import sys
from typing import Any

from tunefleet.workers.accuracy import pytree

GUARD_BYTES = 4096
_GUARD_FILL = 0xA5


def raw_bytes(array: Any) -> Any:
    """All of the memory that a tensor or array is a view of, as bytes. None if it isn't one plain block."""
    if pytree.is_torch(array):
        torch = sys.modules["torch"]
        if array.layout is not torch.strided or type(array) not in (torch.Tensor, torch.nn.Parameter):
            return None
        return torch.empty(0, dtype=torch.uint8, device=array.device).set_(array.untyped_storage())
    if not pytree.is_numpy(array) or array.dtype.hasobject:
        return None
    while pytree.is_numpy(array.base):
        array = array.base
    return array.ravel(order="K").view("uint8") if array.flags.c_contiguous or array.flags.f_contiguous else None


def address(raw: Any) -> tuple[str, int]:
    return (str(raw.device), raw.data_ptr()) if pytree.is_torch(raw) else ("numpy", raw.ctypes.data)


def view_like(array: Any, old: Any, new: Any) -> Any:
    """A view of the bytes ``new`` that is laid out as ``array`` is in the bytes ``old``."""
    if pytree.is_numpy(array):
        offset = array.ctypes.data - old.ctypes.data if array.size else 0
        return sys.modules["numpy"].ndarray(array.shape, array.dtype, new, offset, array.strides)
    torch = sys.modules["torch"]
    view = torch.empty(0, dtype=array.dtype, device=array.device)
    view.set_(new.untyped_storage(), array.storage_offset(), array.shape, array.stride())
    view = view.conj() if array.is_conj() else view
    if isinstance(array, torch.nn.Parameter):
        return torch.nn.Parameter(view, array.requires_grad)
    return view.requires_grad_(array.requires_grad)


def _words(raw: Any) -> Any:
    whole = raw[: len(raw) // 8 * 8]
    return whole.view(sys.modules["torch"].int64 if pytree.is_torch(raw) else "int64") if len(whole) else whole


def same_bytes(one: Any, other: Any) -> bool:
    if not pytree.is_torch(one):
        return bool((one == other).all())
    one, other = (one, other) if len(one) % 8 else (_words(one), _words(other))
    return bool(sys.modules["torch"].equal(one, other))


def checksum(value: Any) -> list[int]:
    blocks = (raw_bytes(leaf) for _, leaf in pytree.leaves(value))
    return [int(_words(raw).sum()) for raw in blocks if raw is not None]


def filled(like: Any, size: int, byte: int) -> Any:
    if pytree.is_torch(like):
        torch = sys.modules["torch"]
        return torch.full((size,), byte, dtype=torch.uint8, device=like.device)
    return sys.modules["numpy"].full(size, byte, "uint8")


def breached(guards: list[tuple[Any, int]]) -> bool:
    """Whether any guard band has lost its fill. One transfer serves all the bands of a device."""
    groups: dict[tuple[str, int], list[Any]] = {}
    for band, byte in guards:
        groups.setdefault((address(band)[0], byte), []).append(band)
    for (kind, byte), bands in groups.items():
        joined = sys.modules["numpy"].concatenate(bands) if kind == "numpy" else sys.modules["torch"].cat(bands)
        if bool((joined != byte).any()):
            return True
    return False


class Block:
    """Memory that a call may change, and a clean copy of it."""

    def __init__(self, clean: Any, live: Any, guard: Any = None) -> None:
        self.clean, self.live, self._guard = clean, live, guard

    @classmethod
    def beside(cls, raw: Any) -> Block:
        """Keeps ``raw`` clean, and makes a guarded copy to work on."""
        whole = filled(raw, len(raw) + GUARD_BYTES, _GUARD_FILL)
        return cls(raw, whole[: len(raw)], whole[len(raw) :])

    @classmethod
    def in_place(cls, raw: Any) -> Block:
        return cls(raw.clone() if pytree.is_torch(raw) else raw.copy(), raw)

    @property
    def guards(self) -> list[tuple[Any, int]]:
        return [] if self._guard is None else [(self._guard, _GUARD_FILL)]

    def changed(self) -> bool:
        return not same_bytes(self.live, self.clean)

    def restore(self) -> None:
        if pytree.is_torch(self.live):
            self.live.copy_(self.clean)
        else:
            self.live[:] = self.clean

    def mend_guard(self) -> None:
        if self._guard is not None:
            self._guard[:] = _GUARD_FILL


def blocks_of(value: Any) -> dict[tuple[str, int], Any]:
    """The distinct blocks of memory in a nested value."""
    found = (raw_bytes(leaf) for _, leaf in pytree.leaves(value))
    return {address(raw): raw for raw in found if raw is not None and len(raw)}
