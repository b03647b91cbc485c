"""Pickles a kernel, or a call's arguments, for a recording.

What a worker can import goes by its name, so that a library lists its configs afresh for each device. The rest goes by
value, so that the script is never run again. Tensors are taken out wherever they are, and described apart.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy

from tunefleet.backends import registry
from tunefleet.capture import addresses, functions
from tunefleet.capture.tensors import NotReplayable, Tensors
from tunefleet.model import Fields, digest, dtype_name
from tunefleet.naming import module_name, qualified_name, syntax
from tunefleet.naming.summaries import layers
from tunefleet.recording import rebuild
from tunefleet.runtime.fingerprint import is_installed
from tunefleet.runtime.tunable import Tunable
from tunefleet.search_spaces.space import Grid, Joined, Listed
from tunefleet.search_spaces.sums import Sum
from tunefleet.workers.accuracy import pytree

_MAX_PICKLE_BYTES = 16 << 20
_PROTOCOL = 4
_LEAST_FLOATS_AS_DATA = 16  # A list of this many floats is data, as a tensor is.
_NUMBERS = (float, int, numpy.floating)
_CACHE = type(functools.cache(print))  # The class has no public name.
_SCRIPTS = ("__main__", "__mp_main__")


def import_root(module: types.ModuleType) -> str | None:
    """The folder from which the module's name leads to its file. None if there is none."""
    stem = os.path.splitext(os.path.abspath(module.__file__ or ""))[0].removesuffix(f"{os.sep}__init__")
    tail = os.sep + module.__name__.replace(".", os.sep)
    return stem.removesuffix(tail) or os.sep if stem.endswith(tail) else None


def _can_be_imported(name: str | None) -> bool:
    """A module that calls kernels while it is being imported is a script in all but name."""
    module = sys.modules.get(name or "")
    if module is None or name in _SCRIPTS:
        return False
    file = getattr(module, "__file__", None)
    if file is None:  # It is built in, or was made in memory.
        return name in sys.builtin_module_names or "." in str(name)
    if is_installed(file) or str(name).partition(".")[0] == "tunefleet":
        return True
    return import_root(module) is not None and not getattr(module.__spec__, "_initializing", False)


