"""Triton's autotuned kernels, and overridden launches, as calls whose config tunefleet can choose."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from tunefleet.backends import hooks
from tunefleet.model import Config, Target

_OPTIONS = [name for name in inspect.signature(triton.Config).parameters if name not in ("kwargs", "pre_hook")]
_PLAIN = frozenset([int, bool, str, float, type(None)])
_SHORTCUTS = 4096  # for each kernel
_LAUNCH_DEFAULTS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}


def _function_of(kernel: Any) -> Any:
    while not inspect.isfunction(kernel):
        kernel = kernel.fn
    return kernel


class _TritonCall(hooks.KernelCall):
    def __init__(
        self, owner: Any, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self.owner, self._launch, self.args, self.kwargs = owner, launch, args, kwargs

    @property
    def function(self) -> Any:
        return _function_of(self.owner)

    def arguments(self) -> dict[str, Any]:
        given = {**dict(zip(self.owner.arg_names, self.args, strict=False)), **self.kwargs}
        # A TMA descriptor counts as the tensor that it describes.
        return {n: v.base if hasattr(v := given[n], "block_shape") else v for n in self.owner.arg_names if n in given}

    def untuned(self) -> Any:
        return self._launch(self.owner, *self.args, **self.kwargs)


# Triton-Ascend's subclass keeps its key as a dict from axis to argument, and rebuilds `configs` from `user_configs`.


def _key_names(owner: Any) -> Iterable[str]:
    return owner.keys.values() if type(owner.keys) is dict else owner.keys


def _own_configs(owner: Any) -> list[Any]:
    return vars(owner).get("user_configs", owner.configs)


def _key_values(owner: Any, args: tuple[Any, ...], given: Mapping[str, Any]) -> Hashable:
    if args:
        given = {**dict(zip(owner.arg_names, args, strict=False)), **given}
    values: tuple[Any, ...] = tuple(map(given.get, _key_names(owner)))
    if _PLAIN.issuperset(map(type, values)):
        return values
    return tuple([value.shape if hasattr(value, "stride") else value for value in values])


class AutotunerCall(_TritonCall):
    @property
    def code(self) -> tuple[Any, ...]:
        pre_hooks = dict.fromkeys(config.pre_hook for config in _own_configs(self.owner))
        return (self.owner, tuple(_key_names(self.owner)), *pre_hooks)

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        arguments = self.arguments()
        fields = {name: arguments[name] for name in _key_names(self.owner) if name in arguments}
        return arguments, {name: str(tuple(v.shape)) if hasattr(v, "stride") else v for name, v in fields.items()}

    def key_values(self) -> Hashable:
        return _key_values(self.owner, self.args, self.kwargs)

    def _live(self, config: Config) -> Any:
        """The library's own object, which may hold a hook. A config that it lacks gets the hook of its first."""
        own = (live for live in _own_configs(self.owner) if Config(live.all_kwargs()) == config)
        options = {name: config[name] for name in _OPTIONS if name in config}
        kwargs = {name: value for name, value in config.items() if name not in options}
        return next(own, None) or triton.Config(kwargs, pre_hook=_own_configs(self.owner)[0].pre_hook, **options)

    def _with_configs(self, configs: list[Any]) -> Any:
        tuner = copy.copy(self.owner)
        vars(tuner).update(configs=configs, cache={}, _tunefleet_copy=True, _tunefleet_served=(None, {}))
        if "user_configs" in vars(tuner):
            vars(tuner).update(user_configs=configs, gen_configs=[], auto_gen_config=False)
        return tuner

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        tuner = self._with_configs([*_own_configs(self.owner), *map(self._live, more)])
        tuner.nargs = dict(zip(tuner.arg_names, self.args, strict=False))
        return [Config(config.all_kwargs()) for config in tuner.prune_configs(dict(self.kwargs))]

    def _pinned(self, config: Config) -> tuple[Any, Any]:
        """A copy of the autotuner that has one config left, and that config. It still runs what its subclass adds."""
        pinned = vars(self.owner).setdefault("_tunefleet_pinned", {})
        if config.text not in pinned:
            tuner = self._with_configs([live := self._live(config)])
            tuner.prune_configs, tuner.best_config = lambda kwargs: [live], live
            if live.pre_hook is None:
                tuner._tunefleet_pin = (tuner.configs, live.all_kwargs())
            pinned[config.text] = tuner, live
        found: tuple[Any, Any] = pinned[config.text]
        return found

    def run(self, config: Config) -> Any:
        tuner, live = self._pinned(config)
        self.owner.best_config = live
        if live.pre_hook is not None:
            tuner = copy.copy(tuner)  # It keeps the arguments for the hook on itself, and threads share it.
        result = self._launch(tuner, *self.args, **self.kwargs)
        if (ran := vars(tuner)["best_config"]) is not live and ran.all_kwargs() != live.all_kwargs():
            vars(self.owner).pop("_tunefleet_served", None)
            raise RuntimeError(f"{type(tuner).__name__} was given {config} alone, and ran a config of its own choice")
        return result

    def remember(self, server: Any, token: Hashable, config: Config) -> None:
        (tuner, live), state = self._pinned(config), vars(self.owner)
        if state.get("_tunefleet_served", [None])[0] is not server:
            state["_tunefleet_served"] = (server, {})
        if live.pre_hook is None and len(shortcuts := state["_tunefleet_served"][1]) < _SHORTCUTS:
            shortcuts[token] = tuner

    def steers_others(self) -> bool:
        return "_tunefleet_read" in vars(self.owner)


