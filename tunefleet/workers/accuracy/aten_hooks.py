"""Hooks into torch's operators that hold for every thread, and inside custom operators and C++ extensions.

A dispatch mode would not: it is local to a thread, and torch turns it off while a custom operator's body runs. These
hooks are kernels for the dispatch key BackendSelect, which every call passes just before its device's own kernel.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunefleet.backends.dynamo import hide_from_dynamo

# Is given a function that runs the operator itself, and then the operator's arguments.
Hook = Callable[..., Any]

_LAYOUT_PREFIXES = {"torch.strided": "", "torch.sparse_coo": "Sparse", "torch._mkldnn": "Mkldnn"}
_in_hook = threading.local()


@functools.cache
def _keys_for(device_type: str, layout: Any, dtype: Any) -> Any:
    """Where an operator that makes a tensor from nothing is dispatched, which torch's own kernel here works out."""
    torch = sys.modules["torch"]
    prefix = _LAYOUT_PREFIXES.get(str(layout or torch.strided), "SparseCsr")
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        prefix = "Quantized"
    return torch.DispatchKeySet(torch._C._dispatch_key_parse(prefix + torch._C._dispatch_key_for_device(device_type)))


def _kernel(operator: Any, hook: Hook, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(args[0], torch.Tensor):
        keys = keys.remove(torch.DispatchKey.BackendSelect)
    else:
        device = kwargs.get("device")
        keys = _keys_for("cpu" if device is None else device.type, kwargs.get("layout"), kwargs.get("dtype"))
    run = functools.partial(operator.redispatch, keys, *args, **kwargs)
    if getattr(_in_hook, "active", False):  # What a hook itself does with torch is not hooked.
        return run()
    _in_hook.active = True
    try:
        return hook(run, *args, **kwargs)
    finally:
        _in_hook.active = False


@contextlib.contextmanager
def hooked(hooks: Mapping[str, Hook]) -> Iterator[None]:
    """``hooks`` are by operator, as in ``empty.memory_format``. They are removed before anything is timed."""
    torch = sys.modules["torch"]
    hide_from_dynamo(_kernel)
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is being overridden.
            for name, hook in hooks.items():
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, functools.partial(_kernel, operator, hook), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
