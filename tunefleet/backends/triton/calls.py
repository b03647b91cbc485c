"""Triton's autotuned kernels, and launches that have an override, as calls whose config tunefleet can choose."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from tunefleet.backends import interception
from tunefleet.backends.attachment import ATTRIBUTE, Attachment, Pruned, attachment_of
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.backends.triton import launches, pruning
from tunefleet.caching import MAX_TOKENS, cached_property, make_room
from tunefleet.model import Config, Target
from tunefleet.naming.kernels import kernel_name
from tunefleet.naming.summaries import layers

# What a triton.Config holds beside the kernel's own arguments, such as num_warps.
_OPTIONS = [name for name in inspect.signature(triton.Config).parameters if name not in ("kwargs", "pre_hook")]
_LAUNCH_DEFAULTS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}
_SCALAR_TYPES = frozenset([int, bool, str, float, type(None)])
_MAX_PRUNED = 1024  # kinds of call, for each kernel


def key_names(autotuner: Any) -> Iterable[str]:
    """The arguments in the autotuner's ``key``. Triton-Ascend's subclass keeps them as a dict from axis to name."""
    return autotuner.keys.values() if type(autotuner.keys) is dict else autotuner.keys


def key_values(autotuner: Any, args: tuple[Any, ...], given: Mapping[str, Any]) -> Hashable:
    """The values of the autotuner's key arguments, with each tensor as its shape. Every served call runs this."""
    names = autotuner.arg_names
    values = []
    for name in key_names(autotuner):
        if name in given:
            value = given[name]
        else:
            position = names.index(name) if name in names else len(args)
            value = args[position] if position < len(args) else None
        values.append(value if type(value) in _SCALAR_TYPES or not hasattr(value, "stride") else value.shape)
    return tuple(values)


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

    @property
    def launch_grid(self) -> Any:
        return self.kwargs.get("grid")

    @property
    def entry(self) -> str:
        return "run"

    def can_stop_at_launch(self, config: Config) -> bool:
        return any(isinstance(layer, triton.JITFunction) for layer in layers(self.owner))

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
        pre_hooks = dict.fromkeys(config.pre_hook for config in pruning.unpruned_configs(self.owner))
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
        """As the library lists it, with any hook. A config that it lacks gets the hook of its first."""
        listed = pruning.unpruned_configs(self.owner)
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

    def _prune(self, added: Iterable[Config]) -> list[Any]:
        # The added configs are copied, because the pruner may change them.
        more = [copy.copy(self._triton_config(config)) for config in added]
        for config in more:
            config.kwargs = dict(config.kwargs)
        configs = [*pruning.listed_objects(self.owner), *more]
        if len(configs) == 1:  # Triton runs a lone config without asking the pruner.
            return configs
        tuner = self._copy_with(configs)
        tuner.nargs = dict(zip(tuner.arg_names, self.args, strict=False))
        return pruning.prune(self.owner, tuner, dict(self.kwargs))

    @cached_property
    def _kind(self) -> Hashable:
        """Calls of one kind share the pruner's answer. Triton shares it among all that have one key and dtypes."""
        has_own_key = attachment_of(self.owner).override is not None  # That may have any of the sizes in it.
        parts: list[Any] = [repr(self.key_values())]
        for value in self.arguments().values():
            if hasattr(value, "stride"):
                parts.append((value.dtype, value.shape if has_own_key else None))
            elif isinstance(value, bool | str | None) or (has_own_key and isinstance(value, int)):
                parts.append(value)
        return tuple(parts)

    def _keep(self, configs: list[Any]) -> Pruned:
        kept = attachment_of(self.owner).pruned
        make_room(kept, _MAX_PRUNED)
        # Where the pruner has made several configs equal, the first stands for them, as it does in the space.
        by_text = {Config(config.all_kwargs()).text: config for config in reversed(configs)}
        pruned = kept[self._kind] = Pruned(by_text, copies={})
        return pruned

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        added = attachment_of(self.owner).added = list(more)
        configs = self._prune(added)
        if pruning.has_pruner(self.owner):
            self._keep(configs)
        return [Config(config.all_kwargs()) for config in configs]

    def survives_pruning(self, config: Config) -> bool:
        return not pruning.has_pruner(self.owner) or self._if_listed(config) is not None

    def _if_listed(self, config: Config) -> Any:
        """What the pruner would return for a config, were it in the list. None if it would drop or change it."""
        kept = self._prune([*attachment_of(self.owner).added, config])
        return next((each for each in kept if Config(each.all_kwargs()) == config), None)

    def _pruners_config(self, config: Config, pruned: Pruned) -> Any:
        """If the pruner did not return it for this call, then as it did for another, or would, or as it is listed."""
        for each in (pruned, *attachment_of(self.owner).pruned.values()):
            if config.text in each.configs:
                return each.configs[config.text]
        return self._if_listed(config) or self._triton_config(config)

    def _pinned(self, config: Config) -> tuple[Any, Any]:
        """The copy of the autotuner that has only this config, and the config as a ``triton.Config``."""
        own = attachment_of(self.owner)
        pruned = None
        if pruning.has_pruner(self.owner):
            pruned = own.pruned.get(self._kind) or self._keep(self._prune(own.added))
        copies = own.copies if pruned is None else pruned.copies
        if config.text not in copies:
            chosen = self._triton_config(config) if pruned is None else self._pruners_config(config, pruned)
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
            message = f"{type(tuner).__name__} was given {config} alone, and ran a config of its own choice"
            if interception.observer is not None or interception.server is None or interception.server.strict:
                raise RuntimeError(message)
            warnings.warn(f"tunefleet: {message}", stacklevel=1)  # It has run as it would with no table.
        return result

    def can_stop_at_launch(self, config: Config) -> bool:
        _, chosen = self._pinned(config)
        return chosen.pre_hook is None and super().can_stop_at_launch(config)

    def runner(self, config: Config) -> Callable[[Any], Any]:
        tuner, chosen = self._pinned(config)
        if chosen.pre_hook is not None:
            return super().runner(config)
        attributes, launch, arguments = vars(self.owner), self._launch, chosen.all_kwargs()
        is_stock = type(tuner) is Autotuner
        run_packed = launches.packed_run(tuner.fn) if is_stock else None

        def run(call: AutotunerCall) -> Any:
            attributes["best_config"] = chosen
            if run_packed is not None:
                return run_packed(tuner.fn, call.args, {**call.kwargs, **arguments})
            if is_stock:  # With one config and no hook, this is all that Triton's own method would do.
                return tuner.fn.run(*call.args, **call.kwargs, **arguments)
            return launch(tuner, *call.args, **call.kwargs)

        return run

    def untuned(self) -> Any:
        if pruning.has_pruner(self.owner) and attachment_of(self.owner).listed is None:
            # Triton is about to give the library's configs to a pruner that may change them, and with them the name.
            with contextlib.suppress(Exception):  # A kernel that can't be named must still run.
                pruning.unpruned_configs(self.owner)
                kernel_name(self.owner, self.function)
        return super().untuned()

    def remember(self, server: Any, token: Hashable, *, config: Config | None, miss: str | None) -> None:
        tuner = None if config is None else self._pinned(config)[0]
        attachment = attachment_of(self.owner)
        if attachment.shortcuts_server is not server:
            attachment.shortcuts = {}
            attachment.shortcuts_server = server
        make_room(attachment.shortcuts, MAX_TOKENS)
        attachment.shortcuts[token] = (tuner, miss)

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