class LaunchCall(_TritonCall):
    """A kernel with no autotuner. It has a space only through an override."""

    @property
    def code(self) -> tuple[Any, ...]:
        return (self.owner,)

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        return self.arguments(), None

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        return list(more)

    def own_choice(self, names: Iterable[str]) -> Config | None:
        parameters = inspect.signature(self.function).parameters.values()
        defaults = {
            parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
        }
        given = {**_LAUNCH_DEFAULTS, **defaults, **self.kwargs, **self.arguments()}
        return Config({name: given[name] for name in names}) if all(name in given for name in names) else None

    def run(self, config: Config) -> Any:
        positional = self.owner.arg_names[: len(self.args)]
        args = [config.get(name, value) for name, value in zip(positional, self.args, strict=True)]
        return self._launch(
            self.owner, *args, **{**self.kwargs, **{n: v for n, v in config.items() if n not in positional}}
        )


def _route_autotuner(kind: type) -> None:
    launch = vars(kind).get("run")
    if launch is None:
        return

    @functools.wraps(launch)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = vars(self)
        pin = state.get("_tunefleet_pin")
        if kind is Autotuner and pin is not None and self.configs is pin[0]:
            # All that Triton would do with one config and no hook. Skipping it pays for the lookup in the table.
            return self.fn.run(*args, **kwargs, **pin[1])
        server, shortcuts = state.get("_tunefleet_served", (None, None))
        if shortcuts and server is hooks.server and hooks.intercept is None:
            # An operation of small kernels is bound by the host, so a repeated call takes the shortest way.
            try:
                tuner = shortcuts[_key_values(self, args, kwargs), server.marks(args, kwargs, False)]
            except (KeyError, TypeError):
                pass
            else:
                state["best_config"] = tuner.best_config
                if kind is Autotuner:
                    return tuner.fn.run(*args, **kwargs, **tuner._tunefleet_pin[1])
                return launch(tuner, *args, **kwargs)
        has_choice = len(_own_configs(self)) > 1 or "_tunefleet_override" in state
        if not has_choice or "_tunefleet_copy" in state or kwargs.get("warmup"):
            return launch(self, *args, **kwargs)
        # Only the outermost `run` routes the call. Its own call to super().run comes back through here.
        if type(self) is not kind and next(base for base in type(self).__mro__ if "run" in vars(base)) is not kind:
            return launch(self, *args, **kwargs)
        return hooks.route(AutotunerCall(self, launch, args, kwargs), state.get("_tunefleet_override"))

    kind.run = run  # type: ignore[attr-defined]


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


@functools.cache
def install() -> None:
    hooks.check_version("Triton", triton.__version__, ("3.6", "3.7", "3.8", "3.9"))
    for kind in _with_subclasses(Autotuner):
        _route_autotuner(kind)
    Autotuner.__init_subclass__ = classmethod(_route_autotuner)
    if hooks.observer is not None:
        Autotuner.best_config = property(_read_best_config, lambda self, config: vars(self).update(best_config=config))


def _read_best_config(self: Any) -> Any:
    if "best_config" not in vars(self):
        raise AttributeError("best_config")
    vars(self)["_tunefleet_read"] = True
    return vars(self)["best_config"]


def override(kernel: Any, wrap: Callable[[hooks.KernelCall], hooks.KernelCall]) -> bool:
    """False if this is not a Triton kernel."""
    if not isinstance(kernel, triton.runtime.KernelInterface):
        return False
    while not isinstance(kernel, Autotuner) and not inspect.isfunction(kernel.fn):
        kernel = kernel.fn
    kernel._tunefleet_override, kernel._tunefleet_served = wrap, (None, {})
    if not isinstance(kernel, Autotuner):

        def run(*args: Any, **kwargs: Any) -> Any:
            call = LaunchCall(kernel, type(kernel).run, args, kwargs)
            return call.untuned() if kwargs.get("warmup") else hooks.route(call, wrap)

        kernel.run = run
    return True
