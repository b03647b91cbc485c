"""Summaries that tell one function or kernel from another, and are the same in every process.

A summary is a nest of tuples and strings. It holds no address, no tensor's values, and no reference to what it
describes, so a closure that is made afresh for each call has one summary and is not kept alive by it.
"""

from __future__ import annotations

import ast
import enum
import functools
import re
import sys
import types
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from tunefleet.naming import module_name, syntax

MAX_OPTION_TUPLE_LENGTH = 8  # A longer tuple is taken to hold data, as a list does.

# The attributes in which the compilers' and Python's wrappers keep what they wrap.
_WRAPPED_ATTRIBUTES = ("jit_impl", "orig_func", "fn", "func", "__wrapped__", "pyfunc", "_init_fn")
# The attributes in which the compilers' wrappers keep what their decorators were given, beside the configs.
_DECORATOR_OPTIONS = ("keys", "early_config_prune", "perf_model", "values", "out_idx", "pass_configs", "compile_flags")
# What these define goes by its name, so that upgrading one of them renames nothing.
_TOOLCHAIN_PACKAGES = frozenset(["triton", "tilelang", "torch", "tvm", "numpy", "tunefleet", *sys.stdlib_module_names])
_EXACT_TYPES = frozenset([type(None), bool, int, str])
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
_CALL_METHODS = ("__call__", "forward")  # A torch module's call leads to `forward`.
_MAX_DEPTH = 12
_MAX_DEFINITIONS = 4096
_DIGITS = 8
_LABEL = re.compile(rf"(.+)#[0-9a-f]{{{_DIGITS}}}")


def short_hash(summary: Hashable) -> str:
    import hashlib  # Imported late to keep `import tunefleet` fast.

    return hashlib.sha256(ascii(summary).encode()).hexdigest()[:_DIGITS]


def attributes_of(value: Any) -> Mapping[str, Any]:
    """An instance's attributes, from its ``__dict__`` and its slots. No property is run."""
    attributes = getattr(value, "__dict__", {})
    if not hasattr(type(value), "__slots__"):
        return attributes
    members = (member for base in type(value).__mro__ for member in vars(base).values())
    slots = (member.__name__ for member in members if isinstance(member, types.MemberDescriptorType))
    return {**{name: getattr(value, name, None) for name in slots}, **attributes}


def _wrapped(wrapper: Any) -> Any:
    if isinstance(wrapper, functools.partial):
        return wrapper.func
    if isinstance(wrapper, types.MethodType | staticmethod | classmethod):
        return wrapper.__func__
    if type(wrapper).__name__ == "constexpr":
        return wrapper.value
    if isinstance(wrapper, type | types.ModuleType):
        return None
    attributes = getattr(wrapper, "__dict__", {})
    return next((attributes[name] for name in _WRAPPED_ATTRIBUTES if attributes.get(name) is not None), None)


def layers(wrapper: Any) -> Iterator[Any]:
    """An object, then what it wraps, and so on down to the plain function."""
    for _ in range(_MAX_DEPTH):  # A wrapper may lead back to itself.
        if wrapper is None:
            return
        yield wrapper
        wrapper = _wrapped(wrapper)


def _in_toolchain(module: str | None) -> bool:
    return str(module).partition(".")[0] in _TOOLCHAIN_PACKAGES


class _Definition(NamedTuple):
    """What a function's source says, which is the same for all closures that are made from it."""

    code: types.CodeType  # kept, so that its id is not reused
    name: str
    text_hash: str
    has_namesakes: bool  # Its name alone does not say which of its file's functions it is.
    rebound: Collection[str]  # variables that a `nonlocal` or `global` statement lets change
    changed: Collection[str]  # containers and attributes that it changes
    counters: Collection[str]  # attributes that it changes with `+=` or the like
    in_toolchain: bool


_definitions: dict[int, _Definition] = {}  # by the id of the code


def _bytecode(code: types.CodeType) -> Hashable:
    constants = [
        _bytecode(constant) if isinstance(constant, types.CodeType) else _KERNELS.of(constant)
        for constant in code.co_consts
    ]
    return code.co_code, code.co_names, tuple(constants)


def _counters(function: syntax.FunctionNode) -> set[str]:
    targets = (node.target for node in ast.walk(function) if isinstance(node, ast.AugAssign))
    return {target.attr for target in targets if isinstance(target, ast.Attribute)}


