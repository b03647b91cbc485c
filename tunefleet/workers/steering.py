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
from tunefleet.workers.protocol import Site

Visit = Callable[[KernelCall, Site], Any]


def site_of(call: KernelCall) -> Site:
    return Site(call.kernel, make_key(*call.key_parts()))


@contextlib.contextmanager
def visiting(visit: Visit | None) -> Iterator[None]:
    """Hands every kernel call to ``visit``. With None, kernels run as they would with no tuner."""
    outer = hooks.intercept
    hooks.intercept = None if visit is None else lambda call: visit(call, site_of(call))
    try:
        yield
    finally:
        hooks.intercept = outer


def steered(function: Callable[..., Any], visit: Visit) -> Callable[..., Any]:
    """The function, with ``visit`` in charge until the next is steered. So it covers the backward pass too."""

    def run(*args: Any, **kwargs: Any) -> Any:
        hooks.intercept = lambda call: visit(call, site_of(call))
        return function(*args, **kwargs)

    return run


def pinned_function(function: Callable[..., Any], pins: Mapping[Site, Config], target: Target) -> Callable[..., Any]:
    """For the caller's own process. Unless the function is the one kernel, pins hold process-wide while it runs."""
    visit = Spaces(target).pinned(pins)
    hooks.route_libraries()

    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Tunable) and len(pins) == 1:
            call = TunableCall(function, args, kwargs)
            return visit(call, site_of(call))
        with visiting(visit):
            return function(*args, **kwargs)

    return run


class Spaces:
    """Maps stored configs back to the live ones, which may hold code and dtypes."""

    def __init__(self, target: Target | None) -> None:
        self._target = target
        self._known: dict[Site, Space] = {}

    def of(self, call: KernelCall, site: Site) -> Space:
        if site not in self._known:
            self._known[site] = as_space(call.space(self._target))
        return self._known[site]

    def live(self, call: KernelCall, site: Site, config: Config) -> Config:
        found = self.of(call, site).find(config)
        if found is not None:
            return found
        default = call.default()
        return default if default is not None and default == config else config

    def starters(self, call: KernelCall, site: Site) -> Iterator[Config]:
        """The configs to run a kernel with while nothing is known about it, the likeliest first."""
        default = call.default()
        if default is not None and call.allows(default, self._target):
            yield default
        yield from (c for c in self.of(call, site) if c != default and call.allows(c, self._target))

    def pinned(self, pins: Mapping[Site, Config]) -> Visit:
        return functools.partial(self._run_pinned, pins)

    def _run_pinned(self, pins: Mapping[Site, Config], call: KernelCall, site: Site) -> Any:
        config = pins.get(site)
        if config is None:
            # A key can depend on the inputs' values, or on another kernel's config.
            fits = (c for other, c in pins.items() if other.kernel == site.kernel and self.of(call, site).find(c))
            config = next((c for c in fits if call.allows(self.live(call, site, c), self._target)), None)
        if config is None:
            config = next(self.starters(call, site), None)
        if config is None:
            raise BadInput(f"{site.kernel} has no config for {site.key}")
        return call.run(self.live(call, site, config))
