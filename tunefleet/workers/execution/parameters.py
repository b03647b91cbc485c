"""Binds a case's parameters to those of its workload's input builder."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.model import Case, dtype_name
from tunefleet.runtime.workload import Workload


def parameters_of(workload: Workload) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters, and whether it takes others too."""
    parameters = inspect.signature(workload.build).parameters
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def bind_params(workload: Workload, case: Case) -> dict[str, Any]:
    """The case's parameters with the defaults filled in, and dtypes' names turned back into dtypes."""
    named, open_ended = parameters_of(workload)
    for name in case.params:
        if name not in named and not open_ended:
            raise BadInput(f"{case.workload} has no parameter {name}. {suggest(name, named)}")
    missing = [name for name, p in named.items() if p.default is p.empty and name not in case.params]
    if missing:
        raise BadInput(f"{case.workload} needs {', '.join(missing)}: add {' '.join(f'{n}=...' for n in missing)}")
    defaults = {name: p.default for name, p in named.items()}
    return {**defaults, **{name: _as_declared(name, value, defaults.get(name)) for name, value in case.params.items()}}


def _as_declared(name: str, value: Any, default: Any) -> Any:
    """A case holds only JSON values. This restores the tuple or dtype that the parameter's default or name implies."""
    if isinstance(value, list) and isinstance(default, tuple):
        return tuple(value)
    if not isinstance(value, str):
        return value
    if type(default) in (int, float):
        raise BadInput(f"{name} must be a number, not {value!r}")
    default_class = default if isinstance(default, type) else type(default)  # np.float32 is itself a class.
    library = default_class.__module__.partition(".")[0]
    if library not in ("torch", "numpy"):
        if not name.lower().endswith("dtype"):
            return value
        if isinstance(default, str) or "torch" not in sys.modules:
            return dtype_name(value)
        library = "torch"
    dtype = getattr(sys.modules[library], dtype_name(value), None)
    if not isinstance(dtype, type) and "dtype" not in type(dtype).__name__:
        raise BadInput(f"{name}={value} is not a dtype: use a name such as float16, bf16 or int32")
    return dtype


def call_with(function: Callable[..., Any], params: Mapping[str, Any]) -> Any:
    """Calls a function with those of the parameters that it names."""
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return function(**{name: value for name, value in params.items() if takes_all or name in parameters})
