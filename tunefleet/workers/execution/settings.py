"""Process-wide state that a result can depend on: the random generators, torch's switches, variables and flags."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunefleet.workers.execution.module_state import FLAG_TYPES, Modules, Place


def seed_everything(seed: int, device: str) -> None:
    """This comes before every checked run, so it seeds only the one device, which is quicker than ``manual_seed``."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if device != "cpu":
            getattr(torch, device).manual_seed(seed)


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


@functools.cache
def _torch_switches() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to read and to set each."""
    torch = sys.modules["torch"]
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "deterministic": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn tf32": _attribute(torch.backends.cudnn, "allow_tf32"),
    }


def _read_torch_switches() -> dict[str, Any]:
    if "torch" not in sys.modules:
        return {}
    values = {}
    for name, (read, _) in _torch_switches().items():
        with contextlib.suppress(RuntimeError):  # torch refuses to read a TF32 switch that was set by its newer name.
            values[name] = read()
    return values


@dataclass(frozen=True)
class CaseSettings:
    """The settings as one case's input builder left them."""

    torch: Mapping[str, Any]
    environment: Mapping[str, str | None]  # only the variables that it changed; None for one that it removed
    flags: Mapping[Place, Any] = field(default_factory=dict)  # in modules; only those that some builder has changed


class Settings:
    """Holds the settings as the workload's import left them, and switches the process from one case's to another's.

    Without it, a builder that sets the default dtype would set it for every case that comes later in the same child.
    """

    def __init__(self) -> None:
        self._after_import: CaseSettings | None = None
        self._original_variables: dict[str, str | None] = {}  # those that any builder has changed
        self._before_build: dict[str, str] = {}
        self._flags_before_build: dict[Place, tuple[dict[Any, Any], Any]] = {}
        # For each flag that a builder has changed, its namespace and its value before that.
        self._original_flags: dict[Place, tuple[dict[Any, Any], Any]] = {}

    def begin_build(self, modules: Modules) -> None:
        """Modules' flags stay as they are, since one may record a set-up that must not be repeated."""
        if self._after_import is None:
            self._after_import = CaseSettings(_read_torch_switches(), {})
        self._apply_to_process(self._after_import)
        self._before_build = dict(os.environ)
        self._flags_before_build = modules.flags()

    def end_build(self) -> CaseSettings:
        before, after = self._before_build, dict(os.environ)
        changed = {name: after.get(name) for name, _ in before.items() ^ after.items()}
        for name in changed:
            self._original_variables.setdefault(name, before.get(name))
        flags = {}
        for place, (namespace, value_before) in self._flags_before_build.items():
            _, name = place
            value = namespace.get(name, value_before)
            was_replaced = type(value) in FLAG_TYPES and value != value_before
            if was_replaced or place in self._original_flags:
                self._original_flags.setdefault(place, (namespace, value_before))
                flags[place] = value
        return CaseSettings(_read_torch_switches(), changed, flags)

    def apply(self, settings: CaseSettings) -> None:
        self._apply_to_process(settings)
        for place, (namespace, original) in self._original_flags.items():
            _, name = place
            namespace[name] = settings.flags.get(place, original)

    def _apply_to_process(self, settings: CaseSettings) -> None:
        now = _read_torch_switches()
        for name, value in settings.torch.items():
            if now.get(name, value) != value:
                _, write = _torch_switches()[name]
                write(value)
        for name, text in {**self._original_variables, **settings.environment}.items():
            if text is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = text
