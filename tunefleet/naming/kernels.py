"""The name of a kernel in stores and tables.

A kernel's *plain name* is its function's ``module:qualname``. Kernels from one factory, lambdas, and two tuners of one
function would share that. So one keeps it only if its module shows that it is the kernel meant. Any other has a suffix
hashed from what it was made with, as in ``ops:make.<locals>.kernel@1f2e3d4c``. Neither depends on what has been called.

A kernel's *owner* is the object that has its configs: a tunable, an autotuner, or a jitted function with an override.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunefleet.naming import qualified_name, syntax
from tunefleet.naming.summaries import kernel_summary, layers, short_hash

ATTRIBUTE = "_tunefleet_names"
_SUFFIXED = re.compile(r"(.+:.+)@[0-9a-f]{8}")


def plain_name(name: str) -> str:
    """A kernel's name without its suffix. Release 0.1.0 stored every kernel under this."""
    suffixed = _SUFFIXED.fullmatch(name)
    return name if suffixed is None else suffixed[1]


@dataclass
class _Names:
    """What has been worked out about one owner, which holds it. Only this module changes it."""

    owner_id: int  # A copy of the owner has its attributes, and may be another kernel.
    plain: str
    suffixed: str | None = None
    keeps_plain: bool = False
    module_state: tuple[int, int] | None = None  # for which `keeps_plain` was decided


def _names(owner: Any, function: Any) -> _Names:
    names: _Names | None = vars(owner).get(ATTRIBUTE)
    if names is None or names.owner_id != id(owner):
        names = vars(owner)[ATTRIBUTE] = _Names(id(owner), qualified_name(function))
    return names


def give_name(owner: Any, name: str) -> None:
    """For a kernel that was rebuilt from a recording, whose module is not there to say what it is called."""
    vars(owner)[ATTRIBUTE] = _Names(id(owner), plain=name, suffixed=name)


def suffixed_name(owner: Any, function: Any) -> str:
    """The name that the kernel has wherever it does not keep its plain one."""
    names = _names(owner, function)
    if names.suffixed is None:
        names.suffixed = f"{names.plain}@{short_hash(kernel_summary(owner))}"
    return names.suffixed


def kernel_name(owner: Any, function: Any) -> str:
    names = _names(owner, function)
    scope = _scope_of(function)
    # A kernel may be called while its module is still running, and defining others.
    module_state = (len(scope), id(scope.get(function.__qualname__)))
    if names.module_state != module_state:
        names.keeps_plain = _keeps_plain_name(owner, function, scope)
        names.module_state = module_state
    return names.plain if names.keeps_plain else suffixed_name(owner, function)


def names_of(wrapper: Any) -> set[str]:
    """Every name under which a log of misses may list the kernel that an object is or wraps. Empty if there is none."""
    chain = list(layers(wrapper))
    owner = next(filter(_is_tuner, chain), wrapper)
    if given := _given_name(owner):
        return {given}
    function = next(filter(inspect.isfunction, layers(owner)), owner)
    if function is owner or not hasattr(owner, "__dict__"):
        return set()
    return {qualified_name(function), suffixed_name(owner, function)}


def _scope_of(function: Any) -> Mapping[str, Any]:
    """The globals of the module that the function is named after. A decorator's wrapper has another module's."""
    own = getattr(function, "__globals__", {})
    if own.get("__name__") == function.__module__:
        return own
    return getattr(sys.modules.get(function.__module__), "__dict__", {})


def _is_tuner(value: Any) -> bool:
    if inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False  # `functools.wraps` gives a function the attributes of the tuner that it wraps.
    return hasattr(type(value), "decorator_options") or "configs" in getattr(value, "__dict__", ())


def _given_name(owner: Any) -> str | None:
    """A tunable's ``name=``."""
    return getattr(owner, "given_name", None) if _is_tuner(owner) else None


def _owner_in(value: Any, like: Any) -> Any:
    """The outermost layer of a value that is a tuner, or of the same class as ``like``. None if it has none."""
    return next((layer for layer in layers(value) if type(layer) is type(like) or _is_tuner(layer)), None)


def _keeps_plain_name(owner: Any, function: Any, scope: Mapping[str, Any]) -> bool:
    first, *rest = function.__qualname__.split(".")
    bound = scope.get(first)
    for part in rest:
        bound = vars(bound).get(part) if inspect.isclass(bound) else None
    if bound is not None:
        holder = _owner_in(bound, like=owner)
        if holder is not None:
            return holder is owner
        *_, innermost = layers(function)
        if not any(layer is innermost for layer in layers(bound)):
            return True  # The name is bound to a decorator that does not show what it wraps.
    return _is_only_one_assigned(owner, function, scope)


def _is_only_one_assigned(owner: Any, function: Any, scope: Mapping[str, Any]) -> bool:
    """Whether the module's top level assigns this kernel to a variable, and no other kernel of the same plain name."""
    source = syntax.source_file(scope.get("__file__"))
    variables = list(scope) if source is None else source.assigned_at_top_level()
    holders = [_owner_in(scope.get(variable), like=owner) for variable in variables]
    plain = (function.__module__, function.__qualname__)
    namesakes = {
        id(holder)
        for holder in holders
        if not _given_name(holder)
        for layer in layers(holder)
        if inspect.isfunction(layer) and (layer.__module__, layer.__qualname__) == plain
    }
    return namesakes == {id(owner)}
