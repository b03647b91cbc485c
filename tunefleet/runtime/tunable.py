"""``@tunable``: an ordinary function whose ``config`` argument is chosen for it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from tunefleet import model
from tunefleet.backends import interception
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.caching import cached_property
from tunefleet.errors import BadInput, NoAnswer, suggest
from tunefleet.model import Config, Key, Target
from tunefleet.naming import qualified_name
from tunefleet.naming.kernels import kernel_name
from tunefleet.runtime import tracing
from tunefleet.runtime.hardware import target_of
from tunefleet.runtime.keys import first_device, make_key, marks
from tunefleet.search_spaces.space import Space, as_config, as_space, with_own_values


def _code_mark(function: Any) -> str:
    """Follows the name of a function in a config, so that editing the function makes it another config."""
    from tunefleet.runtime.fingerprint import first_fingerprint

    return f"@{first_fingerprint(function)[-8:]}"


model.code_mark = _code_mark  # `model` is in a lower layer, and can't import the fingerprints itself.


class KeyFunction:
    """A function of the user's that names the key fields it wants as parameters, and perhaps ``target``."""

    def __init__(
        self, role: str, function: Callable[..., Any], *, positional: int = 0, among: str = "a key field"
    ) -> None:
        """Its first ``positional`` parameters are not fields. ``role`` and ``among`` are for error messages."""
        if not callable(function):
            raise BadInput(f"{role} must be a function, not {function!r}")
        self._role = role
        self.function = function
        self._among = among
        parameters = list(inspect.signature(function).parameters.values())[positional:]
        self._wants_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def wants(self, field: str) -> bool:
        return self._wants_all or any(parameter.name == field for parameter in self._named)

    def bind(self, key: Mapping[str, Any], target: Target | None) -> Callable[..., Any]:
        """The function, with the fields that it asks for filled in."""
        known = {"target": target, **key}
        for parameter in self._named:
            if parameter.name not in known and parameter.default is parameter.empty:
                hint = suggest(parameter.name, known)
                raise BadInput(f"{self._role} asks for {parameter.name}, which is not {self._among}. {hint}")
        named = {p.name: known[p.name] for p in self._named if p.name in known}
        return functools.partial(self.function, **({**key, **named} if self._wants_all else named))


