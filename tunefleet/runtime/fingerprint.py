"""A fingerprint of some code and of all the project's functions, kernels, classes and constants that it uses.

Stored results hold only while a kernel's fingerprint stays the same. "The project" is the user's own code, which is
hashed by its syntax tree. A library's function or class is hashed by its name alone. The fingerprint ignores comments,
docstrings, blank lines and position in a file, and is the same on every Python version.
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
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tunefleet.naming.syntax import SourceFile, bound_names, serialize, source_file, walk
from tunefleet.runtime import cache_variables
from tunefleet.runtime.keys import is_tensor

# Fingerprints of different versions never compare equal, so raising this makes every exported table stale. A change to
# what is hashed must keep a way to compute the released fingerprint, as `released_fingerprints` does.
FINGERPRINT_VERSION = 1

# Packages whose wrapper objects hold kernels.
_COMPILER_PACKAGES = ("triton", "tilelang")
# Packages that are never part of the project, even when they run from a source checkout.
_TOOLCHAIN_PACKAGES = (*_COMPILER_PACKAGES, "torch", "tvm", "numpy")
# The class in which a compiler wraps a compile-time constant, which is its `value`.
_CONSTEXPR_CLASS = "constexpr"
# The attributes in which the compilers' and Python's wrappers keep the function that they wrap.
_WRAPPED_ATTRIBUTES = ("jit_impl", "orig_func", "fn", "func", "__wrapped__", "__func__", "fget", "pyfunc")
# The attributes of those wrappers that change what the function does.
_WRAPPER_OPTIONS = ("values", "args", "keywords", "out_idx", "pass_configs", "compile_flags", "execution_backend")

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_IMMUTABLE = int | float | str | bytes | tuple | frozenset
_MAX_HASHED_ELEMENTS = 1 << 16  # of a constant array
_FINGERPRINT_DIGITS = 24
_MISSING = object()


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user's project."""
    if path.startswith((_STANDARD_LIBRARY, "<frozen")) or "site-packages" in path or "dist-packages" in path:
        return True
    import_roots = (folder for folder in sys.path if folder and path.startswith(os.path.join(folder, "")))
    return _holds_installed_packages(max(import_roots, key=len, default=""))


@functools.cache
def _holds_installed_packages(folder: str) -> bool:
    """Whether a folder has the metadata of several packages, as one that ``pip install --target`` filled does."""
    with contextlib.suppress(OSError):
        return sum(name.endswith(".dist-info") for name in os.listdir(folder)) > 1
    return False


def in_toolchain(package: str) -> bool:
    return package in _TOOLCHAIN_PACKAGES


def _top_package(module: str) -> str:
    return module.partition(".")[0]


def _module_name(value: Any) -> str:
    """The name of the module that a value is, or that defines it or its class."""
    if isinstance(value, types.ModuleType):
        return str(value.__name__)
    if isinstance(value, types.FunctionType | type):
        return str(value.__module__)
    return str(type(value).__module__)


def _attributes(value: object) -> Mapping[str, Any]:
    # Python's own wrappers keep what they wrap outside `__dict__`.
    if isinstance(value, functools.partial | types.MethodType | property | staticmethod | classmethod):
        names = (*_WRAPPED_ATTRIBUTES, *_WRAPPER_OPTIONS)
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return getattr(value, "__dict__", {})


def global_names(code: types.CodeType) -> Iterator[str]:
    """The global names that some bytecode reads, nested functions included."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


def closure_values(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            values[name] = cell.cell_contents
    return values


def _is_dtype(value: Any) -> bool:
    return "dtype" in type(value).__name__.lower()


def _is_constant(value: Any) -> bool:
    """Whether a value is of a kind that running the program does not change."""
    if callable(value) or type(value).__name__ == _CONSTEXPR_CLASS or _is_dtype(value):
        return True
    return isinstance(value, _IMMUTABLE | types.ModuleType | None)


def _registered_functions(container: Any) -> tuple[types.FunctionType, ...]:
    """The functions in a list or among a dict's values, less closures, which may be made as the program runs."""
    if not isinstance(container, dict | list):
        return ()
    members = container.values() if isinstance(container, dict) else container
    functions = (member for member in members if isinstance(member, types.FunctionType))
    return tuple(function for function in functions if "<locals>" not in function.__qualname__)


