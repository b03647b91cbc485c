"""Defines a file's kernels without doing the rest of its work.

Importing a script would run it, and importing a module may need a GPU. So only the top-level statements that make a
kernel are run, with those that they depend on.
"""

from __future__ import annotations
import __future__

import ast
import importlib.util
import sys
import types
from collections.abc import Iterator

from tunefleet.backends import interception
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput
from tunefleet.naming.syntax import SourceFile, bound_names, source_file
from tunefleet.runtime.fingerprint import global_names
from tunefleet.workers import script_guard
from tunefleet.workers.execution.loading import users_traceback

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Import = ast.Import | ast.ImportFrom


class _ReachedKernel(BaseException):
    """Ends a statement that would run a kernel."""


def _top_level(source: SourceFile) -> Iterator[ast.stmt]:
    """A script was run as ``__main__``, so what its guard holds counts too."""
    for statement in source.tree.body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from statement.body
        else:
            yield statement


def _declared(node: ast.AST) -> Iterator[str]:
    """The globals that a statement imports or defines."""
    if isinstance(node, _Import):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, _Definition):
        yield node.name
    else:
        for child in ast.iter_child_nodes(node):
            yield from _declared(child)


def _assigned(statement: ast.stmt) -> set[str]:
    return set() if isinstance(statement, _Definition) else bound_names(list(ast.walk(statement)))


def _callees(statement: ast.stmt) -> set[str]:
    called = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return {getattr(callee, "attr", None) or getattr(callee, "id", "") for callee in called}


def _prepares_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, _Import):
        return statement.names[0].name == "*"
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign)
    return is_simple and ast.unparse(statement).startswith(("sys.path", "os.environ"))


def _makes_kernel(statement: ast.stmt, name: str, *, is_factory: bool) -> bool:
    """``name`` is that of the kernel or of its factory, or ``lambda``."""
    if not isinstance(statement, _Import) and name in _declared(statement):
        return True
    callees = _callees(statement)
    if any(callee in ("tunable", "override") or "autotune" in callee for callee in callees):
        return name in ast.unparse(statement)
    fills_variable = isinstance(statement, ast.Assign | ast.AnnAssign)
    fills_container = isinstance(statement, ast.For) and len(statement.body) == 1
    return is_factory and name in callees and (fills_variable or fills_container)


class PartialModule:
    """Holds a module in which only some statements have run, and the errors of those that failed."""

    def __init__(self, name: str, path: str) -> None:
        source = source_file(path)
        spec = importlib.util.spec_from_file_location(name, path)
        if source is None or spec is None:
            raise BadInput(f"{path} can't be read as Python")
        self._source = source
        self._path = path
        self._statements = list(_top_level(source))
        imported = {name for statement in self._statements for name in _declared(statement)}
        self._flags = __future__.annotations.compiler_flag if "annotations" in imported else 0
        self._has_run: set[ast.stmt] = set()
        self._module = sys.modules[name] = importlib.util.module_from_spec(spec)
        self._calls: list[KernelCall] = []  # They keep alive the kernels that no variable holds.
        self.errors: list[str] = []

    def define(self, name: str, *, is_factory: bool) -> None:
        """Runs what makes the kernels of this name, or those of this factory."""
        waiting = [each for each in self._statements if _makes_kernel(each, name, is_factory=is_factory)]
        if waiting:
            waiting += filter(_prepares_imports, self._statements)
        needed = set(self._has_run)
        while waiting:
            statement = waiting.pop()
            if statement not in needed:
                needed.add(statement)
                waiting += [setter for used in self._names_used(statement) for setter in self._setters(used)]
        for statement in self._statements:
            if statement in needed and statement not in self._has_run:
                self._run(statement)

    def _compile(self, statement: ast.stmt) -> types.CodeType:
        return compile(ast.Module([statement], []), self._path, "exec", flags=self._flags, dont_inherit=True)

    def _names_used(self, statement: ast.stmt) -> set[str]:
        """The bytecode lacks names that are only in annotations, and the tree can't tell all globals from locals."""
        nodes = list(ast.walk(statement))
        in_tree = {node.id for node in nodes if isinstance(node, ast.Name)} - bound_names(nodes)
        return in_tree | (set(global_names(self._compile(statement))) - _assigned(statement))

    def _setters(self, name: str) -> list[ast.stmt]:
        declaring = [statement for statement in self._statements if name in _declared(statement)]
        if declaring:  # A call such as `torch.save(...)` is no part of making `torch`.
            assignments = (each for each in self._statements if isinstance(each, ast.Assign))
            return [*declaring, *(each for each in assignments if name in _assigned(each))]
        assigning = [statement for statement in self._statements if name in _assigned(statement)]
        return [*assigning, *self._source.statements_setting(name)]

    def _stop(self, call: KernelCall) -> None:
        self._calls.append(call)
        raise _ReachedKernel

    def _run(self, statement: ast.stmt) -> None:
        self._has_run.add(statement)
        try:
            with interception.intercepting(self._stop), script_guard.importing():
                exec(self._compile(statement), vars(self._module))
        except (_ReachedKernel, script_guard.ReachedTune):
            pass
        except BaseException as error:  # such as the exit of a parser that misses its arguments
            self.errors.append(f"line {statement.lineno} of {self._path} failed: {users_traceback(error)}")
