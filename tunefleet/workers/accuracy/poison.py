"""Fills fresh allocations with poison, so that a cell which a kernel never writes can't hold a stale right answer."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.workers.accuracy import memory

_UNSET = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ZEROED = {"zeros", "zeros_like", "new_zeros"}
_WATCHED_BYTES = 2 << 30  # Watching an allocation keeps it alive.


class Poison:
    """``variant`` changes the fill, in case one happens to be the right answer or is ignored, as NaN is by max."""

    def __init__(self, variant: int = 0) -> None:
        self._variant = variant % 2
        self._watched: list[tuple[Any, Any, Any, int]] = []
        self._watched_bytes = 0

    def _byte(self, floating: bool) -> int:
        # All ones is NaN in every float format. 0x7B is a huge number in every one.
        return ((0xA5, 0x5A), (0xFF, 0x7B))[floating][self._variant]

    @property
    def guards(self) -> list[tuple[Any, int]]:
        return [(band, byte) for tensor, shape, band, byte in self._watched if tensor.numel() <= shape.numel()]

    def replace(self, tensor: Any, zeroed: bool) -> Any:
        """The same tensor in memory that is poisoned and ends in a guard band."""
        torch = sys.modules["torch"]
        plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta
        if not plain or not tensor.numel() or (tensor.device.type == "cpu" and tensor.is_pinned()):
            return tensor
        size = tensor.untyped_storage().nbytes()
        floating = tensor.is_floating_point() or tensor.is_complex()
        byte = 1 - self._variant if tensor.dtype is torch.bool else self._byte(floating)
        # The band is not all ones, which NaN written past the end would leave as it is.
        whole = memory.filled(tensor, size + memory.GUARD_BYTES, 0 if zeroed else byte)
        band = whole[size:].fill_(0xA5)
        tensor.set_(whole.untyped_storage(), 0, tensor.shape, tensor.stride())
        if self._watched_bytes < _WATCHED_BYTES:
            self._watched.append((tensor, tensor.shape, band, 0xA5))
            self._watched_bytes += size
        return tensor

    def _poisoning(self, numpy: Any, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def empty(*args: Any, **kwargs: Any) -> Any:
            array = original(*args, **kwargs)
            # A module that was imported meanwhile may have kept this function.
            current = getattr(numpy, original.__name__) is empty
            raw = memory.raw_bytes(array) if current and array.dtype.kind in "fciu" else None
            if raw is not None:
                raw[:] = self._byte(array.dtype.kind in "fc")
            return array

        return empty

    @contextlib.contextmanager
    def active(self) -> Iterator[Poison]:
        with contextlib.ExitStack() as stack:
            if "torch" in sys.modules:
                stack.enter_context(_torch_mode()(self))
            numpy = sys.modules.get("numpy")
            for name in ("empty", "empty_like") if numpy else ():
                original = getattr(numpy, name)
                stack.callback(setattr, numpy, name, original)
                setattr(numpy, name, self._poisoning(numpy, original))
            yield self


@functools.cache
def _torch_mode() -> Any:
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
            if (name in _UNSET or name in _ZEROED) and "out" not in (kwargs or {}):
                return self._poison.replace(result, zeroed=name in _ZEROED)
            return result

    return Poisoning