def _is_found_by_name(value: Any) -> bool:
    """Of a function or a class."""
    if not _can_be_imported(value.__module__):
        return False
    found: Any = sys.modules[value.__module__]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _variables(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """The variables that a module has once it is imported, and the attributes of its own classes."""
    source = syntax.source_file(getattr(module, "__file__", None))
    for name, value in list(vars(module).items()):
        if source is not None and name in source.rebound:
            continue
        yield name, value
        if isinstance(value, type) and value.__module__ == module.__name__:
            yield from ((f"{name}.{member}", item) for member, item in list(vars(value).items()))


def place_of(kernel: Any) -> tuple[str, str] | None:
    """The module and the variable that lead to a kernel or to a wrapper of it. None if a worker could not find it."""
    function = next((layer for layer in layers(kernel) if isinstance(layer, types.FunctionType)), None)
    if function is None or not _can_be_imported(function.__module__):
        return None
    module = sys.modules[function.__module__]
    name = function.__qualname__
    if any(layer is kernel for layer in layers(vars(module).get(name))):
        return module.__name__, name
    paths = (path for path, value in _variables(module) if any(layer is kernel for layer in layers(value)))
    return next(((module.__name__, path) for path in paths), None)


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MAX_PICKLE_BYTES:
            raise NotReplayable(f"its arguments or its code hold over {_MAX_PICKLE_BYTES >> 20} MB of Python objects")
        return super().write(data)


class Pickler(cloudpickle.Pickler):
    """Makes one pickle. It notes the modules that the pickle will import, and the integers that may be addresses."""

    def __init__(self, tensors: Tensors) -> None:
        self._buffer = _BoundedBuffer()
        super().__init__(self._buffer, protocol=_PROTOCOL)
        self._tensors = tensors
        self._scopes: dict[int, tuple[Any, dict[str, Any]]] = {}  # Functions that share their globals still do.
        self._large_integers: list[int] = []
        self.modules: set[str] = set()

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        if addresses.among(numpy.array(self._large_integers, "uint64")).any():
            raise NotReplayable("it is given a memory address as a number, which would mean nothing in another process")
        return self._buffer.getvalue()

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """What is not pickled, as ``replay.tensors.Unpickler`` takes it."""
        kind = type(value)
        if kind is int and addresses.LEAST <= value < 1 << 63:
            self._large_integers.append(value)
        elif kind in (list, tuple) and math.prod(_shape_of_floats(value) or [0]) >= _LEAST_FLOATS_AS_DATA:
            return "floats", self._tensors.add(numpy.array(value)), kind
        elif pytree.is_torch(value) and value.is_meta and kind is sys.modules["torch"].Tensor:
            return "meta", tuple(value.shape), value.stride(), dtype_name(value.dtype)
        elif pytree.is_torch(value) or pytree.is_numpy(value):
            if self._tensors.number_of(value) is not None:
                return "tensor", self._tensors.add(value), None, {}
            # Libraries note a tensor's format in its attributes. The private ones are hooks and caches.
            attributes = {name: item for name, item in pytree.attributes(value).items() if _is_setting(name, item)}
            return "tensor", self._tensors.add(value), kind, attributes
        elif kind.__module__ == "torch" and kind.__name__ == "device" and value.type not in ("cpu", "meta"):
            return ("device",)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, types.FunctionType):
            return self._reduce_function(value)
        elif isinstance(value, type):
            return self._reduce_class(value)
        elif type(value) is _CACHE and not _is_found_by_name(value):
            return functools.cache, (value.__wrapped__,)
        elif value is os.environ:
            return getattr, (os, "environ")
        elif isinstance(value, Fields):
            return dict, (dict(value),)
        elif isinstance(value, Grid):
            return rebuild.grid, (value.values,)
        elif isinstance(value, Joined | Sum):
            return rebuild.added, (value.parts,)
        elif isinstance(value, Listed):
            return list, (list(value),)
        return self._reduce_kernel(value)

    def _reduce_kernel(self, value: Any) -> Any:
        backend = next((backend for backend in registry.imported() if backend.owns(value)), None)
        if backend is None and not isinstance(value, Tunable):
            return NotImplemented
        if place := place_of(value):
            self.modules.add(place[0])
            return rebuild.found_in_module, (*place, type(value).__name__)
        if backend is None:
            return rebuild.tunable, (value.function, value.options())
        return rebuild.kernel, (backend.name, *backend.take_apart(value))

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if _is_found_by_name(function):
            self.modules.add(function.__module__)
            return NotImplemented
        own = function.__globals__
        if id(own) not in self._scopes:
            name = module_name(types.SimpleNamespace(__module__=own.get("__name__", "")))
            self._scopes[id(own)] = own, {"__name__": name, "__package__": own.get("__package__")}
        _, scope = self._scopes[id(own)]
        arguments = (functions.describe_code(function.__code__), scope)
        return rebuild.function, arguments, functions.state_of(function), None, None, rebuild.fill_function

    def _reduce_class(self, cls: type) -> Any:
        module = sys.modules.get(cls.__module__)
        with contextlib.ExitStack() as stack:
            if _can_be_imported(cls.__module__):
                self.modules.add(cls.__module__)
            elif module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            reduced = super().reducer_override(cls)
        if reduced is NotImplemented:
            return reduced
        # cloudpickle gives a class a random id, by which pickles of it load as one class. A kernel and its arguments
        # may come from different processes, so the id must not be random.
        make, arguments, *rest = reduced
        stable = digest(qualified_name(cls))
        return make, tuple(stable if _is_random_id(each) else each for each in arguments), *rest


def _shape_of_floats(value: Any) -> tuple[int, ...] | None:
    """Of a sequence of floats, or of lists of them that are all alike. None for anything else."""
    if value and isinstance(value[0], _NUMBERS):
        floats = sum(isinstance(item, float | numpy.floating) for item in value)
        is_floats = 2 * floats > len(value) and all(isinstance(item, _NUMBERS) for item in value)
        return (len(value),) if is_floats else None
    if not value or any(type(row) is not list or row is value for row in value):
        return None
    first, *others = set(map(_shape_of_floats, value))
    return None if others or first is None else (len(value), *first)


def _is_random_id(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{32}", value) is not None


def _is_setting(name: str, value: Any) -> bool:
    """An attribute that is a method or a hook may lead to the whole model."""
    is_plain = isinstance(value, bool | int | float | str | tuple | None) or pytree.is_torch(value)
    return not name.startswith("_") and (is_plain or pytree.is_numpy(value) or "dtype" in type(value).__name__)
