"""Takes functions apart for a recording, where a worker could not import them: those of a script, and closures.

A function is kept as its own lines of source, and the variables that it names. Nothing else of its file is kept or run.
"""

from __future__ import annotations
import __future__

import ast
import importlib.util
import linecache
import marshal
import platform
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from tunefleet.naming import module_name, syntax
from tunefleet.recording import rebuild
from tunefleet.runtime.fingerprint import closure_values, global_names
from tunefleet.workers.accuracy import pytree

_ATTRIBUTES = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__annotations__")
_PLAIN_TYPES = (type(None), bool, int, float, str, tuple, list, dict)
_SLIMMING_DEPTH = 4


def _node_of(code: types.CodeType) -> syntax.FunctionNode | None:
    source = syntax.source_file(code.co_filename)
    return None if source is None else source.function(code)


def _source_alone(code: types.CodeType, node: syntax.FunctionNode) -> str:
    """A file with only this function in it. A ``def`` stays on its line, since that is part of Triton's cache key."""
    enclosing = f"def enclosing({', '.join(code.co_freevars)}):"
    if isinstance(node, ast.Lambda):
        return f"{enclosing}\n    return {ast.unparse(node)}\n"
    lines = "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : node.end_lineno])
    first_line = ""
    if node.col_offset:
        first_line = enclosing if code.co_freevars else "if True:"
    return first_line + "\n" * (code.co_firstlineno - 1) + lines


def _has_mangled_names(node: ast.AST) -> bool:
    """Within a class, such names are compiled to others."""
    names = (getattr(part, "attr", "") for part in ast.walk(node))
    return any(name.startswith("__") and not name.endswith("__") for name in names)


def describe_code(code: types.CodeType) -> dict[str, Any]:
    """What ``rebuild.function`` takes. Source works on any version of Python, so bytecode is the last resort."""
    node = _node_of(code)
    if node is not None and not _has_mangled_names(node):
        text = _source_alone(code, node)
        postponed = bool(code.co_flags & __future__.annotations.compiler_flag)
        compiled = rebuild.code_from_source(text, code.co_filename, code.co_name, postponed_annotations=postponed)
        if compiled.co_freevars == code.co_freevars:
            return dict(
                qualname=code.co_qualname, text=text, path=code.co_filename, name=code.co_name, postponed=postponed
            )
    return dict(
        qualname=code.co_qualname,
        bytecode=marshal.dumps(code),
        magic=importlib.util.MAGIC_NUMBER,
        python=".".join(platform.python_version_tuple()[:2]),
    )


def _names_in_annotations(code: types.CodeType) -> set[str]:
    """The compilers read annotations that Python itself never evaluates."""
    node = _node_of(code)
    nodes = [] if node is None else list(ast.walk(node))
    annotations = (getattr(each, field, None) for each in nodes for field in ("annotation", "returns"))
    parts = (part for annotation in annotations if annotation is not None for part in ast.walk(annotation))
    return {part.id for part in parts if isinstance(part, ast.Name)} - syntax.bound_names(nodes)


def _attribute_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _attribute_names(constant)


def _submodules(value: Any, names: Collection[str]) -> Iterator[types.ModuleType]:
    """Those that the function reaches as attributes of a package, which does not import them itself."""
    if isinstance(value, types.ModuleType):
        for name in names:
            if submodule := sys.modules.get(f"{value.__name__}.{name}"):
                yield submodule
                yield from _submodules(submodule, names)


def state_of(function: types.FunctionType) -> dict[str, Any]:
    """What ``rebuild.fill_function`` takes."""
    code, scope = function.__code__, function.__globals__
    named = sorted({*global_names(code), *_names_in_annotations(code)} - {"__name__"})
    variables = {name: scope[name] for name in named if name in scope}
    closure = closure_values(function)
    names = sorted(set(_attribute_names(code)))
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    return {
        "imports": [each for value in (*variables.values(), *closure.values()) for each in _submodules(value, names)],
        "globals": variables,
        "closure": closure,
        "attributes": {**vars(function), **attributes, "__module__": module_name(function)},
    }


def slim_grid(grid: Any) -> Any:
    """A launch grid without the model, the autograd context or the floats that it has captured to read a size from."""
    if not isinstance(grid, types.FunctionType):
        return grid
    names = sorted(set(_attribute_names(grid.__code__)))
    closure = closure_values(grid)
    cells = tuple(types.CellType(_slim(closure.get(name), names)) for name in grid.__code__.co_freevars)
    scope = grid.__globals__
    used = {name: _slim(scope[name], names) for name in global_names(grid.__code__) if name in scope}
    slim = types.FunctionType(grid.__code__, {"__name__": grid.__module__, **used}, "grid", grid.__defaults__, cells)
    slim.__kwdefaults__ = grid.__kwdefaults__
    slim.__qualname__ = "<grid>"
    return slim


def _slim(value: Any, names: Collection[str], depth: int = _SLIMMING_DEPTH) -> Any:
    """An object with only the attributes of these names. One whose methods are among them stays whole."""
    if pytree.is_torch(value):
        if not value.is_floating_point() or not pytree.has_own_memory(value) or value.numel() <= 1:
            return value
        return sys.modules["torch"].empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if not depth or isinstance(value, _PLAIN_TYPES) or pytree.is_numpy(value) or pytree.is_code(value):
        return value
    attributes = {name: getattr(value, name) for name in names if hasattr(value, name)}
    if not attributes or any(
        isinstance(each, types.MethodType | types.BuiltinMethodType) for each in attributes.values()
    ):
        return value
    return types.SimpleNamespace(**{name: _slim(each, names, depth - 1) for name, each in attributes.items()})
