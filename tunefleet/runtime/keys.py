"""The key of a call. The tuner and the serving runtime both get it here, so what one writes the other finds."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Key, dtype_name, plain

_OPTIONS_IN_A_TUPLE = 8


def is_tensor(value: object) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape") and (hasattr(value, "stride") or hasattr(value, "flat"))


def layout_class(tensor: Any) -> str:
    """``contiguous``; ``padded``, with unit stride in the last dimension; ``transposed``, in another; ``strided``."""
    if hasattr(tensor, "is_contiguous"):
        if tensor.is_contiguous():
            return "contiguous"
        strides = tensor.stride()
    else:
        if tensor.flags.c_contiguous:
            return "contiguous"
        strides = [stride // tensor.itemsize for stride in tensor.strides]
    moving = [stride for stride, size in zip(strides, tensor.shape, strict=True) if size > 1]
    return "padded" if moving[-1] == 1 else "transposed" if 1 in moving else "strided"


def _flatten(name: str, value: Any, is_data: bool = False) -> Iterator[tuple[str, Any, bool]]:
    """Each leaf, and whether it is inside a list or a dict. Plain values there are data, not options."""
    if hasattr(type(value), "__dataclass_fields__"):
        parts: Any = ((field, getattr(value, field, None)) for field in value.__dataclass_fields__)
    elif isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        is_data = is_data or not isinstance(value, tuple) or len(value) > _OPTIONS_IN_A_TUPLE
    else:
        yield name, value, is_data
        return
    for part, item in parts:
        yield from _flatten(f"{name}_{part}", item, is_data)


def _is_option(value: Any) -> bool:
    kind = type(value).__name__.lower()
    return value is None or isinstance(value, str | enum.Enum) or kind in ("bool", "bool_") or "dtype" in kind


def first_device(arguments: Mapping[str, Any]) -> Any:
    """Where the first tensor that is on an accelerator lives, or else the first of any."""
    devices = [v.device for _, v, _ in _flatten("", dict(arguments)) if is_tensor(v) and hasattr(v, "stride")]
    return next((device for device in devices if device.type != "cpu"), devices[0] if devices else None)


def marks(args: Iterable[Any], kwargs: Mapping[str, Any], sized: bool) -> tuple[Any, ...]:
    """Quickly, all that ``make_key`` and ``first_device`` would see in arguments. Sizes count only if ``sized``."""
    # This runs on every served call, where it must cost less than the key that Triton's autotuner builds.
    found = [*kwargs]
    add: Any = found.append
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in _tensor_types:
            add((value.dtype, value.get_device(), value.is_contiguous() or layout_class(value), sized and value.shape))
        elif kind in _OPTION_TYPES:
            add(value)
        elif kind is int:
            add((value,) if sized else kind)
        elif kind is float or kind is FunctionType:
            add(kind)
        elif kind is tuple and len(value) <= _OPTIONS_IN_A_TUPLE:
            add((kind, marks(value, {}, sized)))
        else:
            add(_slow_mark(value, sized))
    return tuple(found)


_OPTION_TYPES = frozenset([type(None), bool, str])
_tensor_types: set[type] = set()


def _slow_mark(value: Any, sized: bool) -> Any:
    if hasattr(value, "block_shape"):  # a TMA descriptor
        return marks([value.base], {}, sized)
    if is_tensor(value) and hasattr(value, "get_device"):
        _tensor_types.add(type(value))
        return marks([value], {}, sized)[0]
    if inspect.isroutine(value):
        return FunctionType
    return make_key({"": value}, None if sized else {}).text, first_device({"": value})


def make_key(arguments: Mapping[str, Any], fields: Any = None) -> Key:
    """The user's key fields, or else the sizes, and then all that a config is never carried across."""
    key: dict[str, Any] = {}
    if fields is not None:
        if not isinstance(fields, Mapping):
            raise BadInput(f"key must return a dict such as dict(M=a.shape[0]), not {fields!r}")
        key.update(fields)
    tensors = []
    for parameter, argument in arguments.items():
        for name, value, is_data in _flatten(parameter, argument):
            if is_tensor(value) and (value.shape or hasattr(value, "stride")):
                tensors.append(value)
                if fields is None:
                    key.update((f"{name}_{axis}", size) for axis, size in enumerate(value.shape))
            elif is_data:
                continue
            elif _is_option(value):
                key.setdefault(name, value.name if isinstance(value, enum.Enum) else value)
            elif fields is None and hasattr(value, "__index__"):
                key[name] = value.__index__()
            elif fields is None and isinstance(value, bytes):
                key[f"{name}_0"] = len(value)
        if fields is None and isinstance(argument, list | tuple):
            key[f"{parameter}_len"] = len(argument)
    if tensors:
        dtypes = [dtype_name(tensor.dtype) for tensor in tensors]
        layouts = [layout_class(tensor) for tensor in tensors]
        if plain(key.setdefault("dtype", dtypes[0])) != dtypes[0] or len(set(dtypes)) > 1:
            key["dtypes"] = ",".join(dtypes)
        key["layouts" if "layout" in key else "layout"] = layouts[0] if len(set(layouts)) == 1 else ",".join(layouts)
    return Key(plain(key))


def has_fields(key: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(name in key and _equal(key[name], value) for name, value in wanted.items())


def _equal(stored: Any, wanted: Any) -> bool:
    if isinstance(stored, str) and not isinstance(wanted, str):
        return stored.lower() == str(wanted).lower()  # The command line reads mode=1 and act=none as values.
    return bool(stored == wanted and isinstance(stored, bool) == isinstance(wanted, bool))
