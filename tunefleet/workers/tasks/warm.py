"""``tunefleet warm`` in a compile worker's child, which sees no device."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from tunefleet.backends import interception, registry
from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput
from tunefleet.model import Config, Target
from tunefleet.recording.launches import load_launch
from tunefleet.runtime import table
from tunefleet.runtime.catalog import Catalog
from tunefleet.runtime.choosing import Chosen, first_allowed
from tunefleet.runtime.keys import key_without_objects, make_key
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.pinning import Spaces
from tunefleet.workers.replay.kernels import RecordedKernel


class _Asked(BaseException):
    """Ends a call that was made only to learn its config. Not an ``Exception``, which user code might catch."""

    def __init__(self, call: KernelCall) -> None:
        self.call = call


@functools.cache
def _pretend(backend: str, arch: str) -> None:
    if arch != "cpu":
        when_imported(backend, functools.partial(registry.BACKENDS[backend].pretend_device, arch))


def warm(task: p.Warm) -> p.Warmed | p.Answered:
    what = task.what
    if isinstance(what, p.RecordedLaunch):
        launch = load_launch(task.folder, what.launch)
        _pretend(launch.backend, task.target.arch)
        registry.BACKENDS[launch.backend].compile_launch(launch, what.recorded, task.config)
        return p.Warmed()
    if what.kernel not in _replayers:
        _replayers[what.kernel] = _Replayer(task, what)
    replayer = _replayers[what.kernel]
    if what.only_asks:
        return replayer.ask(what.shape, task.target)
    replayer.compile(what.shape, task.target, task.config)
    return p.Warmed()


class _Replayer:
    """Holds one recorded kernel and the tables, for all of a child's tasks on that kernel."""

    def __init__(self, task: p.Warm, what: p.ReplayedCall) -> None:
        what.sources.install()
        registry.route_calls()
        # A library that saw a GPU when it was imported would go on to ask torch about it, so this comes first.
        self._kernel = RecordedKernel(task.folder, what.kernel, device="cpu")
        for backend in registry.BACKENDS:
            _pretend(backend, task.target.arch)
        self._tables = tables = what.tables
        self._catalog = Catalog(
            lambda: table.loads(Path(tables.path).read_bytes(), tables.path), allow_stale=False, device=None
        )
        self._owners: dict[int, Any] = {}  # The catalog knows kernels by id, so none may be freed.

    def _choose(self, call: KernelCall, target: Target) -> Chosen:
        self._owners[id(call.owner)] = call.owner
        name = self._kernel.name if call.owner is self._kernel.owner else call.kernel
        found = self._catalog.usables(self._tables.identities.get(name) or call, target)
        usables = [usable for usable in found if usable.sections]
        stale = [cause for usable in found for _, cause in usable.stale]
        if stale and not usables:
            return Chosen(None, None, f"its entries are stale, as {stale[0]}")
        key, older_key = make_key(*call.key_parts()), key_without_objects(*call.key_parts())
        return first_allowed(call, usables, key=key, older_key=older_key, exact_only=self._tables.exact_only)

    def _call(self, shape: str, interceptor: interception.Interceptor) -> None:
        sample = self._kernel.sample(shape)
        with interception.intercepting(interceptor):
            self._kernel.call(sample["entry"], self._kernel.arguments(sample, scale_down=False))

    def ask(self, shape: str, target: Target) -> p.Answered:
        def stop(call: KernelCall) -> None:
            raise _Asked(call)

        try:
            self._call(shape, stop)
        except _Asked as asked:
            chosen = self._choose(asked.call, target)
            return p.Answered(None, chosen.why_none) if chosen.choice is None else p.Answered(chosen.choice.config)
        raise BadInput("it no longer has a config to choose")

    def compile(self, shape: str, target: Target, config: Config | None) -> None:
        """Runs the host code around the kernels, on tensors in the host's memory. The kernels compile and don't run."""
        spaces = Spaces(target)

        def run(call: KernelCall) -> Any:
            kernel_key = p.KernelKey(call.kernel, make_key(*call.key_parts()))
            if call.owner is self._kernel.owner and config is not None:
                return call.run(spaces.live(call, kernel_key, config))
            served = self._choose(call, target).config
            return call.run(next(spaces.first_configs(call, kernel_key)) if served is None else served)

        self._call(shape, run)


_replayers: dict[str, _Replayer] = {}  # by kernel