def _read_definition(function: types.FunctionType) -> _Definition:
    code = function.__code__
    module = function.__globals__.get("__name__", "")  # `functools.wraps` changes the function's own `__module__`.
    in_toolchain = _in_toolchain(module)
    is_lambda = code.co_name == "<lambda>"
    goes_by_name = in_toolchain and not is_lambda
    source = None if goes_by_name else syntax.source_file(code.co_filename)
    node = None if source is None else source.function(code)
    if goes_by_name:
        text: Hashable = ""
    elif node is None:  # It was typed at a prompt.
        text = _bytecode(code)
    else:
        text = syntax.serialize(node)
    definition = _Definition(
        code=code,
        name=f"{module_name(types.SimpleNamespace(__module__=module))}:{code.co_qualname}",
        text_hash=short_hash(text),
        has_namesakes=is_lambda or source is None or source.count_definitions(code.co_name) > 1,
        rebound=() if source is None else source.rebound,
        changed=() if node is None else syntax.changed_state(node),
        counters=() if node is None else _counters(node),
        in_toolchain=in_toolchain,
    )
    if len(_definitions) >= _MAX_DEFINITIONS:
        _definitions.clear()
    _definitions[id(code)] = definition
    return definition


@functools.lru_cache(maxsize=_MAX_DEFINITIONS)
def _class_name(cls: type) -> str:
    return f"{module_name(cls)}:{cls.__qualname__}"


def _methods(cls: type) -> Iterator[tuple[str, _Definition]]:
    """The methods and property getters that the user wrote for a class and its bases, but for the constructors."""
    for base in cls.__mro__:
        if _in_toolchain(base.__module__):
            continue
        for name, member in vars(base).items():
            for layer in layers(member.fget if isinstance(member, property) else member):
                if isinstance(layer, types.FunctionType) and name not in _CONSTRUCTORS:
                    yield name, _definitions.get(id(layer.__code__)) or _read_definition(layer)


@functools.lru_cache(maxsize=_MAX_DEFINITIONS)
def _state(cls: type, called: tuple[str, ...] | None) -> frozenset[str]:
    """The attributes that are counters or caches. ``called`` names the methods that are run; None is for any.

    An attribute that only some other method assigns, such as a setter, is a setting.
    """
    methods = list(_methods(cls))
    state = {name for name in dir(cls) if isinstance(getattr(cls, name, None), functools.cached_property)}
    state.update(counter for _, method in methods for counter in method.counters)
    waiting = [name for name, _ in methods] if called is None else list(called)
    reached = set()
    while waiting:
        wanted = waiting.pop()
        if wanted in reached:
            continue
        reached.add(wanted)
        for name, method in methods:
            if name == wanted:
                state.update(method.changed)
                waiting += method.code.co_names
    return frozenset(state)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | str | enum.Enum) or "dtype" in type(value).__name__.lower()


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return value is None or _is_flag(value) or isinstance(value, int | float | bytes | type | types.FunctionType)


def _is_torch_module(value: Any) -> bool:
    return isinstance(getattr(value, "__dict__", {}).get("_modules"), dict)


def _own_settings(value: Any, called: tuple[str, ...] | None) -> list[tuple[str, Any]]:
    """An object's public attributes, its private ones that are immutable or callable, and its submodules."""
    kind: Any = type(value)
    is_module = _is_torch_module(value)
    holds_settings = is_module or isinstance(value, types.SimpleNamespace) or hasattr(kind, "all_kwargs")
    if _in_toolchain(kind.__module__) and not holds_settings:
        return []
    state = _state(kind, called)
    settings = [
        (name, item)
        for name, item in sorted(attributes_of(value).items())
        if name not in state
        and not name.startswith("__")
        and (name[:1] != "_" or _is_immutable(item) or callable(item))
    ]
    return [*settings, *value._modules.items()] if is_module else settings


