"""Enum members and dtypes, which a case holds by name: how to recognise them, name them and find them again."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import operator
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import canonical, dtype_name, plain

_DTYPE_LIBRARIES = {"torch": "torch", "numpy": "numpy", "np": "numpy"}  # by the prefix that people write
_LIKE_A_DTYPE = re.compile(r"(b?float|u?int|complex|fp|bf)\d\w*|bool_?|float|int|half|double|long|short")
_DOTTED_NAME = re.compile(r"([A-Za-z_][\w.]*)\.([A-Za-z_][\w|]*)")


def is_enum_class(kind: Any) -> bool:
    """pybind11's enums are not subclasses of ``Enum``, but have the same attributes."""
    return isinstance(kind, type) and isinstance(getattr(kind, "__members__", None), Mapping)


def is_dtype_class(kind: Any) -> bool:
    """Some compilers' dtypes are strings. Those need no restoring, and are not counted."""
    if not isinstance(kind, type) or issubclass(kind, str) or is_enum_class(kind):
        return False
    return any(base.__name__ == "dtype" for base in kind.__mro__)


def class_of(value: Any) -> type:
    """A value's class, except that NumPy's scalar types, such as ``np.int8``, count as its dtypes."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, type) and issubclass(value, numpy.generic):
        return numpy.dtype
    return type(value)


def is_dtype(value: Any) -> bool:
    return is_dtype_class(class_of(value))


def is_named(value: Any) -> bool:
    return is_dtype(value) or is_enum_class(type(value))


def members_of(kind: Any) -> Mapping[str, Any]:
    members: Mapping[str, Any] = kind.__members__
    return members


def with_full_names(value: Any) -> Any:
    """Like ``plain``, but gives ``Act.Gelu`` and ``torch.int8``, which need no declaration to be understood."""
    if isinstance(value, list | tuple):
        return [with_full_names(item) for item in value]
    if isinstance(value, Mapping):
        return {str(plain(name)): with_full_names(item) for name, item in value.items()}
    if is_enum_class(type(value)) and value.name:
        return f"{type(value).__name__}.{value.name}"
    library = class_of(value).__module__.partition(".")[0]
    if is_dtype(value) and library in _DTYPE_LIBRARIES:
        return f"{library}.{plain(value)}"
    return plain(value)


def member_of(kind: Any, value: Any) -> Any:
    """The member that has this value or name, with or without its class's name. None if there is none."""
    members = members_of(kind)
    for member in members.values():
        if canonical(member.value) == canonical(value):
            return member
    is_flag = issubclass(kind, enum.Flag)
    if is_flag and type(value) is int:
        with contextlib.suppress(ValueError):
            return kind(value)
    if not isinstance(value, str):
        return None
    if is_flag and "|" in value:
        parts = [member_of(kind, part.strip()) for part in value.split("|")]
        return None if None in parts else functools.reduce(operator.or_, parts)
    owner, _, name = value.rpartition(".")
    if owner and owner.rpartition(".")[2].lower() != kind.__name__.lower():
        return None
    if name in members:
        return members[name]
    # `dtype_name` ignores letter case. It also undoes a shape list's respelling of a member such as FP16.
    alike = {member for other, member in members.items() if dtype_name(other) == dtype_name(name)}
    return alike.pop() if len(alike) == 1 else None


def dtype_of(kind: type, text: str) -> Any:
    """The dtype of that name in the library that ``kind`` is from, whatever the name's prefix. Or else None."""
    name = dtype_name(text.rpartition(".")[2])
    for module in (kind.__module__, kind.__module__.partition(".")[0]):
        found = getattr(sys.modules.get(module), name, None)
        if is_dtype(found):
            return found
    return None


def resolve(parameter: str, text: str, scope: Mapping[str, Any]) -> Any:
    """The member or dtype that a full name stands for among a module's variables. Other text comes back as it is."""
    dotted = _DOTTED_NAME.fullmatch(text)
    if dotted is None:
        return text
    path, name = dotted.groups()
    if path in _DTYPE_LIBRARIES and _LIKE_A_DTYPE.fullmatch(name):
        return _library_dtype(parameter, text, _DTYPE_LIBRARIES[path])
    first, *rest = path.split(".")
    owner = scope.get(first, sys.modules.get(first))
    for attribute in rest:
        owner = getattr(owner, attribute, None)
    if owner is None:
        return _member_of_any_enum(parameter, text, class_name=path)
    if is_enum_class(owner):
        member = member_of(owner, name)
        if member is None:
            raise BadInput(f"{parameter}={text} is not a member of {path}: use one of {', '.join(members_of(owner))}")
        return member
    found = getattr(owner, name, None)
    return found if is_named(found) else text


def _library_dtype(parameter: str, text: str, library: str) -> Any:
    try:
        dtype = dtype_of(importlib.import_module(library).dtype, text)
    except ImportError:
        raise BadInput(f"{parameter}={text} needs {library}, which is not installed") from None
    if dtype is None:
        raise BadInput(f"{parameter}={text} is not a dtype that {library} has")
    return dtype


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = kind.__subclasses__()
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _member_of_any_enum(parameter: str, text: str, class_name: str) -> Any:
    """For a class that the builder's module reaches only through another module, as ``library.Act``."""
    kinds = {kind for kind in _subclasses(enum.Enum) if kind.__name__ == class_name}
    members = [member for kind in kinds if (member := member_of(kind, text)) is not None]
    if len(members) > 1:
        modules = " and ".join(sorted(type(member).__module__ for member in members))
        raise BadInput(f"{parameter}={text} could be from {modules}: annotate the parameter with its class")
    return members[0] if members else text
