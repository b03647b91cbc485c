"""Keeps a library's own cache of binaries from hiding its autotuner.

Some libraries wrap an autotuner in an object that calls it once for each key, keeps the binary, and from then on
launches that itself. Any wrapper with a ``run`` of its own may be one, so each is remembered as it was before it ran.
An interceptor must see every call, and gets a copy in that state. A server need only fill the cache, so the wrapper
itself is put back into that state when the server changes, and otherwise runs as it is.
"""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from tunefleet.backends import interception
from tunefleet.backends.attachment import ATTRIBUTE, attachment_of
from tunefleet.naming.summaries import layers

_STATE = "_tunefleet_wrapper"


@dataclass(slots=True)
class _State:
    """What is remembered about one wrapper, which holds it. Only the wrapper's patched ``run`` changes it."""

    unused: dict[str, Any] | None  # its attributes before its first run; None if it is to be left alone
    server: Any = None  # the one under which its cache was filled
    is_current: bool = True  # False if its cache was filled before it was first seen


def _copied(value: Any, *, without_entries: bool = False) -> Any:
    """A value with new containers around the same objects. ``without_entries`` drops what looks like a cache's."""
    again = functools.partial(_copied, without_entries=without_entries)
    if type(value) in (tuple, list):
        return type(value)(map(again, value))
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        for key, item in value.items():
            if without_entries and isinstance(key, tuple):
                del duplicate[key]
            else:
                duplicate[key] = again(item)
        return duplicate
    return copy.copy(value) if isinstance(value, set | collections.deque) else value


def _tuned_kernels(wrapper: Any) -> list[Any]:
    """The autotuners and the overridden kernels under a wrapper."""
    _, *inner = layers(wrapper)
    return [layer for layer in inner if isinstance(layer, Autotuner) or _has_override(layer)]


def _has_override(kernel: Any) -> bool:
    attachment = getattr(kernel, "__dict__", {}).get(ATTRIBUTE)
    return attachment is not None and attachment.override is not None


def _first_seen(wrapper: Any) -> _State:
    _, *inner = layers(wrapper)
    kernels = [layer for layer in inner if isinstance(layer, KernelInterface)]
    if not kernels:
        return _State(unused=None)
    # A program may run a kernel before it imports tunefleet or calls `use`. The wrapper's first state is then lost, and
    # the nearest thing to it is its dicts without their entries for tuples of arguments.
    has_run = any("best_config" in vars(kernel) or vars(kernel).get("device_caches") for kernel in kernels)
    unused = _copied(vars(wrapper), without_entries=has_run)
    return _State(unused, server=interception.server, is_current=not has_run)


def _unused_copy(wrapper: Any, state: _State) -> Any:
    duplicate = object.__new__(type(wrapper))
    vars(duplicate).update(_copied(state.unused))
    vars(duplicate)[_STATE] = _State(unused=None)
    return duplicate


def _run_with_care(
    wrapper: Any, state: _State, *, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    kernels = _tuned_kernels(wrapper)
    if kernels and interception.interceptor is not None:
        wrapper = _unused_copy(wrapper, state)
    elif state.server is not interception.server or not state.is_current:
        if kernels and (state.server is not None or interception.server is not None):
            wrapper.__dict__ = {**_copied(state.unused), _STATE: state}  # In one step, as other threads may be in it.
        state.server = interception.server
        state.is_current = True
    # The wrapper reads `best_config` to launch this same kernel, which is not other code depending on it.
    were_read = [attachment_of(kernel).best_config_was_read for kernel in kernels]
    try:
        return launch(wrapper, *args, **kwargs)
    finally:
        for kernel, was_read in zip(kernels, were_read, strict=True):
            attachment_of(kernel).best_config_was_read = was_read


def patch(kind: type) -> None:
    """Does nothing to a class that can't be such a wrapper."""
    launch = vars(kind).get("run")
    if launch is None or kind in (KernelInterface, Heuristics) or issubclass(kind, Autotuner | JITFunction):
        return
    if kind.__module__.startswith("torch."):  # What torch.compile generates is never routed, and must not be slowed.
        return

    @functools.wraps(launch)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = vars(self).get(_STATE) or vars(self).setdefault(_STATE, _first_seen(self))
        is_tuning = interception.interceptor is not None or interception.observer is not None
        if state.unused is None or (state.server is interception.server and state.is_current and not is_tuning):
            return launch(self, *args, **kwargs)
        # The recorder must count every call, but need not see one that it has seen before.
        run_wrapper = getattr(interception.interceptor, "run_wrapper", None)
        if run_wrapper is not None and _tuned_kernels(self):
            return run_wrapper(self, args, kwargs, launch=launch, unused_copy=lambda: _unused_copy(self, state))
        return _run_with_care(self, state, launch=launch, args=args, kwargs=kwargs)

    kind.run = run  # type: ignore[attr-defined]
