"""Finds the variables that code uses as caches or counters, and what they held before any of that code had run.

A fingerprint must not follow what has run so far. It must still cover a table of constants or a registry of functions.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tunefleet.naming.summaries import attributes_of
from tunefleet.naming.syntax import FunctionNode, SourceFile, source_file, walk

_Global = tuple[int, str]  # the id of a module's globals, and a name in them

_UNKNOWN = object()
_CHANGING_METHODS = ("add", "append", "clear", "extend", "insert", "pop", "popitem", "remove", "setdefault", "update")
_EMPTY_CONTAINERS = ("dict", "list", "set", "OrderedDict", "Counter")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Caches:
    """Holds the variables that the code in one fingerprint has been seen to change. Only that walk adds to them."""

    def __init__(self, *, is_on: bool) -> None:
        """One that is not on finds nothing."""
        self._is_on = is_on
        self._first_contents: dict[int, Any] = {}  # by the id of each container
        self._rebound: set[_Global] = set()
        self._being_set: dict[_Global, int] = {}  # the id of each one's value
        self._has_attributes = False

    @property
    def has_found_any(self) -> bool:
        return bool(self._first_contents or self._rebound or self._has_attributes)

    def note(
        self,
        nodes: Sequence[ast.AST],
        scope: Mapping[str, Any],
        source: SourceFile,
        *,
        resolve: Callable[[ast.AST], Any],
        defaults: Mapping[str, Any],
    ) -> None:
        """Notes what a function or a class changes. ``resolve`` gives a variable's value."""
        if not self._is_on:
            return
        for node in _changed_variables(nodes):
            is_default = isinstance(node, ast.Name) and node.id in defaults
            value = defaults[_name_of(node) or ""] if is_default else resolve(node)
            is_new = id(value) not in self._first_contents and id(value) not in self._being_set.values()
            if isinstance(value, dict | list | set) and is_new:
                self._first_contents[id(value)] = _first_contents(value, node, source, is_default=is_default)
        declared = {(id(scope), name) for node in nodes if isinstance(node, ast.Global) for name in node.names}
        self._rebound |= declared - self._being_set.keys()

    @contextlib.contextmanager
    def setting(self, name: str, scope: Mapping[str, Any]) -> Iterator[None]:
        """Within it, code that changes this global is taken to run on import, as a registry's decorator does."""
        self._being_set[id(scope), name] = id(scope[name])
        yield
        del self._being_set[id(scope), name]

    def has(self, name: str, scope: Mapping[str, Any]) -> bool:
        return id(scope[name]) in self._first_contents or (id(scope), name) in self._rebound

    def is_made_on_use(self, name: str, scope: Mapping[str, Any], source: SourceFile) -> bool:
        """Whether a global that no top-level statement sets did not exist until the code had run."""
        if (id(scope), name) not in self._rebound:
            return False
        aliases = (node for node in _own_nodes(source.tree) if isinstance(node, ast.alias))
        is_defined = any(getattr(statement, "name", None) == name for statement in source.tree.body)
        return not is_defined and not any((alias.asname or alias.name) in (name, "*") for alias in aliases)

    def as_it_began(self, value: Any) -> Any:
        """A cache as it was made, if that is known. Any other value as it is."""
        first = self._first_contents.get(id(value))
        return first if isinstance(first, dict | list | set) else value

    def first_attributes(self, instance: Any) -> dict[str, Any]:
        """The first values of the attributes that an object's methods use as caches or counters."""
        cls = type(instance)
        source = source_file(getattr(sys.modules.get(cls.__module__), "__file__", None))
        if source is None or not self._is_on:
            return {}
        changed = _changed_variables(walk(source.classes.get(cls.__name__, [])))
        names = {node.attr for node in changed if isinstance(node, ast.Attribute)} & attributes_of(instance).keys()
        self._has_attributes = self._has_attributes or bool(names)
        first = {name: _first_attribute(source, name) for name in sorted(names)}
        return {name: value for name, value in first.items() if value is not _UNKNOWN}


def defaults_of(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}


def _changed_variables(nodes: Iterable[ast.AST]) -> Iterator[ast.Name | ast.Attribute]:
    """The ``x`` of each ``x[i] = ...`` and ``x.append(...)``, and each ``a.x`` of those or of ``a.x += ...``."""
    for node in nodes:
        target: ast.AST | None = None
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS:
            target = node.value
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute):
            target = node.target
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name | ast.Attribute):
            yield target


def _name_of(node: ast.AST) -> str | None:
    """``x`` for both ``x`` and ``a.x``."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Those of a module, class or function, without those of the definitions in it or of a script's main block."""
    for node in ast.iter_child_nodes(scope):
        is_main_block = isinstance(node, ast.If) and "'__main__'" in ast.dump(node.test)
        if not isinstance(node, _SCOPES) and not is_main_block:
            yield node
            yield from _own_nodes(node)


def _literal(node: ast.AST | None) -> Any:
    if isinstance(node, ast.Call) and not node.keywords:
        kind = _name_of(node.func)
        if (kind in _EMPTY_CONTAINERS and not node.args) or (kind == "defaultdict" and len(node.args) <= 1):
            return {}  # All empty containers hash alike.
    with contextlib.suppress(ValueError, TypeError):
        return _UNKNOWN if node is None else ast.literal_eval(node)
    return _UNKNOWN


