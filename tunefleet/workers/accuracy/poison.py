"""Fills fresh allocations with poison, so that a cell which a kernel never writes can't hold a stale right answer."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tunefleet.workers.accuracy import memory

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ZEROED = {"zeros", "zeros_like", "new_zeros"}  # These get a guard band, and no poison.
_MAX_GUARDED_BYTES = 2 << 30  # Keeping a guard band to look at later keeps its whole allocation alive.

# The byte to fill with, for each variant. In every float format, all ones is NaN and 0x7B is a huge number.
_FLOAT_BYTES = (0xFF, 0x7B)
_INTEGER_BYTES = (0xA5, 0x5A)
_BOOL_BYTES = (1, 0)


class _Guarded(NamedTuple):
    tensor: Any
    size: int  # in elements, as it was allocated
    guard: Any


class Poison:
    """Holds the guard bands of the tensors that were allocated while it was active. Use one for each run.

    There are two variants, because one fill may happen to be the right answer, or be ignored as NaN is by ``max``.
    """

    def __init__(self, variant: int = 0) -> None:
        self._variant = variant % 2
        self._guarded: list[_Guarded] = []
        self._guarded_bytes = 0

    @property
    def guards(self) -> list[Any]:
        """A tensor that has been resized may rightly have grown into its band, so that band is left out."""
        return [each.guard for each in self._guarded if each.tensor.numel() <= each.size]

    def _byte_for(self, tensor: Any) -> int:
        if tensor.dtype is sys.modules["torch"].bool:
            return _BOOL_BYTES[self._variant]
        if tensor.is_floating_point() or tensor.is_complex():
            return _FLOAT_BYTES[self._variant]
        return _INTEGER_BYTES[self._variant]

    def replace(self, tensor: Any, zeroed: bool) -> Any:
        """The same tensor, moved to memory that is poisoned (or zeroed) and ends in a guard band."""
        torch = sys.modules["torch"]
        is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta
        if not is_plain or not tensor.numel() or (tensor.device.type == "cpu" and tensor.is_pinned()):
            return tensor
        size = tensor.untyped_storage().nbytes()
        whole = memory.filled(tensor, size + memory.GUARD_BYTES, 0 if zeroed else self._byte_for(tensor))
        guard = whole[size:].fill_(memory.GUARD_FILL)
        tensor.set_(whole.untyped_storage(), 0, tensor.shape, tensor.stride())
        if self._guarded_bytes < _MAX_GUARDED_BYTES:
            self._guarded.append(_Guarded(tensor, tensor.numel(), guard))
            self._guarded_bytes += size
        return tensor

    def _poisoning(self, numpy: Any, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps one of NumPy's allocating functions."""

        @functools.wraps(original)
        def empty(*args: Any, **kwargs: Any) -> Any:
            array = original(*args, **kwargs)
            # A module that was imported during the run may keep this wrapper, and call it after the run.
            is_active = getattr(numpy, original.__name__) is empty
            if is_active and array.dtype.kind in "fciu" and (raw := memory.raw_bytes(array)) is not None:
                fills = _FLOAT_BYTES if array.dtype.kind in "fc" else _INTEGER_BYTES
                raw[:] = fills[self._variant]
            return array

        return empty

    @contextlib.contextmanager
    def active(self) -> Iterator[Poison]:
        with contextlib.ExitStack() as stack:
            if "torch" in sys.modules:
                stack.enter_context(_torch_mode()(self))
            if numpy := sys.modules.get("numpy"):
                for name in ("empty", "empty_like"):
                    original = getattr(numpy, name)
                    stack.callback(setattr, numpy, name, original)
                    setattr(numpy, name, self._poisoning(numpy, original))
            yield self


@functools.cache
def _torch_mode() -> Any:
    """The class is made on first use, so that torch is not imported for a workload that has no need of it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Poisoning(TorchDispatchMode):
        """Sees allocations made from C++ and on autograd's threads too."""

        supports_higher_order_operators = True

        def __init__(self, poison: Poison) -> None:
            super().__init__()
            self._poison = poison

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Otherwise the first use imports torch._dynamo, which takes seconds.

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # A function that uses torch.compile must be checked as it will run.

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **(kwargs or {}))
            name = operator.__name__.partition(".")[0]
            if (name in _UNINITIALISED or name in _ZEROED) and "out" not in (kwargs or {}):
                return self._poison.replace(result, zeroed=name in _ZEROED)
            return result

    return Poisoning
