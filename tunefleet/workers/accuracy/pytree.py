"""Walks nested arguments and results: dicts, lists, tuples and objects with attributes or slots."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tunefleet.backends.registry import BACKENDS

Path = tuple[Any, ...]  # the indices, keys and attribute names that lead to a leaf

_NUMBERS = (bool, int, float, complex)
_SCALARS = frozenset((*_NUMBERS, str, type(None)))
# Callables from these packages are kernels and operators. What they hold is not data.
_PACKAGES_OF_CODE = ("tunefleet", "torch", "numpy", "tvm_ffi", *BACKENDS)


def is_torch(value: object) -> bool:
    """A workload that never imports torch must not pay for it, so this imports nothing."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_numpy(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def has_own_memory(tensor: Any) -> bool:
    """Whether a tensor is a view of one block, and not meta, sparse, quantized, or a wrapper around others."""
    torch = sys.modules["torch"]
    if tensor.is_meta:
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def is_code(value: Any) -> bool:
    """Whether it is a function, a class, a module or a kernel, as against a callable that holds data."""
    if _bound_to(value):
        return not holds_arrays(value)
    if isinstance(value, type | types.ModuleType | functools.partial) or inspect.isroutine(value):
        return True
    if not callable(value) or hasattr(value, "parameters"):  # A torch module has those.
        return False
    is_wrapper = hasattr(value, "__wrapped__")
    return is_wrapper or any(base.__module__.partition(".")[0] in _PACKAGES_OF_CODE for base in type(value).__mro__)


def _bound_to(value: Any) -> dict[str, Any]:
    """What a method or a partial passes to its function unseen. Empty for anything else."""
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return {"__self__": value.__self__}
    return {}


@functools.cache
def _slots(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its ``__dict__`` and in its slots."""
    kind: Any = type(value)
    found = dict(getattr(value, "__dict__", ()))
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # The slot is not set.
            found[name] = slot.__get__(value)
    return found


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's items by position, key or attribute. None for a leaf."""
    if type(value) in _SCALARS or is_torch(value) or is_numpy(value):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list) and value and all(type(item) in _NUMBERS for item in value):
        return None  # A list of numbers is compared as one array.
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, enum.Enum) or is_code(value):
        return None
    return _bound_to(value) or attributes(value) or None


def nodes(value: Any) -> list[Any]:
    """Every object in a nested value, once each, with containers and their keys. Each comes after what it holds."""
    seen: dict[int, Any] = {}  # It keeps them alive, so that no id is used twice.
    found = []

    def visit(node: Any) -> None:
        if id(node) in seen:
            return
        seen[id(node)] = node
        for item in _held_by(node):
            visit(item)
        found.append(node)

    visit(value)
    return found


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, set | frozenset):
        return list(value)
    if is_torch(value) or is_numpy(value):
        return list(attributes(value).values())
    return list((_bound_to(value) or children(value) or {}).values())


def holds_arrays(value: Any) -> bool:
    return any(is_torch(node) or is_numpy(node) for node in nodes(value))


def leaves(value: Any, path: Path = (), ancestors: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """An array is a leaf, and so is each array among its attributes, such as a weight's scales.

    ``ancestors`` holds the ids of the containers above, so that one which holds itself is entered once.
    """
    if id(value) in ancestors:
        return
    items = children(value)
    if items is not None:
        for name, item in items.items():
            yield from leaves(item, (*path, name), (*ancestors, id(value)))
        return
    yield path, value
    if is_torch(value) or is_numpy(value):
        for name, item in attributes(value).items():
            inner = leaves(item, (*path, name), (*ancestors, id(value)))
            yield from ((where, leaf) for where, leaf in inner if is_torch(leaf) or is_numpy(leaf))


def at(value: Any, path: Path) -> Any:
    """None if the path leads nowhere."""
    for name in path:
        items = children(value)
        value = (attributes(value) if items is None else items).get(name)
    return value