class _Summariser:
    """Summarises values in one of two ways. It never changes.

    A function argument is summarised on every served call, and may capture that call's data. So only its code counts,
    the flags, names, integers and functions that it captures, and the settings of a callable object or a partial.
    A kernel is summarised once, and ``in_full``: floats, containers, objects' attributes and tensors' shapes count too.
    Its code counts only where its name is not enough, because an edit should make a new version of a kernel and not a
    new kernel.

    ``path`` has the ids of the values that led to this one. ``changed`` names the state that running the code changes.
    """

    def __init__(self, *, in_full: bool) -> None:
        self._in_full = in_full

    def of(self, value: Any, path: tuple[int, ...] = (), changed: Collection[str] = ()) -> Hashable:
        kind = type(value)
        if kind in _EXACT_TYPES:
            return repr(value)
        if id(value) in path or len(path) > _MAX_DEPTH:
            return "..."
        path = (*path, id(value))
        if kind is types.FunctionType:
            return self._function(value, path)
        if isinstance(value, type):
            return _class_name(value)
        if hasattr(kind, "dtype") and hasattr(kind, "shape"):
            return self._array(value)
        if isinstance(value, enum.Enum):
            return kind.__qualname__, value.name
        if isinstance(value, float | complex | bytes | range):
            return repr(value) if self._in_full else kind.__name__
        if isinstance(value, tuple | list | dict | set | frozenset):
            return self._container(value, path)
        if "dtype" in kind.__name__.lower():
            return str(value)
        if isinstance(value, types.ModuleType):
            return value.__name__.rpartition(".")[2]
        return self._instance(value, path, changed)

    def _array(self, value: Any) -> Hashable:
        if value.shape == () and hasattr(value, "flat"):  # a NumPy scalar
            return self.of(value.item())
        return (str(value.dtype), tuple(value.shape)) if self._in_full else "tensor"

    def _function(self, function: types.FunctionType, path: tuple[int, ...]) -> Hashable:
        code = function.__code__
        definition = _definitions.get(id(code)) or _read_definition(function)
        parts: list[Hashable] = [definition.name]
        if definition.has_namesakes or not self._in_full:
            parts.append(definition.text_hash)
        if definition.in_toolchain and hasattr(function, "__wrapped__"):  # Such a wrapper captures its own workings.
            return (*parts, self.of(function.__wrapped__, path))
        if function.__closure__:
            for name, cell in zip(code.co_freevars, function.__closure__, strict=True):
                try:
                    value = cell.cell_contents
                except ValueError:  # The variable has not been assigned yet.
                    continue
                parts.append(self._variable(name, value, definition, path))
        if function.__defaults__:
            names = reversed(code.co_varnames[: code.co_argcount])
            for name, value in zip(names, reversed(function.__defaults__), strict=False):
                parts.append(self._variable(name, value, definition, path))
        if function.__kwdefaults__:
            parts += [self._variable(name, value, definition, path) for name, value in function.__kwdefaults__.items()]
        return tuple(parts)

    def _variable(self, name: str, value: Any, definition: _Definition, path: tuple[int, ...]) -> Hashable:
        """One that a function has captured. A counter or a cache is left out."""
        if name in definition.rebound or (name in definition.changed and isinstance(value, list | dict | set)):
            return None
        return self.of(value, path, definition.changed)

    def _container(self, container: Any, path: tuple[int, ...]) -> Hashable:
        if not self._in_full:
            if len(container) > MAX_OPTION_TUPLE_LENGTH or isinstance(container, set):
                return ()
            if isinstance(container, dict):  # Its numbers may be counters.
                kept = [item for item in container.items() if callable(item[1]) or _is_flag(item[1])]
                return tuple(sorted([self.of(item, path) for item in kept], key=repr))
            if isinstance(container, list):
                return tuple([self.of(member, path) for member in container if callable(member)])
        if isinstance(container, tuple | list):
            return tuple([self.of(member, path) for member in container])
        items = container.items() if isinstance(container, dict) else container
        return tuple(sorted((self.of(item, path) for item in items), key=repr))

    def _instance(self, value: Any, path: tuple[int, ...], changed: Collection[str]) -> Hashable:
        kind: Any = type(value)
        if isinstance(value, functools.partial):
            given = (*value.args, *sorted(value.keywords.items()))
            return self.of(value.func, path), *(self._setting(argument, path) for argument in given)
        if isinstance(value, types.MethodType):
            if isinstance(value.__func__, types.FunctionType):
                changed = (_definitions.get(id(value.__code__)) or _read_definition(value.__func__)).changed
            return self.of(value.__func__, path), self._receiver(value, path, changed)
        wrapped = _wrapped(value)
        if wrapped is not None and (callable(value) or hasattr(kind, "run")):
            # The compiler's own class is left out, because its interpreter has another.
            name = None if _in_toolchain(kind.__module__) else _class_name(kind)
            if self._in_full:
                return name, self.of(wrapped, path), self.of(_decorator_options(value), path)
            return name, self.of(wrapped, path), self._configured(value, _CALL_METHODS, path, changed)
        parts: list[Hashable] = [_class_name(kind)]
        if callable(value) and hasattr(value, "__name__"):  # a builtin, a ufunc or an operator
            parts += [str(getattr(value, "__module__", None)), str(getattr(value, "__qualname__", value.__name__))]
        if callable(value) and not self._in_full:
            return *parts, self._configured(value, _CALL_METHODS, path, changed)
        for name, attribute in self._settings(value):
            if name not in changed and attribute is not None:
                parts.append((name, self.of(attribute, path, changed)))
        return tuple(parts)

    def _receiver(self, method: types.MethodType, path: tuple[int, ...], changed: Collection[str]) -> Hashable:
        """The object that a method is bound to."""
        receiver = method.__self__
        if self._in_full or isinstance(receiver, type | enum.Enum | tuple | list | dict):
            return self._setting(receiver, path, changed)
        kind: Any = type(receiver)
        called = (getattr(method, "__name__", "__call__"), *_CALL_METHODS)
        return _class_name(kind), self._configured(receiver, called, (*path, id(receiver)), changed)

    def _configured(
        self, value: Any, called: tuple[str, ...], path: tuple[int, ...], changed: Collection[str]
    ) -> Hashable:
        """The settings of an object that is passed to have these methods called."""
        kind: Any = type(value)
        changed = _state(kind, called).union(changed)
        settings = [(name, item) for name, item in _own_settings(value, called) if item is not None]
        return tuple([(name, self._setting(item, path, changed)) for name, item in settings if name not in changed])

    def _setting(self, value: Any, path: tuple[int, ...], changed: Collection[str] = ()) -> Hashable:
        """A value that a callable object or a partial was given. Unlike a closure's, its floats are not data."""
        if self._in_full or callable(value) or _is_flag(value) or type(value) in _EXACT_TYPES:
            return self.of(value, path, changed)
        if type(value) is float:
            return repr(value)
        if isinstance(value, tuple) and len(value) <= MAX_OPTION_TUPLE_LENGTH:
            return tuple([self._setting(member, path, changed) for member in value])
        if hasattr(value, "flat") and getattr(value, "shape", None) == ():  # a NumPy scalar
            return _KERNELS.of(value)
        # An object of options is read one level deep, because any other object may lead to a whole program's state.
        options = [(name, item) for name, item in _own_settings(value, None) if name not in changed]
        kept = [(name, self._setting(item, path)) for name, item in options if item is not None and _is_immutable(item)]
        return self.of(value, path, changed), *kept

    def _settings(self, value: Any) -> list[tuple[str, Any]]:
        """The attributes of an object that say what it is, as against those that say what it has done."""
        kind: Any = type(value)
        if hasattr(kind, "__dataclass_fields__"):
            fields = [(name, getattr(value, name, None)) for name in value.__dataclass_fields__]
            if self._in_full or value.__dataclass_params__.frozen:
                return fields
            return [(name, field) for name, field in fields if type(field) is not int]  # An integer may be a counter.
        if not self._in_full:
            return []
        # A kernel is summarised once, so a public attribute counts even if a method may assign it.
        state = _state(kind, None)
        return [(name, item) for name, item in _own_settings(value, ()) if name[:1] != "_" or name not in state]


