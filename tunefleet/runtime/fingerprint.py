"""A fingerprint of some code and of all the project's functions, kernels, classes and constants that it uses.

It ignores comments, docstrings, blank lines and position, and is the same on every Python version.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tunefleet.runtime.keys import is_tensor
from tunefleet.runtime.syntax import SourceFile, source_file, spell, walk

# Raise this with any change to what is hashed. Fingerprints of different versions never compare equal.
FINGERPRINT_VERSION = 1

_TOOLCHAIN = ("triton", "tilelang", "torch", "tvm", "numpy")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# Where Triton's, TileLang's and functools' wrappers keep what they wrap.
_WRAPPED = ("jit_impl", "orig_func", "fn", "func", "__wrapped__", "__func__", "fget", "pyfunc")
_CONSTANT = int | float | str | bytes | tuple | frozenset
_WRAPPER_OPTIONS = ("values", "args", "keywords", "out_idx", "pass_configs", "compile_flags", "execution_backend")
_HASHED_VALUES = 1 << 16  # of a constant array
_MISSING = object()


def wrapped_by(wrapper: Any) -> Any:
    attributes = _attributes(wrapper)
    return next((attributes[name] for name in _WRAPPED if callable(attributes.get(name))), None)


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user's project."""
    if path.startswith((_STANDARD_LIBRARY, "<frozen")) or "site-packages" in path or "dist-packages" in path:
        return True
    holders = (folder for folder in sys.path if folder and path.startswith(os.path.join(folder, "")))
    return _holds_packages(max(holders, key=len, default=""))


@functools.cache
def _holds_packages(folder: str) -> bool:
    """As a folder does that ``pip install --target`` has filled."""
    with contextlib.suppress(OSError):
        return sum(name.endswith(".dist-info") for name in os.listdir(folder)) > 1
    return False


def _attributes(value: object) -> Mapping[str, Any]:
    if isinstance(value, functools.partial | types.MethodType | property | staticmethod | classmethod):
        return {name: getattr(value, name) for name in (*_WRAPPED, *_WRAPPER_OPTIONS) if hasattr(value, name)}
    return getattr(value, "__dict__", {})


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


