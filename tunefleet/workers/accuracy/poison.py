"""Fills fresh allocations with poison, so that a cell which a kernel never writes can't hold a stale right answer."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tunefleet.backends.dynamo import hide_from_dynamo
from tunefleet.workers.accuracy import aten_hooks, memory, pytree

_MAX_GUARDED_BYTES = 2 << 30  # Keeping a guard band to look at later keeps its whole allocation alive.

# The byte to fill with, for each variant. In every float format, all ones is NaN and 0x7B is a huge number.
_FLOAT_BYTES = (0xFF, 0x7B)
_INTEGER_BYTES = (0xA5, 0x5A)
_BOOL_BYTES = (1, 0)

_active: Poison | None = None


def _fill_byte(array: Any, variant: int) -> int:
    name = str(array.dtype)
    if "bool" in name:
        return _BOOL_BYTES[variant]
    return _INTEGER_BYTES[variant] if "int" in name else _FLOAT_BYTES[variant]


def looks_poisoned(array: Any, variant: int) -> Any:
    """Which cells hold the poison. A NaN counts too, because arithmetic on poison gives one."""
    poison = memory.filled(array, array.itemsize, _fill_byte(array, variant % 2)).view(array.dtype)[0]
    return (array == poison) | (array != array)


class _Guarded(NamedTuple):
    tensor: Any
    size: int  # in elements, as it was allocated
    guard: Any


class Poison:
    """Holds the guard bands of the tensors that were allocated while it was active. Use one for each run.

    There are two variants, because one fill may happen to be the right answer, or be ignored as NaN is by ``max``.
    """

    def __init__(self, variant: int = 0, *, guard_bands: bool = True) -> None:
        self._variant = variant % 2
        self._guard_bands = guard_bands
        self._guarded: dict[int, _Guarded] = {}  # by the address of the tensor's memory
        self._guarded_bytes = 0

    @property
    def guards(self) -> list[Any]:
        """A tensor that has been resized may rightly have grown into its band, so that band is left out."""
        return [each.guard for each in self._guarded.values() if each.tensor.numel() <= each.size]

    @contextlib.contextmanager
    def active(self) -> Iterator[Poison]:
        global _active
        with contextlib.ExitStack() as stack:
            if "torch" in sys.modules:
                _wrap_inductor_allocators()
                # Every other way to make a tensor, from `zeros` to `new_empty`, goes through one of the first two.
                hooks = {
                    "empty.memory_format": self._allocate,
                    "empty_strided": self._allocate,
                    "resize_": self._resize,
                }
                stack.enter_context(aten_hooks.hooked(hooks))
            if numpy := sys.modules.get("numpy"):
                for name in ("empty", "empty_like"):
                    original = getattr(numpy, name)
                    stack.callback(setattr, numpy, name, original)
                    setattr(numpy, name, _poisoning_numpy(original))
            _active = self
            try:
                yield self
            finally:
                _active = None

    def _allocate(self, run: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return run() if kwargs.get("pin_memory") else self.poison_tensor(run())

    def _resize(self, run: Callable[[], Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not _can_poison(tensor):
            return run()
        storage = tensor.untyped_storage()
        kept_bytes = storage.nbytes()
        guarded = self._guarded.pop(storage.data_ptr(), None)
        if guarded is not None:
            kept_bytes -= memory.GUARD_BYTES
        resized = run()
        memory.raw_bytes(tensor)[kept_bytes:] = _fill_byte(tensor, self._variant)
        return resized

    def poison_tensor(self, tensor: Any) -> Any:
        """Moves a new tensor to memory that is poisoned and ends in a guard band."""
        if not _can_poison(tensor) or not tensor.numel():
            return tensor
        if not self._guard_bands:
            self.poison_in_place(tensor)
            return tensor
        size = tensor.untyped_storage().nbytes()
        whole = memory.filled(tensor, size + memory.GUARD_BYTES, _fill_byte(tensor, self._variant))
        guard = whole[size:].fill_(memory.GUARD_FILL)
        with sys.modules["torch"]._C._AutoDispatchBelowADInplaceOrView():  # Autograd must not count this as a change.
            tensor.set_(whole.untyped_storage(), 0, tensor.shape, tensor.stride())
        if self._guarded_bytes < _MAX_GUARDED_BYTES:
            self._guarded[whole.data_ptr()] = _Guarded(tensor, tensor.numel(), guard)
            self._guarded_bytes += size
        return tensor

    def poison_in_place(self, array: Any) -> None:
        """For memory that is not to be moved, and so gets no guard band."""
        raw = memory.raw_bytes(array)
        if raw is not None:
            raw[:] = _fill_byte(array, self._variant)


def _can_poison(tensor: Any) -> bool:
    if tensor.is_meta or not pytree.has_own_memory(tensor):
        return False
    # A fill that was captured in a graph would be replayed with it, and timed.
    return not (tensor.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing())


def _poisoning_numpy(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def empty(*args: Any, **kwargs: Any) -> Any:
        array = original(*args, **kwargs)
        # A module that was imported during a run may keep this wrapper, and call it after the run.
        if _active is not None and array.dtype.kind in "bfciu":
            _active.poison_in_place(array)
        return array

    return empty


def _allocate_for_inductor(original: Callable[..., Any], *args: Any) -> Any:
    tensor = original(*args)
    if _active is None or not _can_poison(tensor):
        return tensor
    if "torch._inductor.cudagraph_trees" in sys.modules:  # It refuses to go on while anything keeps its buffers alive.
        _active.poison_in_place(tensor)
        return tensor
    return _active.poison_tensor(tensor)


@functools.cache
def _wrap_inductor_allocators() -> None:
    """Code from ``torch.compile`` allocates without the dispatcher. It keeps these functions, so they stay wrapped."""
    allocators = sys.modules["torch"]._C._dynamo.guards
    hide_from_dynamo(_allocate_for_inductor)
    for name in ("_empty_strided_cpu", "_empty_strided_cuda"):
        setattr(allocators, name, functools.partial(_allocate_for_inductor, getattr(allocators, name)))
