"""Where the backends meet the rest of tunefleet: kernel calls, compiles and launches come through here."""

from __future__ import annotations

import abc
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tunefleet.model import Config, Resources, Status, Target

COMPILERS = ("triton", "tilelang")


class KernelCall(abc.ABC):
    """One call of something that has a config: a tunable function, or a library's autotuned kernel."""

    kernel: str
    code: tuple[Any, ...]  # what the kernel's fingerprint covers
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @abc.abstractmethod
    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        """The arguments by name, and the kernel's own key fields if it has any."""

    @abc.abstractmethod
    def space(self, target: Target | None) -> Any:
        """A grid or a list of configs for these arguments."""

    def allows(self, config: Config, target: Target | None) -> bool:
        return True

    def default(self) -> Config | None:
        """What runs when nothing was tuned, if that is known."""
        return None

    @abc.abstractmethod
    def run(self, config: Config) -> Any: ...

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

    def launching(self, backend: str) -> None: ...

    def launched(self, binary: Binary) -> None: ...


# Process-wide, because backward passes run on other threads.
intercept: Callable[[KernelCall], Any] | None = None
observer: Observer | None = None


def backend(name: str) -> Any:
    """The module that builds for a compiler. This imports the compiler."""
    return importlib.import_module(f"tunefleet.backends.{name}_builds")


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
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


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Runs ``action`` now if the module is loaded, and otherwise right after it is."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))
