"""Runs a function with a chosen config in each of the kernels that it reaches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunefleet.backends import interception, registry
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput
from tunefleet.model import Config, Target
from tunefleet.runtime.keys import make_key
from tunefleet.runtime.tunable import Tunable, TunableCall
from tunefleet.search_spaces.sifting import Allowed
from tunefleet.search_spaces.space import Space, as_space, with_own_values
from tunefleet.workers.execution.allowed import AllowedSpaces
from tunefleet.workers.execution.backward_pins import call_and_intercept_backward
from tunefleet.workers.protocol import KernelKey

_ASKED_ONE_BY_ONE = 1000  # of a space's first configs, before `where` is applied to all of it

Pins = Mapping[KernelKey, Config]
# Is given each kernel call that a function makes. It runs the call, and returns the result.
Visit = Callable[[KernelCall, KernelKey], Any]


def kernel_key_of(call: KernelCall) -> KernelKey:
    return KernelKey(call.kernel, make_key(*call.key_parts()))


@dataclass(frozen=True)
class Operation:
    """A function to run on a case's arguments, and what runs the kernel calls that it makes."""

    function: Callable[..., Any]
    visit: Visit | None = None  # None: they run as they would with no tuner

    def intercepting(self) -> interception.intercepting:
        """The scope in which to call the function, and to run its backward pass."""
        visit = self.visit
        if visit is None:
            return interception.intercepting(None)
        return interception.intercepting(lambda call: visit(call, kernel_key_of(call)))


def pinned_function(function: Callable[..., Any], pins: Pins, target: Target) -> Callable[..., Any]:
    """The function with these configs, for use in the caller's own process.

    Unless the function is itself the one kernel, the pins hold for all threads while it runs. They hold again while
    torch runs its part of a backward pass.
    """
    visit = Spaces(target).pinned(pins)
    pinned_names = {kernel_key.kernel for kernel_key in pins}
    registry.route_calls()

    def handler(call: KernelCall) -> Any:
        name = call.kernel
        if name not in pinned_names and call.suffixed_name in pinned_names:
            name = call.suffixed_name  # A script may not yet have defined the other kernels of this name.
        return visit(call, KernelKey(name, make_key(*call.key_parts())))

    def forward(*args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Tunable) and len(pins) == 1:
            return handler(TunableCall(function, args, kwargs))
        with interception.intercepting(handler):
            return function(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        return call_and_intercept_backward(handler, forward, *args, **kwargs)

    return run


class Spaces:
    """Holds the space of each kernel and key, from the first call that had that key.

    Configs from the driver have only names where the user's have dtypes and functions. These spaces map them back.
    """

    def __init__(self, target: Target | None, keep_alive: Callable[[], None] = lambda: None) -> None:
        self.target = target
        self._allowed = AllowedSpaces(target, keep_alive)
        self._spaces: dict[KernelKey, Space] = {}

    def of(self, call: KernelCall, kernel_key: KernelKey) -> Space:
        if kernel_key not in self._spaces:
            self._spaces[kernel_key] = as_space(call.space(self.target))
        return self._spaces[kernel_key]

    def allowed(self, call: KernelCall, kernel_key: KernelKey) -> Allowed:
        """The space, less what ``where`` is known to refuse."""
        return self._allowed.of(call, self.of(call, kernel_key))

    def live(self, call: KernelCall, kernel_key: KernelKey, config: Config) -> Config:
        """The user's own config that a stored one stands for. It may be one that they don't list."""
        found = self.of(call, kernel_key).find(config)
        if found is not None:
            return found
        default = call.default()
        if default is not None and default == config:
            return default
        return with_own_values(self.of(call, kernel_key), config)

    def first_configs(self, call: KernelCall, kernel_key: KernelKey) -> Iterator[Config]:
        """The configs to run a kernel with while nothing is known about it: its default, and then its space."""
        default = call.default()
        if default is not None and call.allows(default, self.target):
            yield default
        for config in self._candidates(call, kernel_key):
            if config != default and call.allows(config, self.target):
                yield config

    def _candidates(self, call: KernelCall, kernel_key: KernelKey) -> Iterator[Config]:
        """The space in its order, but without the long stretches that ``where`` refuses."""
        space = self.of(call, kernel_key)
        first = []
        for config in itertools.islice(space, _ASKED_ONE_BY_ONE):
            first.append(config)
            yield config
        if space.size > len(first):
            seen = set(first)
            yield from (config for config in self.allowed(call, kernel_key).space if config not in seen)

    def pinned(self, pins: Pins) -> Visit:
        """Runs each call with its pinned config."""
        return functools.partial(self._run_pinned, pins)

    def _run_pinned(self, pins: Pins, call: KernelCall, kernel_key: KernelKey) -> Any:
        config = pins.get(kernel_key)
        if config is None:
            config = self._for_unpinned_key(pins, call, kernel_key)
        return call.run(self.live(call, kernel_key, config))

    def _for_unpinned_key(self, pins: Pins, call: KernelCall, kernel_key: KernelKey) -> Config:
        """A key can depend on the inputs' values, or on another kernel's config, so a run may meet a new one."""
        for other, config in pins.items():
            if other.kernel != kernel_key.kernel:
                continue
            is_listed = self.of(call, kernel_key).find(config) is not None or config == call.default()
            if is_listed and call.allows(self.live(call, kernel_key, config), self.target):
                return config
        first = next(self.first_configs(call, kernel_key), None)
        if first is None:
            raise BadInput(f"{kernel_key.kernel} has no config for {kernel_key.key}")
        return first
