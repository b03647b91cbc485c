"""Triton's autotuned kernels, and launches that have an override, as calls whose config tunefleet can choose."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import triton

from tunefleet.backends.attachment import ATTRIBUTE, Attachment, attachment_of
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.model import Config, Target

# What a triton.Config holds beside the kernel's own arguments, such as num_warps.
_OPTIONS = [name for name in inspect.signature(triton.Config).parameters if name not in ("kwargs", "pre_hook")]
_LAUNCH_DEFAULTS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}
_SCALAR_TYPES = frozenset([int, bool, str, float, type(None)])
_MAX_SHORTCUTS = 4096  # for each kernel


def key_names(autotuner: Any) -> Iterable[str]:
    """The arguments in the autotuner's ``key``. Triton-Ascend's subclass keeps them as a dict from axis to name."""
    return autotuner.keys.values() if type(autotuner.keys) is dict else autotuner.keys


def own_configs(autotuner: Any) -> list[Any]:
    """The configs that the library listed. Triton-Ascend's subclass keeps them apart from those it generates."""
    return vars(autotuner).get("user_configs", autotuner.configs)


def key_values(autotuner: Any, args: tuple[Any, ...], given: Mapping[str, Any]) -> Hashable:
    """The values of the autotuner's key arguments, with each tensor as its shape. Every served call runs this."""
    if args:
        given = {**dict(zip(autotuner.arg_names, args, strict=False)), **given}
    values: tuple[Any, ...] = tuple(map(given.get, key_names(autotuner)))
    if _SCALAR_TYPES.issuperset(map(type, values)):
        return values
    return tuple([value.shape if hasattr(value, "stride") else value for value in values])


class _TritonCall(KernelCall):
    """Holds a launch's arguments, and the library's own ``run`` method, which takes the kernel as its first."""

    def __init__(
        self, owner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, launch: Callable[..., Any]
    ) -> None:
        self.owner = owner
        self.args = args
        self.kwargs = kwargs
        self._launch = launch

    @property
    def function(self) -> Any:
        inner = self.owner
        while not inspect.isfunction(inner):
            inner = inner.fn
        return inner

    def arguments(self) -> dict[str, Any]:
        """The kernel's arguments by name, in its own order. A TMA descriptor counts as the tensor that it describes."""
        given = {**dict(zip(self.owner.arg_names, self.args, strict=False)), **self.kwargs}
        named = {name: given[name] for name in self.owner.arg_names if name in given}
        return {name: value.base if hasattr(value, "block_shape") else value for name, value in named.items()}

    def untuned(self) -> Any:
        return self._launch(self.owner, *self.args, **self.kwargs)


class AutotunerCall(_TritonCall):
    """A launch through ``@triton.autotune``, or through a subclass of its autotuner.

    A config is run by a copy of the autotuner that has only that config. Such a copy never benchmarks, and it still
    runs the config's hook and whatever a subclass adds.
    """

    @property
    def code(self) -> tuple[Any, ...]:
        pre_hooks = dict.fromkeys(config.pre_hook for config in own_configs(self.owner))
        return (self.owner, tuple(key_names(self.owner)), *pre_hooks)

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        arguments = self.arguments()
        fields = {}
        for name in key_names(self.owner):
            if name in arguments:
                value = arguments[name]
                fields[name] = str(tuple(value.shape)) if hasattr(value, "stride") else value
        return arguments, fields

    def key_values(self) -> Hashable:
        return key_values(self.owner, self.args, self.kwargs)

    def _triton_config(self, config: Config) -> Any:
        """The library's own object, which may hold a hook. A config that it lacks gets the hook of its first."""
        listed = own_configs(self.owner)
        for candidate in listed:
            if Config(candidate.all_kwargs()) == config:
                return candidate
        options = {name: config[name] for name in _OPTIONS if name in config}
        kwargs = {name: value for name, value in config.items() if name not in options}
        return triton.Config(kwargs, pre_hook=listed[0].pre_hook, **options)

    def _copy_with(self, configs: list[Any]) -> Any:
        """A copy of the autotuner that has these configs and an empty cache."""
        tuner = copy.copy(self.owner)
        attributes = vars(tuner)
        attributes.update(configs=configs, cache={})
        attributes[ATTRIBUTE] = Attachment(is_copy=True)
        if "user_configs" in attributes:  # Triton-Ascend's subclass would add configs of its own.
            attributes.update(user_configs=configs, gen_configs=[], auto_gen_config=False)
        return tuner

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        tuner = self._copy_with([*own_configs(self.owner), *map(self._triton_config, more)])
        tuner.nargs = dict(zip(tuner.arg_names, self.args, strict=False))
        return [Config(config.all_kwargs()) for config in tuner.prune_configs(dict(self.kwargs))]

    def _pinned(self, config: Config) -> tuple[Any, Any]:
        """The copy of the autotuner that has only this config, and the config as a ``triton.Config``."""
        copies = attachment_of(self.owner).copies
        if config.text not in copies:
            chosen = self._triton_config(config)
            tuner = self._copy_with([chosen])
            tuner.prune_configs = lambda kwargs: [chosen]
            tuner.best_config = chosen
            if chosen.pre_hook is None:
                attachment = attachment_of(tuner)
                attachment.pinned_configs = tuner.configs
                attachment.pinned_arguments = chosen.all_kwargs()
            copies[config.text] = (tuner, chosen)
        found: tuple[Any, Any] = copies[config.text]
        return found

    def run(self, config: Config) -> Any:
        tuner, chosen = self._pinned(config)
        self.owner.best_config = chosen
        if chosen.pre_hook is not None:
            tuner = copy.copy(tuner)  # Triton keeps the hook's arguments on the autotuner, which threads share.
        result = self._launch(tuner, *self.args, **self.kwargs)
        ran = vars(tuner)["best_config"]
        if ran is not chosen and ran.all_kwargs() != chosen.all_kwargs():
            attachment_of(self.owner).shortcuts = {}
            raise RuntimeError(f"{type(tuner).__name__} was given {config} alone, and ran a config of its own choice")
        return result

    def remember(self, server: Any, token: Hashable, config: Config) -> None:
        tuner, chosen = self._pinned(config)
        attachment = attachment_of(self.owner)
        if attachment.shortcuts_server is not server:
            attachment.shortcuts = {}
            attachment.shortcuts_server = server
        if chosen.pre_hook is None and len(attachment.shortcuts) < _MAX_SHORTCUTS:
            attachment.shortcuts[token] = tuner

    def affects_other_code(self) -> bool:
        return attachment_of(self.owner).best_config_was_read


class LaunchCall(_TritonCall):
    """A launch of a kernel that has no autotuner. It has a space only through ``tunefleet.override``."""

    @property
    def code(self) -> tuple[Any, ...]:
        return (self.owner,)

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        return self.arguments(), None

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        return list(more)

    def own_choice(self, names: Iterable[str]) -> Config | None:
        parameters = inspect.signature(self.function).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        given = {**_LAUNCH_DEFAULTS, **defaults, **self.kwargs, **self.arguments()}
        if not all(name in given for name in names):
            return None
        return Config({name: given[name] for name in names})

    def run(self, config: Config) -> Any:
        positional = self.owner.arg_names[: len(self.args)]
        args = [config.get(name, value) for name, value in zip(positional, self.args, strict=True)]
        by_keyword = {name: value for name, value in config.items() if name not in positional}
        return self._launch(self.owner, *args, **{**self.kwargs, **by_keyword})