def _decorator_options(wrapper: Any) -> Any:
    if hasattr(type(wrapper), "decorator_options"):  # a tunable
        return wrapper.decorator_options()
    attributes = getattr(wrapper, "__dict__", {})
    options = {name: attributes.get(name) for name in _DECORATOR_OPTIONS}
    # An autotuner that generates configs keeps the author's apart.
    options["configs"] = attributes.get("user_configs", attributes.get("configs"))
    return {name: option for name, option in options.items() if option is not None}


_KERNELS = _Summariser(in_full=True)
kernel_summary = _KERNELS.of
function_summary = _Summariser(in_full=False).of


def is_function(value: Any) -> bool:
    """Whether an argument says what to compute: a function, a class or any other callable."""
    return callable(value.value if type(value).__name__ == "constexpr" else value)


def function_label(function: Any) -> str:
    """A function as the value of a key field: its name and a hash of its summary, as in ``causal#1f2e3d4c``."""
    names = (getattr(layer, "__name__", None) for layer in layers(function))
    name = next((name for name in names if isinstance(name, str)), type(function).__name__)
    return f"{name.strip('<>')}#{short_hash(function_summary(function))}"


def name_in_label(text: str) -> str | None:
    """``causal`` for ``causal#1f2e3d4c``. None if the text is not a function's label."""
    label = _LABEL.fullmatch(text)
    return None if label is None else label[1]