class Walk:
    """One pass over the code that some roots reach. The constructor makes the pass, and nothing changes after it.

    Each ``_add_*`` method feeds one kind of thing to the hash, followed by whatever that thing refers to.

    A container that the code itself changes is a cache, and counts as it was before the code had run. It may be met
    before the code that changes it, so a pass that finds any is made again.
    """

    def __init__(self, *roots: Any, into_launchers: bool = True, empty_caches: bool = True) -> None:
        self._roots = roots
        self._into_launchers = into_launchers
        self._caches = cache_variables.Caches(is_on=empty_caches)
        self._make_pass()
        if self._caches.has_found_any:
            self._make_pass()

    def released_fingerprints(self) -> list[str]:
        """What release 0.1.0 may have stored for the same code, before it had run or as it is now.

        That release hashed what caches held, and did not look inside wrappers such as ``triton.heuristics``.
        """
        ways = (True, False) if self._caches.has_found_any else (True,)
        return [Walk(*self._roots, into_launchers=False, empty_caches=way).fingerprint for way in ways]

    def _make_pass(self) -> None:
        self._hash = hashlib.sha256()
        # By id, each object's number in the order of the visit, and the object, so that its id is not reused.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._seen_globals: set[tuple[int, str]] = set()  # the id of a module's globals, and a name in them
        self._own_packages: set[str] = set()  # These count as part of the project even if they are installed.
        self.libraries: set[str] = set()  # the top-level packages of all the objects visited
        self.reached: list[Any] = []  # the class instances visited, among them every tunable and autotuner
        self.scopes: dict[int, Mapping[str, Any]] = {}  # the globals of the modules whose code it covers, by id
        for root in self._roots:
            self._add_value(root, own=True)
        self.fingerprint = f"{FINGERPRINT_VERSION}:{self._hash.hexdigest()[:_FINGERPRINT_DIGITS]}"

    def _in_project(self, module: str | None, path: str | None) -> bool:
        top = _top_package(module or "")
        if in_toolchain(top):
            return False
        if top == "tunefleet" and not str(module).startswith("tunefleet.kernels"):
            return False
        return top in self._own_packages or (path is not None and not is_installed(path))

    def _wrapped_by(self, wrapper: Any) -> Any:
        """What a JIT function, an autotuner, a ``partial`` or the like wraps. None for anything else."""
        attributes = _attributes(wrapper)
        candidates = [attributes.get(name) for name in _WRAPPED_ATTRIBUTES]
        functions = [candidate for candidate in candidates if callable(candidate)]
        launchers = [candidate for candidate in candidates if self._into_launchers and hasattr(type(candidate), "run")]
        return next(iter(functions + launchers), None)

    def _add_text(self, text: str) -> None:
        self._hash.update(text.encode("utf-8", "backslashreplace") + b"\0")

    def _add_value(self, value: Any, own: bool = False) -> None:
        """``own`` says that the value is the user's code even if it was installed, and so is its package."""
        if value is None or isinstance(value, bool | int | float | complex | str | bytes | range | enum.Enum):
            self._add_text(ascii(value))
            return
        if isinstance(value, tuple | frozenset):
            self._add_text(f"tuple {len(value)}")
            if hasattr(value, "_fields"):  # a named tuple
                self._add_value(type(value))
            items = sorted(value, key=repr) if isinstance(value, frozenset) else value
            for item in items:
                self._add_value(item)
            return
        if id(value) in self._seen:
            number, _ = self._seen[id(value)]
            self._add_text(f"seen {number}")
            return
        self._seen[id(value)] = (len(self._seen), value)
        self.libraries.add(_top_package(_module_name(value)))
        value = self._caches.as_it_began(value)
        if isinstance(value, list):
            self._add_value(tuple(value))
        elif isinstance(value, set):
            self._add_value(frozenset(value))
        elif isinstance(value, dict):
            self._add_value(tuple(value.items()))
        elif isinstance(value, types.ModuleType):
            self._add_text(f"module {value.__name__.rpartition('.')[2]}")
        elif isinstance(value, types.FunctionType):
            self._add_function(value, own)
        elif isinstance(value, type):
            self._add_class(value)
        else:
            self._add_instance(value, own)

    def _add_instance(self, value: Any, own: bool) -> None:
        cls = type(value)
        attributes = _attributes(value)
        self.reached.append(value)
        wrapped = self._wrapped_by(value)
        if cls.__name__ == _CONSTEXPR_CLASS:
            self._add_value(value.value)
        elif _is_dtype(value) or cls.__name__ == "ufunc" or getattr(value, "shape", None) == ():
            self._add_text(str(value))
        elif is_tensor(value):
            elements = value.reshape(-1)[:_MAX_HASHED_ELEMENTS].tolist()
            self._add_text(f"{value.dtype} {tuple(value.shape)} {elements}")
        elif isinstance(value, types.SimpleNamespace):
            self._add_value(dict(attributes))
        elif wrapped is not None:
            # A kernel's source is hashed even if it comes from an installed library.
            self._add_value(wrapped, own=own or cls.__module__.startswith(_COMPILER_PACKAGES))
            self._add_value(tuple(attributes[name] for name in _WRAPPER_OPTIONS if attributes.get(name)))
            if isinstance(value, types.MethodType):
                self._add_value(value.__self__)
        elif isinstance(value, types.BuiltinFunctionType):
            self._add_text(value.__name__)
        else:
            self._add_value(cls)
            if self._in_project(cls.__module__, getattr(sys.modules.get(cls.__module__), "__file__", None)):
                slots = {name: getattr(value, name, None) for name in getattr(cls, "__slots__", ())}
                # A private attribute that can change is left out, because it is likely to be a cache.
                state = tuple(
                    (name, item)
                    for name, item in {**slots, **attributes, **self._caches.first_attributes(value)}.items()
                    if not name.startswith("_") or isinstance(item, _IMMUTABLE)
                )
                self._add_value(state)

    def _add_class(self, cls: type) -> None:
        module = sys.modules.get(cls.__module__)
        path = getattr(module, "__file__", None)
        self._add_text(f"class {cls.__qualname__}")
        source = source_file(path) if self._in_project(cls.__module__, path) else None
        if source is not None:
            self._add_code(source.classes.get(cls.__name__, []), vars(module), source, defaults={})
            self._add_code(source.statements_setting(cls.__name__), vars(module), source)

    def _add_function(self, function: types.FunctionType, own: bool) -> None:
        code = function.__code__
        scope = function.__globals__
        module = scope.get("__name__", "")
        if own and _top_package(module) not in (*_TOOLCHAIN_PACKAGES, "tunefleet", *sys.stdlib_module_names):
            self._own_packages.add(_top_package(module))
        if not self._in_project(module, code.co_filename):
            self._add_library_function(function, own)
            return
        closure = closure_values(function)
        source = source_file(code.co_filename)
        node = None if source is None else source.function(code)
        if source is None or node is None:
            # A function that was typed at a prompt has no source, so its bytecode is hashed.
            self._add_text(code.co_code.hex())
            constants = tuple(constant for constant in code.co_consts if not isinstance(constant, types.CodeType))
            self._add_value(constants + code.co_names)
            self._add_value(tuple(scope[name] for name in global_names(code) if name in scope))
            self._add_value(tuple(closure.values()))
            return
        local_names = {*code.co_varnames, *code.co_cellvars}
        defaults = cache_variables.defaults_of(function)
        self._add_code(node, scope, source, local_names=local_names, closure=closure, defaults=defaults)
        self._add_value((function.__defaults__, tuple((function.__kwdefaults__ or {}).items())))

    def _add_library_function(self, function: types.FunctionType, own: bool) -> None:
        """Adds its name, unless it is a decorator's wrapper: what it wraps may be the project's."""
        wrapped = getattr(function, "__wrapped__", None)
        registry = vars(function).get("registry")  # the implementations of a functools.singledispatch
        if isinstance(registry, Mapping):
            self._add_value(tuple(registry.values()))
        if wrapped is None:
            self._add_text(function.__qualname__)
        else:
            self._add_value(wrapped, own)

    def _add_code(
        self,
        tree: Any,
        scope: Mapping[str, Any],
        source: SourceFile,
        *,
        local_names: Collection[str] | None = None,
        closure: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds a syntax node or a list of them, and then what their names refer to. ``scope`` has their globals.

        ``defaults`` has those of the parameters. It is None for statements that run on import.
        """
        self.scopes[id(scope)] = scope
        self._add_text(serialize(tree))
        nodes = list(walk(tree))
        # Names that are not globals, but whose values are known without running the code.
        known = {**(closure or {}), **self._inner_imports(nodes, scope)}
        shadowed = bound_names(nodes) if local_names is None else local_names

        def resolve(node: ast.AST) -> Any:
            """The value of a ``name`` or of a ``module.name``, or else ``_MISSING``."""
            if isinstance(node, ast.Name):
                if node.id in known:
                    return known[node.id]
                if node.id not in shadowed:
                    return scope.get(node.id, _MISSING)
            elif isinstance(node, ast.Attribute):
                owner = resolve(node.value)
                if isinstance(owner, types.ModuleType):
                    return vars(owner).get(node.attr, _MISSING)
            return _MISSING

        if defaults is not None:
            self._caches.note(nodes, scope, source, resolve=resolve, defaults=defaults)
        for node in nodes:
            value = resolve(node)
            if value is _MISSING:
                continue
            if isinstance(node, ast.Attribute):
                module = resolve(node.value)
                if self._in_project(module.__name__, getattr(module, "__file__", None)):
                    self._add_global(node.attr, vars(module))
                elif _top_package(module.__name__) not in (*_TOOLCHAIN_PACKAGES, *sys.stdlib_module_names):
                    # Another library's callable may be a kernel. Its data is left out.
                    self._add_value(value if callable(value) else None)
            elif isinstance(node, ast.Name):
                if node.id not in known:
                    self._add_global(node.id, scope)
                elif node.id not in source.rebound:
                    self._add_value(value)

    def _inner_imports(self, nodes: list[ast.AST], scope: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the code's own import statements that name the project's modules. Returns what they bind, by name."""
        imported: dict[str, Any] = {}
        # An installed library may import optional parts this way, which must not be loaded for a fingerprint's sake.
        if is_installed(scope.get("__file__") or ""):
            return imported
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    # The import may be in a branch that never runs on this host, so its failure is no error.
                    with contextlib.suppress(Exception):
                        imported.update(self._import(node, alias, scope.get("__package__")))
        return imported

    def _import(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, package: str | None) -> dict[str, Any]:
        """What one name of an import statement binds. Nothing, if the module is outside the project."""
        written = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
        absolute = importlib.util.resolve_name(written, package)
        top = importlib.util.find_spec(_top_package(absolute))
        if top is None or not self._in_project(absolute, top.origin if top.has_location else None):
            return {}
        if isinstance(node, ast.ImportFrom):
            module = __import__(absolute, fromlist=[alias.name])
            return {alias.asname or alias.name: getattr(module, alias.name)}
        module = importlib.import_module(absolute)
        if alias.asname:
            return {alias.asname: module}
        return {top.name: sys.modules[top.name]}  # `import a.b` binds `a`.

    def _add_global(self, name: str, scope: Mapping[str, Any]) -> None:
        """Adds a global's value or, if that may change as the program runs (a cache, say), the code that sets it."""
        if name.startswith("__") or (id(scope), name) in self._seen_globals:
            return
        self._seen_globals.add((id(scope), name))
        self.scopes[id(scope)] = scope
        value = scope[name]
        source = source_file(scope.get("__file__"))
        if source is not None and (name in source.rebound or not _is_constant(value)):
            statements = source.statements_setting(name)
            if statements:
                with self._caches.setting(name, scope):
                    self._add_code(statements, scope, source)
                    # Other modules may have registered functions in it, which those statements don't show.
                    registered = _registered_functions(value)
                    if self._caches.has(name, scope):
                        registered = cache_variables.registered_on_import(registered, source, name)
                    if registered:
                        self._add_value(registered)
                return
            if self._caches.is_made_on_use(name, scope, source):
                return
        self._add_value(value)


def fingerprint(*roots: Any) -> str:
    return Walk(*roots).fingerprint


# Each value holds the roots beside their fingerprint. That keeps them alive, so the ids in its key are not reused.
_first_fingerprints: dict[tuple[Any, ...], tuple[str, Any]] = {}


def first_fingerprint(*roots: Any) -> str:
    """The fingerprint as it was at the first call, before running the code could change anything that it covers."""
    identity = tuple(root if isinstance(root, tuple) else id(root) for root in roots)
    if identity not in _first_fingerprints:
        _first_fingerprints[identity] = (fingerprint(*roots), roots)
    return _first_fingerprints[identity][0]