class Walk:
    """One pass over the code that some roots reach."""

    def __init__(self, *roots: Any) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._spelt: set[tuple[int, str]] = set()
        self._packages: set[str] = set()
        self.libraries: set[str] = set()  # the top-level packages of all that it met
        self.reached: list[Any] = []  # every wrapper met on the way, such as a tunable or an autotuner
        for root in roots:
            self._value(root, own=True)
        self.fingerprint = f"{FINGERPRINT_VERSION}:{self._hash.hexdigest()[:24]}"

    def _add(self, text: str) -> None:
        self._hash.update(text.encode("utf-8", "backslashreplace") + b"\0")

    def _in_project(self, module: str | None, path: str | None) -> bool:
        top = (module or "").partition(".")[0]
        if top in _TOOLCHAIN or (top == "tunefleet" and not str(module).startswith("tunefleet.kernels")):
            return False
        return top in self._packages or (path is not None and not is_installed(path))

    def _value(self, value: Any, own: bool = False) -> None:
        """``own`` says that the value is the user's code even if it was installed, and so is its package."""
        if value is None or isinstance(value, bool | int | float | complex | str | bytes | range | enum.Enum):
            return self._add(ascii(value))
        if isinstance(value, tuple | frozenset):
            self._add(f"tuple {len(value)}")
            if hasattr(value, "_fields"):
                self._value(type(value))
            for item in sorted(value, key=repr) if isinstance(value, frozenset) else value:
                self._value(item)
            return None
        if id(value) in self._seen:
            return self._add(f"seen {self._seen[id(value)][0]}")
        self._seen[id(value)] = (len(self._seen), value)
        named = isinstance(value, types.FunctionType | type)
        home = value.__name__ if isinstance(value, types.ModuleType) else (value if named else type(value)).__module__
        self.libraries.add(str(home).partition(".")[0])
        if isinstance(value, list | set):
            self._value(frozenset(value) if isinstance(value, set) else tuple(value))
        elif isinstance(value, dict):
            self._value(tuple(value.items()))
        elif isinstance(value, types.ModuleType):
            self._add(f"module {value.__name__.rpartition('.')[2]}")
        elif isinstance(value, types.FunctionType):
            self._function(value, own)
        elif isinstance(value, type):
            self._class(value)
        else:
            self._object(value, own)
        return None

    def _object(self, value: Any, own: bool) -> None:
        kind, attributes = type(value), _attributes(value)
        self.reached.append(value)
        inner = wrapped_by(value)
        if kind.__name__ == "constexpr":
            self._value(value.value)
        elif "dtype" in kind.__name__.lower() or kind.__name__ == "ufunc" or getattr(value, "shape", None) == ():
            self._add(str(value))
        elif is_tensor(value):
            self._add(f"{value.dtype} {tuple(value.shape)} {value.reshape(-1)[:_HASHED_VALUES].tolist()}")
        elif isinstance(value, types.SimpleNamespace):
            self._value(dict(attributes))
        elif inner is not None:
            # A kernel counts wherever it is installed.
            self._value(inner, own or kind.__module__.startswith(("triton", "tilelang")))
            self._value(tuple(attributes[name] for name in _WRAPPER_OPTIONS if attributes.get(name)))
            if isinstance(value, types.MethodType):
                self._value(value.__self__)
        elif isinstance(value, types.BuiltinFunctionType):
            self._add(value.__name__)
        else:
            self._value(kind)
            if self._in_project(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None)):
                slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
                # A private container is likely to be a cache.
                state = {**slots, **attributes}.items()
                self._value(tuple((n, v) for n, v in state if not n.startswith("_") or isinstance(v, _CONSTANT)))

    def _class(self, kind: type) -> None:
        module = sys.modules.get(kind.__module__)
        path = getattr(module, "__file__", None)
        self._add(f"class {kind.__qualname__}")
        source = source_file(path) if self._in_project(kind.__module__, path) else None
        if source is not None:
            self._code(source.classes.get(kind.__name__, []), vars(module), source)
            self._code(source.statements_setting(kind.__name__), vars(module), source)

    def _function(self, function: types.FunctionType, own: bool) -> None:
        code, scope = function.__code__, function.__globals__
        module = scope.get("__name__", "")
        if own and module.partition(".")[0] not in (*_TOOLCHAIN, "tunefleet", *sys.stdlib_module_names):
            self._packages.add(module.partition(".")[0])
        if not self._in_project(module, code.co_filename):
            wrapped = getattr(function, "__wrapped__", None)
            if isinstance(registry := vars(function).get("registry"), Mapping):  # functools.singledispatch
                self._value(tuple(registry.values()))
            return self._add(function.__qualname__) if wrapped is None else self._value(wrapped, own)
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                cells[name] = cell.cell_contents
        source = source_file(code.co_filename)
        node = source and source.function(code)
        if source is None or node is None:
            # Typed at a prompt, so bytecode is all there is.
            self._add(code.co_code.hex())
            self._value(tuple(c for c in code.co_consts if not isinstance(c, types.CodeType)) + code.co_names)
            self._value(tuple(scope[name] for name in _global_names(code) if name in scope))
            return self._value(tuple(cells.values()))
        local = {*code.co_varnames, *code.co_cellvars}
        self._code(node, scope, source, local, cells)
        return self._value((function.__defaults__, tuple((function.__kwdefaults__ or {}).items())))

    def _code(
        self,
        tree: Any,
        scope: Mapping[str, Any],
        source: SourceFile,
        local: set[str] | None = None,
        cells: Mapping[str, Any] | None = None,
    ) -> None:
        self._add(spell(tree))
        nodes = list(walk(tree))
        names = {**(cells or {}), **self._imports(nodes, scope)}
        if local is None:
            local = {n.arg for n in nodes if isinstance(n, ast.arg)}
            local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}

        def resolve(node: ast.AST) -> Any:
            if isinstance(node, ast.Name):
                return names.get(node.id, _MISSING if node.id in local else scope.get(node.id, _MISSING))
            owner = resolve(node.value) if isinstance(node, ast.Attribute) else None
            if isinstance(node, ast.Attribute) and isinstance(owner, types.ModuleType):
                return vars(owner).get(node.attr, _MISSING)
            return _MISSING

        for node in nodes:
            value = resolve(node)
            if value is _MISSING:
                continue
            if isinstance(node, ast.Attribute):
                owner = resolve(node.value)
                if self._in_project(owner.__name__, getattr(owner, "__file__", None)):
                    self._global(node.attr, vars(owner))
                elif owner.__name__.partition(".")[0] not in (*_TOOLCHAIN, *sys.stdlib_module_names):
                    self._value(value if callable(value) else None)
            elif isinstance(node, ast.Name) and node.id not in names:
                self._global(node.id, scope)
            elif isinstance(node, ast.Name) and node.id not in source.rebound:
                self._value(value)

    def _imports(self, nodes: list[ast.AST], scope: Mapping[str, Any]) -> dict[str, Any]:
        """What the code imports from the project inside its own body."""
        names = {}
        # An installed library may import optional parts this way, which must not be loaded for a fingerprint's sake.
        for node in () if is_installed(scope.get("__file__") or "") else nodes:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                # The import may sit on a path that never runs here, so its failure says nothing.
                with contextlib.suppress(Exception):
                    wanted = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
                    wanted = importlib.util.resolve_name(wanted, scope.get("__package__"))
                    top = importlib.util.find_spec(wanted.partition(".")[0])
                    if top is None or not self._in_project(wanted, top.origin if top.has_location else None):
                        continue
                    if isinstance(node, ast.ImportFrom):
                        module = __import__(wanted, fromlist=[alias.name])
                        names[alias.asname or alias.name] = getattr(module, alias.name)
                    else:
                        module = importlib.import_module(wanted)
                        names[alias.asname or top.name] = module if alias.asname else sys.modules[top.name]
        return names

    def _global(self, name: str, scope: Mapping[str, Any]) -> None:
        """A value that may change while the program runs, such as a cache, counts by the code that first sets it."""
        if name.startswith("__") or (id(scope), name) in self._spelt:
            return
        self._spelt.add((id(scope), name))
        value, source = scope[name], source_file(scope.get("__file__"))
        fixed = callable(value) or type(value).__name__ == "constexpr" or "dtype" in type(value).__name__.lower()
        fixed = fixed or isinstance(value, _CONSTANT | types.ModuleType | None)
        if source is not None and (name in source.rebound or not fixed):
            statements = source.statements_setting(name)
            if statements:
                members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
                self._code(statements, scope, source)
                # Other modules may have registered functions in it.
                registered = [
                    m for m in members if isinstance(m, types.FunctionType) and "<locals>" not in m.__qualname__
                ]
                return self._value(tuple(registered)) if registered else None
        return self._value(value)


def fingerprint(*roots: Any) -> str:
    return Walk(*roots).fingerprint


_first: dict[tuple[Any, ...], tuple[str, Any]] = {}


def first_fingerprint(*roots: Any) -> str:
    """Taken once, before running the code can change anything that it covers."""
    known = tuple(root if isinstance(root, tuple) else id(root) for root in roots)
    if known not in _first:
        _first[known] = fingerprint(*roots), roots  # The roots are kept alive, because they are known by their ids.
    return _first[known][0]
