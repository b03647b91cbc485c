"""Finds the syntax tree of live code, and turns it into the same text on every Python version."""

from __future__ import annotations

import ast
import functools
import linecache
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_CHANGING_METHODS = ("add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update")


class SourceFile:
    """One parsed file, indexed for finding definitions. After it is built, only its cache of look-ups changes."""

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.functions: dict[tuple[str, int], list[FunctionNode]] = {}  # by name and first line, as code objects have
        self.classes: dict[str, list[ast.ClassDef]] = {}
        self.rebound: set[str] = set()  # names that some function declares global or nonlocal
        self._statements_by_name: dict[str, list[ast.stmt]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Lambda):
                self.functions.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first_line = min(part.lineno for part in (node, *node.decorator_list))
                self.functions.setdefault((node.name, first_line), []).append(node)
            elif isinstance(node, ast.ClassDef):
                self.classes.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.rebound.update(node.names)

    def function(self, code: types.CodeType) -> FunctionNode | None:
        """The definition that a code object was compiled from."""
        found = self.functions.get((code.co_name, code.co_firstlineno), [])
        if not found:
            return None
        if len(found) == 1:
            return found[0]
        # Several lambdas share the line. Take the innermost whose body holds all of the code's instructions.
        positions = [(line, start) for line, _, start, end in code.co_positions() if line and start and end]
        enclosing = [node for node in found if all(_body_contains(node, position) for position in positions)]
        return max(enclosing or found, key=lambda node: node.col_offset)

    def count_definitions(self, name: str) -> int:
        """How many of the file's functions have this name, at any depth."""
        return sum(len(nodes) for (defined, _), nodes in self.functions.items() if defined == name)

    def assigned_at_top_level(self) -> set[str]:
        """The variables that get their values on import: by an assignment outside any loop, branch or function."""
        assignments = [statement for statement in self.tree.body if isinstance(statement, ast.Assign | ast.AnnAssign)]
        return _assigned_names([node for statement in assignments for node in ast.walk(statement)]) - self.rebound

    def statements_setting(self, name: str) -> list[ast.stmt]:
        """The top-level statements that bind a name or change its object, directly or by a function of this file."""
        if name not in self._statements_by_name:
            setters = {definition for definition, changed in self._globals_changed if name in changed}
            self._statements_by_name[name] = [
                statement for statement in self._run_on_import if _sets(statement, name, setters)
            ]
        return self._statements_by_name[name]

    @functools.cached_property
    def _globals_changed(self) -> list[tuple[str, set[str]]]:
        """For each top-level function or class, its name and the globals that it changes."""
        return [(node.name, _changed_globals(node)) for node in self.tree.body if isinstance(node, _Definition)]

    @functools.cached_property
    def _run_on_import(self) -> list[ast.stmt]:
        return [
            statement for statement in self.tree.body if not _is_main_guard(statement) and not _uses_tuner(statement)
        ]


def source_file(path: str | None) -> SourceFile | None:
    """None if there is no such file, or it is not Python."""
    return _parse("".join(linecache.getlines(path))) if path else None


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> SourceFile | None:
    try:
        return SourceFile(text) if text else None
    except SyntaxError:
        return None


def _body_contains(function: Any, position: tuple[int, int]) -> bool:
    """Whether a line and column are in a lambda's body."""
    body = function.body
    return bool((body.lineno, body.col_offset) <= position <= (body.end_lineno, body.end_col_offset))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.dump(statement.test)


def _declares_search(expression: ast.expr) -> bool:
    """Whether a decorator or a call is ``tunable``, ``workload`` or some library's ``autotune``."""
    callee = expression.func if isinstance(expression, ast.Call) else expression
    name = getattr(callee, "attr", None) or getattr(callee, "id", "")
    return name in ("tunable", "workload") or "autotune" in name


def _uses_tuner(statement: ast.stmt) -> bool:
    """Whether a statement declares a search. It then names a kernel without running it, so it changes nothing."""
    parts = getattr(statement, "decorator_list", None) or [statement]
    return any(isinstance(node, ast.Call) and _declares_search(node) for part in parts for node in ast.walk(part))


def _sets(statement: ast.stmt, name: str, setters: Collection[str]) -> bool:
    """Whether running a top-level statement may change ``name``. ``setters`` are the definitions that change it."""
    if isinstance(statement, _Definition):
        return any(_mentions(decorator, setters) for decorator in statement.decorator_list)
    return _mentions(statement, setters) or name in _changed_names(statement)


def _mentions(tree: ast.AST, names: Collection[str]) -> bool:
    return bool(names) and any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(tree))


def _changed_globals(definition: ast.stmt) -> set[str]:
    """The names that a function or a class changes, less its locals."""
    nodes = list(ast.walk(definition))
    declared_global = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return set(_changed_names(definition)) - (_assigned_names(nodes) - declared_global)


def _changed_names(statement: ast.stmt) -> Iterator[str]:
    """Each ``x`` of ``x = ...``, ``x[i] = ...``, ``x.a = ...``, or a call ``x.method(...)`` whose result is unused."""
    for node in ast.walk(statement):
        target: Any = None
        if isinstance(getattr(node, "ctx", None), ast.Store):
            target = node
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            target = getattr(node.value.func, "value", None)
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id


def changed_state(function: FunctionNode) -> set[str]:
    """What a function may use as a cache or a counter: ``x`` for ``x[i] = ...``, and ``a`` for ``x.a.append(...)``."""
    names = set()
    for node in ast.walk(function):
        target: Any = None
        if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS:
            target = node.value
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Attribute):
            names.add(target.attr)
    return names


def _assigned_names(nodes: Sequence[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def bound_names(nodes: Sequence[ast.AST]) -> set[str]:
    """The names of the parameters and of the assigned variables among some nodes."""
    return {node.arg for node in nodes if isinstance(node, ast.arg)} | _assigned_names(nodes)


def _is_docstring(statement: ast.AST) -> bool:
    """True of any other constant that stands alone, too."""
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _meaningful_fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """A node's fields, less docstrings, search spaces, and whatever differs between Python versions."""
    for field, value in sorted(ast.iter_fields(node)):
        if field == "decorator_list":
            value = [decorator for decorator in value if not _declares_search(decorator)]
        elif field == "body" and isinstance(value, list):
            value = [statement for statement in value if not _is_docstring(statement)]
        elif isinstance(node, ast.JoinedStr):
            # Some versions put empty strings among the parts of an f-string.
            value = [part for part in value if not (isinstance(part, ast.Constant) and part.value == "")]
        # Empty fields are left out, because newer versions add fields that older code leaves empty.
        if field not in ("ctx", "kind", "type_comment") and value is not None and value != []:
            yield field, value


def serialize(node: Any) -> str:
    """A node, or a list of nodes, as text. Like ``ast.dump``, but of the meaningful fields only."""
    if isinstance(node, ast.AST):
        fields = ",".join(f"{name}={serialize(value)}" for name, value in _meaningful_fields(node))
        return f"{type(node).__name__}({fields})"
    if isinstance(node, list):
        return f"[{','.join(map(serialize, node))}]"
    return ascii(node)


def walk(node: Any) -> Iterator[ast.AST]:
    """Every node that ``serialize`` covers, parents first."""
    if isinstance(node, ast.AST):
        yield node
        for _, value in _meaningful_fields(node):
            yield from walk(value)
    elif isinstance(node, list):
        for item in node:
            yield from walk(item)