class Tunable:
    """A function with a space of configs. Call it without ``config`` to use the best known one.

    It holds what was given to ``@tunable``, and never changes.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        space: Any,
        *,
        key: Callable[..., Mapping[str, Any]] | None,
        where: Callable[..., bool] | None,
        default: Any,
        name: str | None,
        hints: Any = (),
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.given_name = name
        signature = inspect.signature(function)
        if "config" not in signature.parameters:
            shown = name or qualified_name(function)
            raise BadInput(f"{shown} has no config parameter: write def {function.__name__}(..., *, config)")
        self._signature = signature.replace(parameters=[p for n, p in signature.parameters.items() if n != "config"])
        if key is not None and not callable(key):
            raise BadInput(f"key must be a function such as lambda a, b: dict(M=a.shape[0]), not {key!r}")
        self.key = key
        self.default = None if default is None else as_config(default)
        self._space = KeyFunction("space", space) if callable(space) else as_space(space)
        self.hints = KeyFunction("hints", hints) if callable(hints) else as_space(hints)
        self._where = None if where is None else KeyFunction("where", where, positional=1)
        self.has_where = where is not None

    @property
    def name(self) -> str:
        """Its name in stores and tables."""
        return self.given_name or kernel_name(self, self.function)

    @name.setter
    def name(self, name: str) -> None:
        self.given_name = name

    def decorator_options(self) -> tuple[Any, ...]:
        """What tells it from another tunable of the same function."""
        space = self._space.function if isinstance(self._space, KeyFunction) else self._space.digest
        where = None if self._where is None else self._where.function
        return space, self.key, where, None if self.default is None else self.default.text

    def options(self) -> dict[str, Any]:
        """The arguments that would make the same tunable of its function."""
        space, hints = (each.function if isinstance(each, KeyFunction) else each for each in (self._space, self.hints))
        where = None if self._where is None else self._where.function
        return dict(space=space, key=self.key, where=where, default=self.default, name=self.given_name, hints=hints)

    def __call__(self, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        if config is not None:
            return self.function(*args, config=self._pinned(as_config(config)), **kwargs)
        interceptor, server = interception.interceptor, interception.server
        if interceptor is None and server is None:
            return TunableCall(self, args, kwargs).untuned()
        if tracing.is_being_traced():
            return self._call_while_traced(args, kwargs)
        if interceptor is not None:
            return interceptor(TunableCall(self, args, kwargs))
        # Every served call comes this way, so the full call and its key are built only for a token that is new.
        token: Hashable = None
        try:
            if self.key is None:
                token = (self, marks(args, kwargs, True))
            else:
                token = (self, marks(args, kwargs, False), *self.key(*args, **kwargs).items())
            served = server.memo.get(token)
        except Exception:  # The server needs no token, and reports any fault that it meets too.
            token = served = None
        if served is None:
            served = server.answer(token, TunableCall(self, args, kwargs))
        elif served.miss is not None:
            server.misses.count(served.miss)
        return self.function(*args, config=served.config, **kwargs)

    def _call_while_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._must_trace_default():
            return TunableCall(self, args, kwargs).untuned()
        if interception.interceptor is not None:
            return tracing.outside_graph(lambda: self(*args, **kwargs))
        config = tracing.outside_graph(self._served_config, args, kwargs)
        return self.function(*args, config=config, **kwargs)

    @tracing.run_once_while_tracing
    def _must_trace_default(self) -> bool:
        """True where the graph can't be broken to choose a config."""
        if tracing.may_break_graph():
            return False
        advice = "To tune, record or serve it there, wrap it in torch.library.custom_op."
        server = interception.server
        if server is not None and server.default_is_wrong(TunableCall(self, (), {})):
            raise NoAnswer(f"{self.name} can run only its default in an unbroken graph, and that is wrong. {advice}")
        interception.cannot_serve(f"{self.name} can run only its default in an unbroken graph. {advice}")
        return True

    def _served_config(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = TunableCall(self, args, kwargs)
        token = None
        with contextlib.suppress(Exception):  # The server needs no token, and reports any fault that it meets too.
            token = (self, call.key.text, str(first_device(call.key_parts()[0])))
        return interception.server.answer(token, call).config

    def _pinned(self, config: Config) -> Config:
        """Restores the dtypes, functions and tuples of a config from a store, which has names and lists for them."""
        may_be_stored = any(type(value) in (str, list) for value in config.values())
        if not may_be_stored:
            return config
        found = None if isinstance(self._space, KeyFunction) else self._space.find(config)
        if found is not None:
            return found
        if self.default is not None and self.default == config:
            return self.default
        return config if isinstance(self._space, KeyFunction) else with_own_values(self._space, config)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Lets a method be tunable."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """It is pickled by name, as a plain function is."""
        return self.function.__qualname__

    def __repr__(self) -> str:
        return f"<tunable {self.name}>"

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, with defaults filled in and those of a ``**kwargs`` parameter spread out."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                named.update(sorted(value.items()))
            else:
                named[name] = value
        return named

    def space_for(self, key: Key, target: Target | None) -> Space:
        return as_space(self._space.bind(key, target)()) if isinstance(self._space, KeyFunction) else self._space

    def fields_that_shape_space(self, key: Key) -> Key:
        """Those that its space function or ``where`` is given. Keys that agree in them allow the same configs."""
        functions = [each for each in (self._space, self._where) if isinstance(each, KeyFunction)]
        return Key({name: value for name, value in key.items() if any(each.wants(name) for each in functions)})

    def filter_for(self, key: Key, target: Target | None) -> Callable[[Config], Any]:
        return (lambda config: True) if self._where is None else self._where.bind(key, target)


class TunableCall(KernelCall):
    """Holds the arguments of one call of a tunable, and works out their key when it is first needed."""

    fails_before_running = False

    def __init__(self, tunable: Tunable, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.tunable = self.owner = tunable
        self.args = args
        self.kwargs = kwargs
        self._filter: Callable[[Config], Any] | None = None

    @property
    def function(self) -> Any:
        return self.tunable.function

    @property
    def kernel(self) -> str:
        return self.tunable.name

    @property
    def plain_name(self) -> str:
        return self.tunable.given_name or super().plain_name

    @property
    def suffixed_name(self) -> str:
        return self.tunable.given_name or super().suffixed_name

    @property
    def code(self) -> tuple[Any, ...]:
        return self.tunable.function, self.tunable.key

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        arguments = self.tunable.arguments(self.args, self.kwargs)
        if self.tunable.key is None:
            return arguments, None
        fields = self.tunable.key(*self.args, **self.kwargs)
        if fields is None:
            raise BadInput("key must return a dict such as dict(M=a.shape[0]), not None")
        return arguments, fields

    def key_values(self) -> Hashable:
        key = self.tunable.key
        return None if key is None else tuple(key(*self.args, **self.kwargs).items())

    @cached_property
    def key(self) -> Key:
        return make_key(*self.key_parts())

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> Space:
        return self.tunable.space_for(self.key, target)

    def hints(self, target: Target | None) -> Iterable[Config]:
        hints = self.tunable.hints
        return as_space(hints.bind(self.key, target)()) if isinstance(hints, KeyFunction) else hints

    @property
    def has_hints(self) -> bool:
        return isinstance(self.tunable.hints, KeyFunction) or self.tunable.hints.size > 0

    def allows(self, config: Config, target: Target | None) -> bool:
        if self._filter is None:
            self._filter = self.tunable.filter_for(self.key, target)
        return bool(self._filter(config))

    def default(self) -> Config | None:
        return self.tunable.default

    def fallback(self, key: Key, target: Target) -> Config:
        default = self.tunable.default
        if default is None or not self.allows(default, target):
            cause = "it has no default" if default is None else "`where` refuses its default"
            raise NoAnswer(
                f"{self.kernel} has no tuned config for {key} on {target.device}, and {cause}: tune this key"
            )
        return default

    def untuned_config(self) -> Config:
        """The config that it runs with no table."""
        tunable = self.tunable
        if tunable.default is None:
            raise NoAnswer(
                f"{self.kernel} has no config: call tunefleet.use(...), pass config={{...}} or give it a default"
            )
        if not tunable.has_where:
            return tunable.default
        return self.fallback(self.key, target_of(first_device(tunable.arguments(self.args, self.kwargs))))

    def untuned(self) -> Any:
        return self.run(self.untuned_config())

    def run(self, config: Config) -> Any:
        return self.tunable.function(*self.args, config=config, **self.kwargs)


def tunable(
    space: Any,
    *,
    key: Callable[..., Mapping[str, Any]] | None = None,
    where: Callable[..., bool] | None = None,
    default: Any = None,
    name: str | None = None,
    hints: Any = (),
) -> Callable[[Callable[..., Any]], Tunable]:
    """Makes a function with a ``config`` parameter tunable.

    Args:
        space: a ``grid``, a list of dicts or ``triton.Config``s, or a function of key fields that returns one.
        key: takes the function's arguments and returns the sizes that the best config depends on.
        where: takes a config and any key fields, and says whether the config may run.
        default: the config to use where nothing was tuned.
        name: the kernel's name in the store; ``module:qualname`` unless given, with a suffix if others share that.
        hints: configs to try first, given as ``space`` is. Those that it lacks join it. Serving never asks for them.
    """
    if inspect.isfunction(space) and "config" in inspect.signature(space).parameters:
        raise BadInput("@tunable needs a space: write @tunefleet.tunable(space=tunefleet.grid(...))")
    return lambda function: Tunable(function, space, key=key, where=where, default=default, name=name, hints=hints)
