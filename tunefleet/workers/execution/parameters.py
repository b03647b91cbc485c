"""Binds a case's parameters to those of its workload's input builder.

A case holds only JSON values, so enums and dtypes travel as names. What the builder declares turns them back.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.model import Case, canonical, dtype_name, plain
from tunefleet.runtime.workload import Workload
from tunefleet.workers.execution import named_values

_BOOLS = dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True)
_BOOLS |= dict.fromkeys(("false", "no", "off", "n", "f", "0"), False)
_NOT_FINITE = ("inf", "+inf", "-inf", "nan")  # JSON has no such numbers.


@dataclass
class _Declared:
    """What a builder's annotation, default and grid say of one parameter. Only ``_declared`` fills it in."""

    classes: list[type] = field(default_factory=list)  # empty if they say nothing
    item_classes: list[type] = field(default_factory=list)  # of the items, if it is a list or a tuple
    default: Any = None


@functools.cache
def parameters_of(workload: Workload) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters, and whether it takes others too."""
    parameters = inspect.signature(workload.build).parameters
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def bind_params(workload: Workload, case: Case) -> dict[str, Any]:
    """The case's parameters as the builder takes them, with the defaults filled in."""
    named, open_ended = parameters_of(workload)
    for name in case.params:
        if name not in named and not open_ended:
            raise BadInput(f"{case.workload} has no parameter {name}. {suggest(name, named)}")
    missing = [name for name, p in named.items() if p.default is p.empty and name not in case.params]
    if missing:
        raise BadInput(f"{case.workload} needs {', '.join(missing)}: add {' '.join(f'{n}=...' for n in missing)}")
    defaults = {name: p.default for name, p in named.items()}
    return {**defaults, **{name: _restored(workload, name, value) for name, value in case.params.items()}}


def call_with(function: Callable[..., Any], params: Mapping[str, Any]) -> Any:
    """Calls a function with those of the parameters that it names."""
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return function(**{name: value for name, value in params.items() if takes_all or name in parameters})


def case_value(workload: Workload | None, name: str, value: Any) -> Any:
    """The JSON value from which ``bind_params`` gets this Python value back. The workload is None if not imported.

    That is its plain form, such as ``int8``, wherever that is enough, and else its full name, ``torch.int8``.
    """
    short, full = plain(value), named_values.with_full_names(value)
    if short == full:
        return short
    if workload is None:
        return short if _is_dtype_parameter(name) and named_values.is_dtype(value) else full
    if str in _declared(workload, name).classes:
        return short
    with contextlib.suppress(BadInput):
        if named_values.with_full_names(_restored(workload, name, short)) == full:
            return short
    return full


def _is_dtype_parameter(name: str) -> bool:
    return name.lower().endswith("dtype")


def _scope(workload: Workload) -> Mapping[str, Any]:
    """The variables of the builder's module."""
    return getattr(inspect.unwrap(workload.build), "__globals__", {})


def _alternatives(annotation: Any, scope: Mapping[str, Any]) -> list[Any]:
    """The types that an annotation allows. It is empty for one that can't be evaluated."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        try:
            # The module may have imported `torch` or `Optional` for the type checker alone.
            annotation = eval(annotation, {**sys.modules, **vars(typing), **scope})
        except Exception:
            return []
        return _alternatives(annotation, scope)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [each for argument in arguments for each in _alternatives(argument, scope)]
    if origin is typing.Annotated:
        return _alternatives(arguments[0], scope)
    if origin is typing.Literal:
        return [type(argument) for argument in arguments]
    return [] if annotation in (inspect.Parameter.empty, Any, object, ...) else [annotation]


@functools.cache
def _declared(workload: Workload, name: str) -> _Declared:
    declared = _Declared()
    examples = [value for value in workload.grid.get(name, ()) if named_values.is_named(value)]
    parameter = parameters_of(workload)[0].get(name)
    if parameter is not None:
        scope = _scope(workload)
        for annotation in _alternatives(parameter.annotation, scope):
            declared.classes.append(typing.get_origin(annotation) or annotation)
            for argument in typing.get_args(annotation):
                declared.item_classes += _alternatives(argument, scope)
        if parameter.default is not parameter.empty:
            declared.default = parameter.default
            examples.append(parameter.default)
    for example in examples:
        declared.classes.append(named_values.class_of(example))
        if isinstance(example, list | tuple):
            declared.item_classes += map(named_values.class_of, example)
    # A default of None says nothing of the other values.
    declared.classes = [each for each in declared.classes if each is not types.NoneType]
    return declared


@functools.cache
def _own_values(workload: Workload, name: str) -> dict[str, Any]:
    """Those values of the workload's grid that are passed on as they are listed, by their canonical texts."""
    values = workload.grid.get(name, ())
    has_named = any(map(named_values.is_named, values))
    own: dict[str, Any] = {}
    for listed in values:
        is_text_among_named = has_named and isinstance(listed, str)  # such as "none" beside dtypes
        if is_text_among_named or named_values.with_full_names(listed) != plain(listed):
            own.setdefault(canonical(listed), listed)
    return own