def _assigned_values(nodes: Sequence[ast.AST], name: str) -> Iterator[ast.AST | None]:
    """What each assignment gives a name. None stands for a value that can't be told, as in a loop."""
    values: dict[ast.AST, ast.AST | None] = {}
    counted = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    for node in nodes:
        if isinstance(node, ast.AnnAssign):
            values[node.target] = node.value
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                values[target] = node.value
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    values.update(zip(target.elts, node.value.elts, strict=False))
    for node in nodes:
        if _name_of(node) == name and isinstance(getattr(node, "ctx", None), ast.Store) and node not in counted:
            yield values.get(node)


def _only_literal(nodes: Iterable[ast.AST | None]) -> Any:
    values = [_literal(node) for node in nodes]
    return values[0] if values and all(value == values[0] for value in values) else _UNKNOWN


def _is_filled(nodes: Sequence[ast.AST], name: str) -> bool:
    return any(_name_of(node) == name for node in _changed_variables(nodes))


def _first_contents(container: Any, variable: ast.Name | ast.Attribute, source: SourceFile, *, is_default: bool) -> Any:
    """The literal that a container was made from. ``_UNKNOWN`` if there is none, or the scope that made it added to it.

    ``source`` changes it as ``variable``. ``is_default`` says that it is the default of the parameter of that name.
    """
    name = _name_of(variable) or ""
    for function in _functions_around(variable, source) if isinstance(variable, ast.Name) else ():
        parameters = function.args
        if any(isinstance(node, ast.arg) and node.arg == name for node in ast.iter_child_nodes(parameters)):
            positional = zip(
                reversed(parameters.posonlyargs + parameters.args), reversed(parameters.defaults), strict=False
            )
            defaults = [*positional, *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)]
            return _only_literal(value for parameter, value in defaults if parameter.arg == name and is_default)
        nodes = list(_own_nodes(function))
        if assigned := list(_assigned_values(nodes, name)):
            return _UNKNOWN if _is_filled(nodes, name) else _only_literal(assigned)
    for module in list(sys.modules.values()):  # It is a global, of this module or of one that it was imported from.
        scope = vars(module) if type(module) is types.ModuleType else {}
        other = source_file(scope.get("__file__")) if scope.get(name) is container else None
        if other is not None and (statements := other.statements_setting(name)):
            assigned = list(_assigned_values(list(ast.walk(statements[0])), name))
            is_one_assignment = len(statements) == 1 and isinstance(statements[0], ast.Assign | ast.AnnAssign)
            return _only_literal(assigned) if is_one_assignment else _UNKNOWN
    return _UNKNOWN


def _functions_around(node: ast.expr, source: SourceFile) -> list[FunctionNode]:
    """The innermost first."""
    functions = (function for each in source.functions.values() for function in each)
    around = [function for function in functions if function.lineno <= node.lineno <= (function.end_lineno or 0)]
    return sorted(around, key=lambda function: (function.lineno, function.col_offset), reverse=True)


def _first_attribute(source: SourceFile, name: str) -> Any:
    """The literal that a file assigns to every attribute of this name, or else ``_UNKNOWN``."""
    found: list[ast.AST | None] = []
    for scope in ast.walk(source.tree):
        if isinstance(scope, (ast.Module, *_SCOPES)):
            nodes = [node for node in _own_nodes(scope) if not isinstance(node, ast.Name)]
            assigned = list(_assigned_values(nodes, name))
            makes_it = bool(assigned) or scope is source.tree
            found += [None] if makes_it and _is_filled(nodes, name) else assigned
    return _only_literal(found)


def registered_on_import(
    functions: Sequence[types.FunctionType], source: SourceFile, name: str
) -> tuple[types.FunctionType, ...]:
    """Those of a cache's functions that a top-level statement or a decorator put there.

    ``source`` defines the cache, as ``name``. The statement is in that file or in the function's own.
    """
    definitions = (node for node in source.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    setters = {node.name for node in definitions if name in map(_name_of, _changed_variables(ast.walk(node)))}
    kept = []
    seen: collections.Counter[types.FunctionType] = collections.Counter()
    for function in functions:
        files = {source, source_file(function.__code__.co_filename)}
        mentions = sum(_registrations(file, function.__name__, {name, *setters}) for file in files if file)
        seen[function] += 1
        if seen[function] <= mentions:
            kept.append(function)
    return tuple(kept)


def _registrations(source: SourceFile, function_name: str, registrars: Collection[str]) -> int:
    """How often a file's top level names a function together with a container, or with a function that fills it."""
    count = 0
    for statement in source.tree.body:
        if isinstance(statement, ast.FunctionDef):
            if statement.name == function_name:
                count += sum(
                    _name_of(node) in registrars for each in statement.decorator_list for node in ast.walk(each)
                )
        elif not isinstance(statement, ast.ClassDef):
            nodes = list(_own_nodes(ast.Module([statement], [])))
            if any(_name_of(node) in registrars for node in nodes):
                lambdas = sum(isinstance(node, ast.Lambda) for node in ast.walk(statement))
                count += lambdas if function_name == "<lambda>" else list(map(_name_of, nodes)).count(function_name)
    return count
