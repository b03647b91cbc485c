"""Finds the syntax tree of live code, and spells it the same way on every Python version."""

from __future__ import annotations

import ast
import functools
import linecache
import types
from collections.abc import Iterator
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class SourceFile:
    """One parsed file, indexed for finding definitions."""

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.functions: dict[tuple[str, int], list[Definition]] = {}
        self.classes: dict[str, list[ast.ClassDef]] = {}
        self._setting: dict[str, list[ast.stmt]] = {}
        self.rebound: set[str] = set()  # names that some function declares global or nonlocal
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Lambda):
                self.functions.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first = min(part.lineno for part in (node, *node.decorator_list))
                self.functions.setdefault((node.name, first), []).append(node)
            elif isinstance(node, ast.ClassDef):
                self.classes.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.rebound.update(node.names)

    def function(self, code: types.CodeType) -> Definition | None:
        found = self.functions.get((code.co_name, code.co_firstlineno), [])
        if len(found) > 1:
            # Lambdas that share a line: the innermost whose body holds all of the code's instructions.
            spots = [(line, start) for line, _, start, end in code.co_positions() if line and start and end]
            inside = [node for node in found if all(_holds(node, spot) for spot in spots)]
            return max(inside or found, key=lambda node: node.col_offset)
        return found[0] if found else None

    def statements_setting(self, name: str) -> list[ast.stmt]:
        """The top-level statements that bind a name or change its object, themselves or through a function here."""
        definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        changers = {s.name for s in self.tree.body if isinstance(s, definitions) and _changes_global(s, name)}

        def sets(statement: ast.stmt) -> bool:
            parts = statement.decorator_list if isinstance(statement, definitions) else [statement]
            named = (node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name))
            return not changers.isdisjoint(named) or (parts == [statement] and name in _changed(statement))

        if name not in self._setting:
            self._setting[name] = [
                s for s in self.tree.body if not _is_main_guard(s) and not _uses_tuner(s) and sets(s)
            ]
        return self._setting[name]


def _uses_tuner(statement: ast.stmt) -> bool:
    """A workload or a call of tunefleet names a kernel without running it."""
    parts = getattr(statement, "decorator_list", None) or [statement]
    return any(isinstance(node, ast.Call) and _declares_search(node) for part in parts for node in ast.walk(part))


def _changes_global(definition: ast.stmt, name: str) -> bool:
    nodes = list(ast.walk(definition))
    declared = any(isinstance(node, ast.Global) and name in node.names for node in nodes)
    bound = any(
        getattr(node, "id", None) == name and isinstance(getattr(node, "ctx", None), ast.Store) for node in nodes
    )
    return name in _changed(definition) and (declared or not bound)


def _holds(node: Any, spot: tuple[int, int]) -> bool:
    body = node.body
    return bool((body.lineno, body.col_offset) <= spot <= (body.end_lineno, body.end_col_offset))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.dump(statement.test)


def _changed(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        root: Any = None
        if isinstance(getattr(node, "ctx", None), ast.Store):
            root = node
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            root = getattr(node.value.func, "value", None)
        while isinstance(root, ast.Subscript | ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name):
            yield root.id


def source_file(path: str | None) -> SourceFile | None:
    return _parse("".join(linecache.getlines(path))) if path else None


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> SourceFile | None:
    try:
        return SourceFile(text) if text else None
    except SyntaxError:
        return None


def _declares_search(decorator: ast.expr) -> bool:
    callee = decorator.func if isinstance(decorator, ast.Call) else decorator
    name = getattr(callee, "attr", None) or getattr(callee, "id", "")
    return name in ("tunable", "workload") or "autotune" in name


def meaningful_fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """A node's fields, less docstrings, search spaces, and whatever differs between Python versions."""
    for field, value in sorted(ast.iter_fields(node)):
        if field == "decorator_list":
            value = [decorator for decorator in value if not _declares_search(decorator)]
        elif field == "body" and isinstance(value, list):
            value = [s for s in value if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
        elif isinstance(node, ast.JoinedStr):
            value = [part for part in value if not (isinstance(part, ast.Constant) and part.value == "")]
        if field not in ("ctx", "kind", "type_comment") and value is not None and value != []:
            yield field, value


def spell(node: Any) -> str:
    if isinstance(node, ast.AST):
        return f"{type(node).__name__}({','.join(f'{name}={spell(v)}' for name, v in meaningful_fields(node))})"
    return f"[{','.join(map(spell, node))}]" if isinstance(node, list) else ascii(node)


def walk(node: Any) -> Iterator[ast.AST]:
    """Every node that ``spell`` covers, parents first."""
    if isinstance(node, ast.AST):
        yield node
        for _, value in meaningful_fields(node):
            yield from walk(value)
    elif isinstance(node, list):
        for item in node:
            yield from walk(item)
