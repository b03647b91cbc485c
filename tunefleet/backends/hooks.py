"""Where the backends meet the rest of tunefleet: kernel calls, compiles and launches come through here."""

from __future__ import annotations

import abc
import functools
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tunefleet.model import Config, Key, Resources, Status, Target
from tunefleet.naming import qualified_name

COMPILERS = ("triton", "tilelang")


@dataclass(frozen=True)
class OwnReference:
    """A reference that a kernel brings with it."""

    function: Callable[..., Any]
    run: Callable[[], Any]  # stands in for the call
    rtol: float | None
    atol: float | None


class KernelCall(abc.ABC):
    """One call of something that has a config: a tunable function, or a library's autotuned kernel."""

    owner: Any  # the tunable or the autotuner
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    travels = True  # a config that it allows may be used on a shape that it was not validated on

    @property
    @abc.abstractmethod
    def function(self) -> Any: ...

    @property
    def kernel(self) -> str:
        return qualified_name(self.function)

    @property
    @abc.abstractmethod
    def code(self) -> tuple[Any, ...]:
        """What the kernel's fingerprint covers."""

    @abc.abstractmethod
    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        """The arguments by name, and the kernel's own key fields if it has any."""

    def key_values(self) -> Hashable:
        """Quickly, something that tells the kernel's own key fields apart. None if it has none."""
        fields = self.key_parts()[1]
        return None if fields is None else tuple(fields.items())

    @abc.abstractmethod
    def space(self, target: Target | None, more: Iterable[Config] = ()) -> Any:
        """A grid or a list of configs for these arguments, with whichever of ``more`` a library's pruning lets by."""

    def hints(self, target: Target | None) -> Iterable[Config]:
        """Configs to try first, whether or not they are in the space."""
        return ()

    @property
    def has_hints(self) -> bool:
        return False

    def own_choice(self, names: Iterable[str]) -> Config | None:
        """What a launch with no autotuner was given for these parameters."""
        return None

    def fallback(self, key: Key, target: Target) -> Config | None:
        """The config to serve where the table has none. None leaves the choice to the kernel."""
        return None

    @abc.abstractmethod
    def untuned(self) -> Any:
        """Runs as it would with no tunefleet."""

    def reference(self) -> OwnReference | None:
        return None

    def allows(self, config: Config, target: Target | None) -> bool:
        return True

    def default(self) -> Config | None:
        """What runs when nothing was tuned, if that is known."""
        return None

    @abc.abstractmethod
    def run(self, config: Config) -> Any: ...

    def remember(self, server: Any, token: Hashable, config: Config) -> None:  # noqa: B027
        """The server will give this config whenever ``token`` is the same: ``key_values`` and the arguments' marks."""

    def steers_others(self) -> bool:
        """Whether code outside the call has looked at its config, so that timing the call alone would mislead."""
        return False


@dataclass(frozen=True)
class Build:
    """One compile, complete enough to be done on a host that has neither the device nor the user's code."""

    id: str
    backend: str
    payload: bytes


class CompileFailure(Exception):
    """The compiler refused a config, or found that it can't fit the device."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Planned(BaseException):
    """A call that was made only for its compiles has reached a launch."""


@dataclass(frozen=True)
class Binary:
    """A compiled kernel that was launched."""

    resources: Callable[[], Resources]
    sources: Callable[[], dict[str, str]]  # generated source and IR, by file name


class Observer(Protocol):
    """A worker's view of the compilers."""

    max_shared_bytes: int | None
    planning: bool  # compile, but raise Planned where a launch would be

    def compile(self, build: Callable[[], Build | None], here: Callable[[], Any]) -> Any:
        """Called on a cache miss. Returns ``here()``, or raises to have ``build()`` compiled elsewhere."""

    def note(self, message: str) -> None: ...

    def launching(self, backend: str) -> None: ...

    def launched(self, binary: Binary) -> None: ...


# Process-wide, because backward passes run on other threads.
intercept: Callable[[KernelCall], Any] | None = None
observer: Observer | None = None
server: Any = None  # what `tunefleet.use` has set up


def route(call: KernelCall, wrap: Callable[[KernelCall], KernelCall] | None) -> Any:
    """Runs a library's call under the tuner, or under a table, or else as it is."""
    chooser = intercept or server
    return call.untuned() if chooser is None else chooser(wrap(call) if wrap else call)


def calls(name: str) -> Any:
    """The module that routes a compiler's autotuned kernels, which it does from now on."""
    module = importlib.import_module(f"tunefleet.backends.{name}.calls")
    module.install()
    return module


@functools.cache
def route_libraries() -> None:
    for name in COMPILERS:
        when_imported(name, functools.partial(calls, name))


def check_version(name: str, version: str, known: tuple[str, ...]) -> None:
    if not any(re.match(rf"{re.escape(release)}(?!\d)", version) for release in known):
        message = f"tunefleet is tested with {name} {known[0]} to {known[-1]}, and this is {version}"
        (observer.note if observer else warnings.warn)(message)


def backend(name: str) -> Any:
    """The module that builds for a compiler. This imports the compiler."""
    return importlib.import_module(f"tunefleet.backends.{name}.builds")


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], Any]) -> None:
        self._name, self._action, self._busy = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._busy:
            return None
        self._busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._busy = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: types.ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self._action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[], Any]) -> None:
    """Runs ``action`` now if the module is loaded, and otherwise right after it is."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))
