"""The key of a call. The tuner and the serving runtime both get it here, so what one writes the other finds.

A key has sizes, which are numbers, and options: flags, strings, enums, dtypes, functions and tensor layouts. A config
that was tuned for one key may serve another that differs only in its sizes, but never one with other options.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Key, dtype_name, plain
from tunefleet.naming.summaries import (
    MAX_OPTION_TUPLE_LENGTH,
    attributes_of,
    function_label,
    function_summary,
    is_function,
    name_in_label,
)

_RECEIVERS = ("self", "cls")  # What a tunable method is called on is no part of its key.
_OPTION_TYPES = frozenset([type(None), bool, str])
_tensor_types: set[type] = set()  # The tensor classes met so far: `marks` knows them without importing torch.


def is_tensor(value: object) -> bool:
    """Whether a value looks like a torch tensor, or like a NumPy array or scalar."""
    return hasattr(value, "dtype") and hasattr(value, "shape") and (hasattr(value, "stride") or hasattr(value, "flat"))


def layout_class(tensor: Any) -> str:
    """``contiguous``; ``padded``, with unit stride in the last dimension; ``transposed``, in another; ``strided``."""
    if hasattr(tensor, "is_contiguous"):  # torch
        try:
            if tensor.is_contiguous():
                return "contiguous"
        except RuntimeError:  # A compressed sparse tensor has no strides.
            return "sparse"
        strides = tensor.stride()
    elif hasattr(tensor, "stride"):  # a wrapper of a torch tensor, such as `triton.reinterpret` makes
        strides = tensor.stride()
        if _is_row_major(tensor.shape, strides):
            return "contiguous"
    else:  # NumPy, whose strides are in bytes
        if tensor.flags.c_contiguous:
            return "contiguous"
        strides = [stride // tensor.itemsize for stride in tensor.strides]
    # The stride of a dimension of size 1 is never used, so it may be anything.
    used_strides = [stride for stride, size in zip(strides, tensor.shape, strict=True) if size > 1]
    if used_strides[-1] == 1:
        return "padded"
    return "transposed" if 1 in used_strides else "strided"


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As torch's ``is_contiguous`` has it."""
    elements = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != elements:
            return 0 in shape
        elements *= size
    return True


def _flatten(name: str, value: Any, is_data: bool = False) -> Iterator[tuple[str, Any, bool]]:
    """Each leaf of an argument: its name, its value, and whether it is data, which stays out of the key.

    Whatever is inside a list, a dict or a long tuple is data. Tensors and functions enter the key all the same.
    """
    if hasattr(type(value), "__dataclass_fields__"):
        if callable(value):
            yield name, value, is_data
        parts: Any = ((field, getattr(value, field, None)) for field in value.__dataclass_fields__)
    elif isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        is_data = is_data or not isinstance(value, tuple) or len(value) > MAX_OPTION_TUPLE_LENGTH
    else:
        yield name, value, is_data
        return
    for part, item in parts:
        yield from _flatten(f"{name}_{part}", item, is_data)


def _is_option(value: Any) -> bool:
    kind = type(value).__name__.lower()
    return value is None or isinstance(value, str | enum.Enum) or kind in ("bool", "bool_") or "dtype" in kind


def _is_array(value: Any) -> bool:
    """A NumPy scalar is a plain value, and so is its class."""
    return is_tensor(value) and not isinstance(value, type) and bool(value.shape or hasattr(value, "stride"))


def _held_tensors(value: Any) -> dict[str, Any]:
    """The tensors among an object's public attributes. A private one is likely to be a cache."""
    if isinstance(value, type | FunctionType):
        return {}
    return {name: item for name, item in attributes_of(value).items() if name[:1] != "_" and _is_array(item)}


def first_device(arguments: Mapping[str, Any]) -> Any:
    """The device of the first torch tensor that is on an accelerator, or else of the first torch tensor, or None."""
    leaves = [value for _, value, _ in _flatten("", dict(arguments))]
    tensors = list(filter(_is_array, leaves))
    tensors += [tensor for value in leaves if not _is_array(value) for tensor in _held_tensors(value).values()]
    devices = [tensor.device for tensor in tensors if hasattr(tensor, "stride") and hasattr(tensor, "device")]
    for device in devices:
        if device.type != "cpu":
            return device
    return devices[0] if devices else None


def marks(args: Iterable[Any], kwargs: Mapping[str, Any], sized: bool, launch_grid: Any = None) -> tuple[Any, ...]:
    """A cheap summary of a call's arguments, under which the config that was chosen for it is cached.

    It covers all that ``make_key`` and ``first_device`` would see. Sizes are included only if ``sized``: a kernel
    with a key function of its own gets them from there. ``launch_grid`` is an argument to pass over.
    """
    # This runs on every served call, where it must cost less than the key that Triton's autotuner builds.
    # So the common types are matched exactly, and handled without a call.
    found: list[Any] = []
    if kwargs:
        found += kwargs
        args = (*args, *kwargs.values())
    for value in args:
        kind = type(value)
        if kind in _tensor_types:
            try:
                layout = "contiguous" if value.is_contiguous() else layout_class(value)
            except RuntimeError:
                layout = layout_class(value)
            found.append((value.dtype, value.get_device(), layout, value.shape if sized else None))
        elif kind in _OPTION_TYPES:
            found.append(value)
        elif kind is int:
            found.append((value,) if sized else kind)  # In a tuple, so that 1 does not equal True.
        elif kind is float or value is launch_grid:
            found.append(kind)  # Their values are no part of a key.
        elif kind is FunctionType:
            found.append(function_summary(value))
        elif kind is tuple and len(value) <= MAX_OPTION_TUPLE_LENGTH:
            found.append((kind, marks(value, {}, sized)))
        else:
            found.append(_slow_mark(value, sized))
    return tuple(found)


