"""What a workload's modules keep between calls: their variables, and the caches, buffers and objects in them.

Only the user's own modules and the package of the workload's function are looked at, and only one level deep.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

from tunefleet.runtime.fingerprint import in_toolchain, is_installed
from tunefleet.runtime.workload import Workload
from tunefleet.workers.accuracy import memory

_MAX_COPIED_BYTES = 64 << 20  # Modules may hold a model's weights, so only their smallest arrays are copied.
_WORKERS_OWN = ("tunefleet", "__main__", "__mp_main__")
FLAG_TYPES = (type(None), bool, int, float, str)

_CACHE: Any = type(functools.cache(print))  # The class has no public name.

Place = tuple[int, Any]  # the id of a namespace, and a name in it
Scopes = dict[str, dict[str, Any]]  # modules' variables, by the module's name

_last_looks: dict[str, tuple[dict[str, Any], Scopes]] = {}  # by package: `sys.modules` as it was, and what was found


@functools.cache
def _is_users_file(path: str) -> bool:
    return not is_installed(path)


def _scopes_of(package: str) -> Scopes:
    """A look at each of torch's modules costs more than all else in a small case, so it waits for a new import."""
    modules = sys.modules.copy()
    if package in _last_looks and _last_looks[package][0] == modules:
        return _last_looks[package][1]
    scopes = {}
    for name, module in modules.items():
        scope = getattr(module, "__dict__", {})
        top, path = name.partition(".")[0], scope.get("__file__")
        if not isinstance(path, str) or top in _WORKERS_OWN or in_toolchain(top):
            continue
        if top == package or _is_users_file(path):
            scopes[name] = scope
    _last_looks[package] = (modules, scopes)
    return scopes


class Modules:
    """Holds the variables of the modules that a workload had imported when this was made."""

    def __init__(self, workload: Workload) -> None:
        package = str(getattr(workload.function, "__module__", "")).partition(".")[0]
        self._scopes = _scopes_of(package)

    def values(self) -> Iterator[Any]:
        for scope in self._scopes.values():
            yield from (value for name, value in list(scope.items()) if not name.startswith("__"))

    def namespaces(self) -> list[dict[Any, Any]]:
        """The modules' variables, their dicts, and the attributes of their own classes' instances."""
        found = list(self._scopes.values())
        for value in self.values():
            if issubclass(type(value), dict):
                found.append(value)
            elif type(value).__module__ in self._scopes and type(getattr(value, "__dict__", None)) is dict:
                found.append(vars(value))
        return list({id(namespace): namespace for namespace in found}.values())

    def flags(self) -> dict[Place, tuple[dict[Any, Any], Any]]:
        """Each bool, number, string and None in those namespaces, with the namespace that has it."""
        return {
            (id(namespace), name): (namespace, value)
            for namespace in self.namespaces()
            for name, value in dict.items(namespace)
            if type(value) in FLAG_TYPES
        }


class Snapshot:
    """Holds shallow copies of some modules' containers and buffers. It never changes."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        sequences = [value for value in modules.values() if type(value) in (list, set)]
        self._containers: list[tuple[Any, Any]] = [(each, dict(dict.items(each))) for each in modules.namespaces()]
        self._containers += [(each, copy.copy(each)) for each in sequences]
        held = (value for namespace in modules.namespaces() for value in dict.values(namespace))
        self._blocks: list[memory.Block] = []
        room_bytes = _MAX_COPIED_BYTES
        for raw in sorted((raw for raw in map(memory.raw_bytes, held) if raw is not None), key=len):
            room_bytes -= len(raw)
            if room_bytes < 0:
                break
            self._blocks.append(memory.Block.in_place(raw))

    @contextlib.contextmanager
    def restored(self) -> Iterator[bool]:
        """Puts the modules back as they were for a while, and gives whether that changed anything.

        What ``functools.cache`` keeps is dropped, and does not come back.
        """
        changed = [(each, copy.copy(each), then) for each, then in self._containers if not _same_items(each, then)]
        blocks = [block for block in self._blocks if block.changed()]
        present_blocks = [memory.Block.in_place(block.live) for block in blocks]
        caches = [value for value in self._modules.values() if type(value) is _CACHE and value.cache_info().currsize]
        for container, _, then in changed:
            _refill(container, then)
        for block in blocks:
            block.restore()
        for cache in caches:
            cache.cache_clear()
        try:
            yield bool(changed or blocks or caches)
        finally:
            for container, present, _ in changed:
                _refill(container, present)
            for block in present_blocks:
                block.restore()


def _same_items(container: Any, then: Any) -> bool:
    """By identity, since comparing users' values may run their code."""
    if len(container) != len(then):
        return False
    if isinstance(container, dict):
        return all(name in then and then[name] is value for name, value in dict.items(container))
    return {id(item) for item in container} == {id(item) for item in then}


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, list):
        container[:] = items
    elif isinstance(container, set):
        container.intersection_update(items)
        container.update(items)
    else:  # It is never emptied, since another thread may be running the module's code.
        for name in container.keys() - items.keys():
            del container[name]
        container.update(items)
