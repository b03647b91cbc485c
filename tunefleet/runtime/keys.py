"""The key of a call. The tuner and the serving runtime both get it here, so what one writes the other finds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Key, dtype_name, plain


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


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name}_{part}", item)
    else:
        yield name, value


def first_device(arguments: Mapping[str, Any]) -> Any:
    """Where the first tensor that is on an accelerator lives, or else the first of any."""
    devices = [v.device for _, v in _flatten("", dict(arguments)) if is_tensor(v) and hasattr(v, "stride")]
    return next((device for device in devices if device.type != "cpu"), devices[0] if devices else None)


def marks(args: Iterable[Any], kwargs: Mapping[str, Any], sized: bool) -> tuple[Any, ...]:
    """Quickly, all that ``make_key`` and ``first_device`` would see in arguments. Sizes count only if ``sized``."""
    found: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind in _tensor_types:
            found += (value.dtype, value.device, value.is_contiguous() or layout_class(value), sized and value.shape)
        elif kind is int:
            found.append(sized and (value,))
        elif kind is float:
            found.append(kind)
        elif value is None or kind is bool or kind is str:
            found += (kind, value)
        else:
            found.append(_slow_mark(value, sized))
    return tuple(found)


_tensor_types: set[type] = set()


def _slow_mark(value: Any, sized: bool) -> Any:
    if hasattr(value, "block_shape"):  # a TMA descriptor
        return marks([value.base], {}, sized)
    if is_tensor(value) and hasattr(value, "is_contiguous"):
        _tensor_types.add(type(value))
        return marks([value], {}, sized)
    if isinstance(value, list | tuple | dict):
        tensors = {name: item for name, item in _flatten("", value) if is_tensor(item)}
        return sized and len(value), marks((), tensors, sized)
    return callable(value) or make_key({"": value}, None if sized else {}).text


def make_key(arguments: Mapping[str, Any], fields: Any = None) -> Key:
    """The user's key fields, or else the sizes, and then all that a config is never carried across."""
    key: dict[str, Any] = {}
    if fields is not None:
        if not isinstance(fields, Mapping):
            raise BadInput(f"key must return a dict such as dict(M=a.shape[0]), not {fields!r}")
        key.update(fields)
    tensors = []
    for parameter, argument in arguments.items():
        for name, value in _flatten(parameter, argument):
            if is_tensor(value) and (value.shape or hasattr(value, "stride")):
                tensors.append(value)
                if fields is None:
                    key.update((f"{name}_{axis}", size) for axis, size in enumerate(value.shape))
            elif name != parameter:
                continue  # Plain values inside a container are data, not options.
            elif value is None or isinstance(value, bool | str) or "dtype" in type(value).__name__.lower():
                key.setdefault(name, value)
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
