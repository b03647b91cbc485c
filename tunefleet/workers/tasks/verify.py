"""``tunefleet verify`` in the child: finds a table's kernels in today's code, and asks what the runtime would serve."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tunefleet.backends import registry
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput
from tunefleet.model import Target
from tunefleet.naming.kernels import plain_name
from tunefleet.runtime.catalog import Version
from tunefleet.runtime.factories import factory_of
from tunefleet.runtime.fingerprint import Walk
from tunefleet.runtime.lookup import Section
from tunefleet.runtime.tunable import Tunable, TunableCall
from tunefleet.workers import protocol as p
from tunefleet.workers.execution import loading
from tunefleet.workers.execution.definitions import PartialModule

_ADVICE = "Give --import a module that makes it, or pass over it with --skip."


def _as_call(value: Any) -> KernelCall | None:
    if isinstance(value, Tunable):
        return TunableCall(value, (), {})
    return next(filter(None, (backend.bare_call(value) for backend in registry.imported())), None)


def _existing_kernels() -> list[KernelCall]:
    """Every kernel in this process, wherever it is kept, as a call with no arguments."""
    gc.unfreeze()
    objects = gc.get_objects()
    kinds = {Tunable}
    for kind, example in {type(each): each for each in objects}.items():
        with contextlib.suppress(Exception):  # A proxy may raise when it is asked for its class.
            if any(backend.owns(example) for backend in registry.imported()):
                kinds.add(kind)
    return list(filter(None, (_as_call(each) for each in objects if type(each) in kinds)))


def _why_stale(here: Version, fingerprint: str, target: Target) -> str | None:
    """The runtime's own verdict on a section with this fingerprint and target."""
    return here.why_stale(Section.of("", fingerprint, target, default=None, entries=[], rules={}))


class _Verifier:
    """Holds what has been loaded for one task. It loads no more of the user's code than its kernels need."""

    def __init__(self, task: p.Verify, send: Callable[[Any], None]) -> None:
        self._task = task
        self._send = send
        self._import_errors: dict[str, str] = {}  # by module
        self._partial: dict[str, PartialModule] = {}
        self._kernels: list[KernelCall] | None = None  # None once more code has been loaded

    def run(self) -> None:
        for module in self._task.imports:
            self._import(module)
        for kernel in self._task.kernels:
            self._send(p.Stage("verify"))
            try:
                self._send(self._verdict(kernel))
            except Exception as error:
                self._send(p.Verdict(kernel.name, problem=loading.users_traceback(error)))

    def _import(self, module: str) -> None:
        self._send(p.Stage("verify"))
        try:
            loading.import_module(module)
        except BadInput as error:
            self._import_errors[module] = str(error)

    def _define(self, kernel: p.TableKernel, module: str, path: str) -> None:
        if module in sys.modules and module not in self._partial:
            return
        if module not in self._partial:
            self._partial[module] = PartialModule(module, path)
        self._partial[module].define(kernel.word, is_factory="<locals>" in kernel.name)
        self._kernels = None

    def _load_own_module(self, kernel: p.TableKernel) -> None:
        path = kernel.path
        if path is None and kernel.module in self._import_errors:
            with contextlib.suppress(Exception):  # Its package may fail too.
                path = getattr(importlib.util.find_spec(kernel.module), "origin", None)
        if path is not None:
            try:
                self._define(kernel, kernel.module, path)
            except BadInput as error:
                self._import_errors.setdefault(kernel.module, str(error))

    def _namesakes(self, kernel: p.TableKernel) -> list[KernelCall]:
        if self._kernels is None:
            self._kernels = _existing_kernels()
        found = []
        for call in self._kernels:
            with contextlib.suppress(AttributeError):  # Its constructor failed, or it wraps no function.
                if call.plain_name == plain_name(kernel.name):
                    found.append(call)
        return found

    def _calls(self, kernel: p.TableKernel) -> list[KernelCall]:
        """Those that the runtime would look up under this name."""
        has_suffix = kernel.name != plain_name(kernel.name)
        return [call for call in self._namesakes(kernel) if not has_suffix or call.suffixed_name == kernel.name]

    def _causes(self, kernel: p.TableKernel) -> tuple[str | None, ...] | None:
        """For each version, why it does not fit. None if the kernel has not been found."""
        calls = self._calls(kernel)
        if not calls:
            return None
        made = [Version.of(Walk(*call.code), with_released=True) for call in calls]
        by_version = ([_why_stale(here, each.fingerprint, each.target) for here in made] for each in kernel.versions)
        return tuple(None if None in causes else causes[0] for causes in by_version)

    def _verdict(self, kernel: p.TableKernel) -> p.Verdict:
        self._load_own_module(kernel)
        causes = self._causes(kernel)
        for other in kernel.mentions:
            if causes is None or (None not in causes and other.has_override):
                if other.root not in sys.path:
                    sys.path.append(other.root)
                with contextlib.suppress(BadInput):  # A file that is not Python makes no kernel.
                    self._define(kernel, other.module, other.path)
                causes = self._causes(kernel)
        if causes is not None and None in causes:
            failure = self._import_errors.get(kernel.module, "").partition("\n")[0]
            return p.Verdict(kernel.name, causes, remark=failure and f"only its definition was run, since {failure}")
        if causes is None:
            made = self._namesakes(kernel)
            if any(kernel.namesakes.isdisjoint([call.suffixed_name, call.kernel]) for call in made):
                causes = ("it is made with other configs or values now",) * len(kernel.versions)
            elif (causes := self._by_factory(kernel)) is not None and None in causes:
                return p.Verdict(kernel.name, causes, remark="judged by its factory, since no import makes it")
            elif made:
                return p.Verdict(kernel.name, is_left_over=True)
        problem = self._problem(kernel, is_found=causes is not None)
        if problem is None and causes is None:
            causes = ("it is no longer in the code",) * len(kernel.versions)
        return p.Verdict(kernel.name, causes or (), problem=problem)

    def _by_factory(self, kernel: p.TableKernel) -> tuple[str | None, ...] | None:
        factory = factory_of(kernel.module, plain_name(kernel.name).partition(":")[2])
        if factory is None or not any(version.factory for version in kernel.versions):
            return None
        here = Version.of(Walk(factory), with_released=False)
        return tuple(_why_stale(here, version.factory, version.target) for version in kernel.versions)

    def _problem(self, kernel: p.TableKernel, *, is_found: bool) -> str | None:
        """Why a kernel that seems stale or missing may not be."""
        modules: Sequence[str] = [kernel.module]
        if not is_found or not kernel.module:
            modules = [kernel.module, *self._task.imports, *(other.module for other in kernel.mentions)]
        for module in modules:
            if module in self._partial and self._partial[module].errors:
                return self._partial[module].errors[0]
            if module in self._import_errors and not (is_found and module in self._partial):
                return self._import_errors[module]
        overriding = [other.path for other in kernel.mentions if other.has_override]
        if overriding and not any(call.override_arguments() for call in self._calls(kernel)):
            return f"{overriding[0]} may override it, but not on import. {_ADVICE}"
        if is_found:
            return None
        factory = factory_of(kernel.module, plain_name(kernel.name).partition(":")[2])
        if factory is not None or (not kernel.module and kernel.mentions):
            return f"no import makes it, so it may be made as the program runs. {_ADVICE}"
        return None


def verify(setup: p.Setup, task: p.Verify, send: Callable[[Any], None]) -> p.Finished:
    setup.sources.install()
    registry.route_calls()
    _Verifier(task, send).run()
    return p.Finished(needs_restart=True)
