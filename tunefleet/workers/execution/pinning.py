"""Runs a workload's function with a chosen config in each of the kernels that it reaches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunefleet.backends import hooks
from tunefleet.backends.hooks import KernelCall
from tunefleet.errors import BadInput
from tunefleet.model import Config, Target
from tunefleet.runtime.keys import make_key
from tunefleet.runtime.tunable import Tunable, TunableCall
from tunefleet.search_spaces.space import Space, as_space
from tunefleet.workers.protocol import KernelKey

Visit = Callable[[KernelCall, KernelKey], Any]


def kernel_key_of(call: KernelCall) -> KernelKey:
    return KernelKey(call.kernel, make_key(*call.key_parts()))


@contextlib.contextmanager
def visiting(visit: Visit | None) -> Iterator[None]:
    """Hands every kernel call to ``visit``. With None, kernels run as they would with no tuner."""
    outer = hooks.intercept
    hooks.intercept = None if visit is None else lambda call: visit(call, kernel_key_of(call))
    try:
        yield
    finally:
        hooks.intercept = outer


def steered(function: Callable[..., Any], visit: Visit) -> Callable[..., Any]:
    """The function, with ``visit`` in charge until the next is steered. So it covers the backward pass too."""

    def run(*args: Any, **kwargs: Any) -> Any:
        hooks.intercept = lambda call: visit(call, kernel_key_of(call))
        return function(*args, **kwargs)

    return run


def pinned_function(
    function: Callable[..., Any], pins: Mapping[KernelKey, Config], target: Target
) -> Callable[..., Any]:
    """For the caller's own process. Unless the function is the one kernel, pins hold process-wide while it runs."""
    visit = Spaces(target).pinned(pins)
    hooks.route_libraries()

    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Tunable) and len(pins) == 1:
            call = TunableCall(function, args, kwargs)
            return visit(call, kernel_key_of(call))
        with visiting(visit):
            return function(*args, **kwargs)

    return run


class Spaces:
    """Maps stored configs back to the live ones, which may hold code and dtypes."""

    def __init__(self, target: Target | None) -> None:
        self._target = target
        self._known: dict[KernelKey, Space] = {}

    def of(self, call: KernelCall, kernel_key: KernelKey) -> Space:
        if kernel_key not in self._known:
            self._known[kernel_key] = as_space(call.space(self._target))
        return self._known[kernel_key]

    def live(self, call: KernelCall, kernel_key: KernelKey, config: Config) -> Config:
        found = self.of(call, kernel_key).find(config)
        if found is not None:
            return found
        default = call.default()
        return default if default is not None and default == config else config

    def starters(self, call: KernelCall, kernel_key: KernelKey) -> Iterator[Config]:
        """The configs to run a kernel with while nothing is known about it, the likeliest first."""
        default = call.default()
        if default is not None and call.allows(default, self._target):
            yield default
        yield from (c for c in self.of(call, kernel_key) if c != default and call.allows(c, self._target))

    def pinned(self, pins: Mapping[KernelKey, Config]) -> Visit:
        return functools.partial(self._run_pinned, pins)

    def _run_pinned(self, pins: Mapping[KernelKey, Config], call: KernelCall, kernel_key: KernelKey) -> Any:
        config = pins.get(kernel_key)
        if config is None:
            # A key can depend on the inputs' values, or on another kernel's config.
            fits = (
                c
                for other, c in pins.items()
                if other.kernel == kernel_key.kernel and self.of(call, kernel_key).find(c)
            )
            config = next((c for c in fits if call.allows(self.live(call, kernel_key, c), self._target)), None)
        if config is None:
            config = next(self.starters(call, kernel_key), None)
        if config is None:
            raise BadInput(f"{kernel_key.kernel} has no config for {kernel_key.key}")
        return call.run(self.live(call, kernel_key, config))
