"""The functions that a recording's pickles call in order to rebuild code.

Recordings name them, so their names and arguments are part of the format.
"""

from __future__ import annotations
import __future__

import builtins
import functools
import importlib
import importlib.util
import linecache
import marshal
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import BadInput
from tunefleet.model import digest
from tunefleet.naming.summaries import layers
from tunefleet.runtime.tunable import Tunable
from tunefleet.search_spaces.space import Grid
from tunefleet.search_spaces.sums import Sum

_FILE_SUFFIX_DIGITS = 8


def found_in_module(module: str, path: str, class_name: str) -> Any:
    """A kernel that its module defines. ``path`` leads to it, or to a wrapper around it."""
    outermost = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    chain = list(layers(outermost))
    # The class may depend on the host, as it does under an interpreter, so a function's innermost wrapper stands in.
    return next((layer for layer in chain if type(layer).__name__ == class_name), chain[max(len(chain) - 2, 0)])


def kernel(backend: str, kind: str, parts: Mapping[str, Any]) -> Any:
    """One of a compiler's objects, from what ``Backend.take_apart`` gave."""
    return BACKENDS[backend].put_together(kind, parts)


def tunable(function: Any, options: Mapping[str, Any]) -> Tunable:
    return Tunable(function, **options)


def grid(axes: Mapping[str, Sequence[Any]]) -> Grid:
    return Grid(axes)


def added(parts: Sequence[Any]) -> Sum:
    """Grids and lists that were joined with ``+``."""
    return Sum(parts)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Each code object within one, the outer ones first."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    yield from reversed(inner)  # A function comes after the lambdas in its own decorators and defaults.
    for each in inner:
        yield from _nested(each)


def code_from_source(text: str, path: str, name: str, *, postponed_annotations: bool) -> types.CodeType:
    """Compiles one function, and runs nothing. The compilers read kernels' source, so it becomes a file in memory."""
    file = f"{path}#{digest(text)[:_FILE_SUFFIX_DIGITS]}"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    flags = __future__.annotations.compiler_flag if postponed_annotations else 0
    module = compile(text, file, "exec", flags=flags, dont_inherit=True)
    return next(code for code in _nested(module) if code.co_name == name)


def function(code: Mapping[str, Any], scope: dict[str, Any]) -> types.FunctionType:
    """A function with none of its variables. ``fill_function`` adds those, so functions can refer to each other."""
    if "text" in code:
        compiled = code_from_source(code["text"], code["path"], code["name"], postponed_annotations=code["postponed"])
    elif code["magic"] == importlib.util.MAGIC_NUMBER:
        compiled = marshal.loads(code["bytecode"])
    else:
        raise BadInput(f"{code['qualname']} had no source file, so it runs only on Python {code['python']}")
    scope.setdefault("__builtins__", builtins)
    cells = tuple(types.CellType() for _ in compiled.co_freevars)
    return types.FunctionType(compiled.replace(co_qualname=code["qualname"]), scope, closure=cells)


def fill_function(rebuilt: types.FunctionType, state: Mapping[str, Any]) -> None:
    rebuilt.__globals__.update(state["globals"])
    for name, cell in zip(rebuilt.__code__.co_freevars, rebuilt.__closure__ or (), strict=True):
        if name in state["closure"]:
            cell.cell_contents = state["closure"][name]
    for name, value in state["attributes"].items():
        setattr(rebuilt, name, value)
