"""Fingerprints the function that makes a kernel, by which ``verify`` judges one that is made only as a program runs."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.naming.summaries import layers
from tunefleet.runtime.fingerprint import closure_values, first_fingerprint

_LOCALS = ".<locals>."


def factory_of(module: str, qualname: str) -> Any:
    """The outermost function around a definition. None if there is none, or its module has not been imported."""
    outer, is_local, _ = qualname.partition(_LOCALS)
    if not is_local or module not in sys.modules:
        return None
    found: Any = sys.modules[module]
    for name in outer.split("."):
        found = getattr(found, name, None)
    return found


def factory_fingerprint(call: KernelCall) -> str:
    """Empty unless the kernel has a factory, and was given no code by that one's caller."""
    with contextlib.suppress(Exception):  # Tuning does not need it.
        function = call.function
        factory = factory_of(function.__module__, function.__qualname__)
        prefix = function.__qualname__.partition(_LOCALS)[0] + _LOCALS
        captured = (layer for value in closure_values(function).values() for layer in layers(value))
        is_whole = all(each.__qualname__.startswith(prefix) for each in captured if inspect.isfunction(each))
        if factory is not None and is_whole:
            return first_fingerprint(factory)
    return ""