def _slow_mark(value: Any, sized: bool) -> Any:
    """The summary of one argument whose type ``marks`` does not know."""
    if isinstance(value, type):
        return function_summary(value)
    if hasattr(value, "block_shape") and hasattr(value, "base"):  # a TMA descriptor, which stands for its tensor
        return marks([value.base], {}, sized)
    if is_tensor(value) and hasattr(value, "get_device") and hasattr(value, "is_contiguous"):
        _tensor_types.add(type(value))
        return marks([value], {}, sized)[0]
    is_container = hasattr(type(value), "__dataclass_fields__") or isinstance(value, list | tuple | dict)
    if not is_container and is_tensor(value) and hasattr(value, "stride"):  # a wrapper of a torch tensor
        shape = tuple(value.shape) if sized else None
        return str(value.dtype), getattr(value, "device", None), layout_class(value), shape
    if not is_container and "dtype" in type(value).__name__.lower():
        return "dtype", str(value)
    if is_function(value) and not is_container and not _is_option(value):
        return function_summary(value), marks(_held_tensors(value).values(), {}, sized)
    return make_key({"": value}, fields=None if sized else {}).text, first_device({"": value})


def make_key(arguments: Mapping[str, Any], fields: Any = None) -> Key:
    """A call's key: its sizes and its options.

    ``fields`` is what the kernel's own key function returned. Without it, every dimension and integer is a size.
    """
    key, of_objects = _key_fields(arguments, fields)
    return Key(plain({**key, **of_objects}))


def key_without_objects(arguments: Mapping[str, Any], fields: Any = None) -> Key:
    """The key without the fields for functions and for tensors within objects. Release 0.1.0 stored this one."""
    key, _ = _key_fields(arguments, fields)
    return Key(plain(key))


def _key_fields(arguments: Mapping[str, Any], fields: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields for tensors and plain values, and those for all other objects. No name is in both."""
    key: dict[str, Any] = {}
    infer_sizes = fields is None
    if not infer_sizes:
        if not isinstance(fields, Mapping):
            raise BadInput(f"key must return a dict such as dict(M=a.shape[0]), not {fields!r}")
        key.update(fields)
    tensors = []
    of_objects: dict[str, Any] = {}
    for parameter, argument in arguments.items():
        for name, value, is_data in _flatten(parameter, argument):
            if _is_array(value):
                tensors.append(value)
                if infer_sizes:
                    key.update((f"{name}_{axis}", size) for axis, size in enumerate(value.shape))
            elif _is_option(value):
                if not is_data:
                    key.setdefault(name, value.name if isinstance(value, enum.Enum) else value)
            elif hasattr(value, "__index__") and not is_function(value):
                if infer_sizes and not is_data:
                    key[name] = value.__index__()
            elif isinstance(value, bytes):
                if infer_sizes and not is_data:
                    key[f"{name}_0"] = len(value)
            elif type(value) is not float and parameter not in _RECEIVERS:
                of_objects.update(_object_fields(name, value, infer_sizes))
        if infer_sizes and isinstance(argument, list | tuple):
            key[f"{parameter}_len"] = len(argument)
    if tensors:
        _add_dtypes_and_layouts(key, tensors)
    return key, {name: value for name, value in of_objects.items() if name not in key}


def _object_fields(name: str, value: Any, infer_sizes: bool) -> Iterator[tuple[str, Any]]:
    if is_function(value):
        # A class such as `numpy.float16` may be passed as `dtype`, and that field is the first tensor's.
        yield f"{name}_argument" if name in ("dtype", "layout") else name, function_label(value)
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):  # a bare pointer, which is all that Triton needs
        yield f"{name}_dtype", dtype_name(value.dtype)
    for attribute, tensor in _held_tensors(value).items():
        yield f"{name}_{attribute}_dtype", dtype_name(tensor.dtype)
        yield f"{name}_{attribute}_layout", layout_class(tensor)
        if infer_sizes:
            yield from ((f"{name}_{attribute}_{axis}", size) for axis, size in enumerate(tensor.shape))


def _add_dtypes_and_layouts(key: dict[str, Any], tensors: Sequence[Any]) -> None:
    """The key may have a ``dtype`` or a ``layout`` of the user's already. Those stay, and the plural name is used."""
    dtypes = [dtype_name(tensor.dtype) for tensor in tensors]
    layouts = [layout_class(tensor) for tensor in tensors]
    key.setdefault("dtype", dtypes[0])
    if plain(key["dtype"]) != dtypes[0] or len(set(dtypes)) > 1:
        key["dtypes"] = ",".join(dtypes)
    layout_field = "layouts" if "layout" in key else "layout"
    key[layout_field] = layouts[0] if len(set(layouts)) == 1 else ",".join(layouts)


def has_fields(key: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Whether a key, or a config, has all the wanted values. It may have other fields too."""
    return all(name in key and _equal(key[name], value) for name, value in wanted.items())


def _equal(stored: Any, wanted: Any) -> bool:
    if isinstance(stored, str) and not isinstance(wanted, str):
        # The command line parses mode=1 as a number and act=none as None, though the key may hold "1" or "none".
        return stored.lower() == str(wanted).lower()
    if isinstance(stored, str) and stored != wanted and (name := name_in_label(stored)):
        # A function is asked for by its name, or as `plain` spells it: `Scores.causal@1f2e3d4c`.
        return name in (wanted, wanted.partition("@")[0].rpartition(".")[2])
    return bool(stored == wanted and isinstance(stored, bool) == isinstance(wanted, bool))  # True is not 1.