def _restored(workload: Workload, name: str, value: Any) -> Any:
    own = _own_values(workload, name)
    if own and canonical(value) in own:
        return own[canonical(value)]
    return _as_declared(name, value, _declared(workload, name), _scope(workload))


def _as_declared(name: str, value: Any, declared: _Declared, scope: Mapping[str, Any]) -> Any:
    if value is None:
        return None
    enums = [each for each in declared.classes if named_values.is_enum_class(each)]
    others = [each for each in declared.classes if each not in enums]
    if enums and type(value) in others:  # With `Act | str`, only a full name is taken for a member.
        return named_values.resolve(name, value, scope) if isinstance(value, str) else value
    for kind in enums:
        member = named_values.member_of(kind, value)
        if member is not None:
            return member
    if enums and not others:
        if _means_none(value):
            return None
        members = ", ".join(member for kind in enums for member in named_values.members_of(kind))
        raise BadInput(f"{name}={value} is not a member of {enums[0].__name__}: use one of {members}")
    if isinstance(value, list):
        items = [_as_item(name, item, declared.item_classes, scope) for item in value]
        return tuple(items) if isinstance(declared.default, tuple) else items
    if isinstance(value, dict):
        return {key: _as_item(name, item, [], scope) for key, item in value.items()}
    return _from_text(name, value, declared, scope) if isinstance(value, str) else value


def _as_item(name: str, item: Any, classes: list[type], scope: Mapping[str, Any]) -> Any:
    """A tuple's items may be of different kinds, so only a kind that all of them share is imposed on one."""
    shared = classes if len(set(classes)) == 1 else []
    imposed = [
        each for each in shared if each is str or named_values.is_enum_class(each) or named_values.is_dtype_class(each)
    ]
    return _as_declared(f"{name}'s item", item, _Declared(imposed), scope)


def _means_none(value: Any) -> bool:
    """A sweep file can only give None as text."""
    return isinstance(value, str) and value.lower() in ("none", "null")


def _from_text(name: str, text: str, declared: _Declared, scope: Mapping[str, Any]) -> Any:
    classes = declared.classes
    dtype_class = next((each for each in classes if named_values.is_dtype_class(each)), None)
    if isinstance(declared.default, str):
        return dtype_name(text) if _is_dtype_parameter(name) else text
    if classes and all(each in (bool, int, float) for each in classes):
        return _bool_or_number(name, text, classes)
    if dtype_class is None and _is_dtype_parameter(name):
        found = named_values.resolve(name, text, scope) if not text.startswith("torch.") else text
        if found is not text:
            return found
        if "torch" not in sys.modules:
            return dtype_name(text)
        dtype_class = sys.modules["torch"].dtype
    if dtype_class is None:
        return text if str in classes else named_values.resolve(name, text, scope)
    if str in classes and not _is_dtype_parameter(name) and not named_values.is_dtype(declared.default):
        return named_values.resolve(name, text, scope)
    if _means_none(text):
        return None
    dtype = named_values.dtype_of(dtype_class, text)
    if dtype is None:
        raise BadInput(f"{name}={text} is not a dtype: use a name such as float16, bf16 or int32")
    return dtype


def _bool_or_number(name: str, text: str, classes: list[type]) -> bool | float | None:
    word = text.strip().lower()
    if bool in classes and word in _BOOLS:
        return _BOOLS[word]
    if float in classes and word in _NOT_FINITE:
        return float(word)
    if _means_none(word):
        return None
    wanted = "true or false" if set(classes) == {bool} else "a number"
    raise BadInput(f"{name} must be {wanted}, not {text!r}")
