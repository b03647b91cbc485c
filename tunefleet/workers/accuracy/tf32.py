"""Notices whether torch's own operators round float32 products to TF32 during a run."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.workers.accuracy import aten_hooks

_PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_", "bmm", "bmm.out", "baddbmm", "baddbmm_")
_CONVOLUTIONS = ("convolution", "convolution_backward", "_cudnn_rnn")
# This one splits each float32 product into three of TF32, whatever the settings.
_ATTENTION = "_scaled_dot_product_efficient_attention"


def _allows_tf32(settings: Any) -> bool:
    try:
        return bool(settings.allow_tf32)
    except RuntimeError:  # torch refuses to answer once the program has set its newer `fp32_precision`.
        return True


class Tf32Watch:
    """Holds one answer, ``seen``, which its hooks set while it is active."""

    def __init__(self) -> None:
        self.seen = False

    def _look(self, settings: Any, run: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if args[0].dtype is sys.modules["torch"].float32 and (settings is None or _allows_tf32(settings)):
            self.seen = True
        return run()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        backends = sys.modules["torch"].backends
        hooks = {name: functools.partial(self._look, backends.cuda.matmul) for name in _PRODUCTS}
        hooks.update({name: functools.partial(self._look, backends.cudnn) for name in _CONVOLUTIONS})
        hooks[_ATTENTION] = functools.partial(self._look, None)
        with aten_hooks.hooked(hooks):
            yield
        # Kernels from torch.compile follow the setting too, and pass no hook.
        if "torch._inductor.codecache" in sys.modules and _allows_tf32(backends.cuda.matmul):
            self.seen = True
