"""Launches an autotuned kernel from code that ``torch.compile`` has generated. ``inductor`` writes that code.

The config is chosen at each launch, as it is without ``torch.compile``. So one graph serves every shape and table.
Inductor's caches and recordings name ``launch`` and ``traced_grid``, so their names and arguments must not change.
"""

from __future__ import annotations

import functools
import importlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tunefleet.backends import interception
from tunefleet.backends.attachment import ATTRIBUTE, Attachment, attachment_of
from tunefleet.backends.triton.calls import AutotunerCall
from tunefleet.errors import Unavailable
from tunefleet.model import Config, canonical
from tunefleet.naming.kernels import suffixed_name
from tunefleet.naming.summaries import layers

traced: dict[str, Any] = {}  # the autotuners that this process has traced, by `identity_of`


def identity_of(autotuner: Any) -> str:
    """Its name, with hashes of its configs and of its source. It is the same in every process."""
    jitted = next(layer for layer in layers(autotuner) if isinstance(layer, JITFunction))
    return f"{suffixed_name(autotuner, autotuner.base_fn)} {jitted.cache_key}"


def _autotuner(identity: str) -> Any:
    """The kernel of a graph that was compiled ahead of time, and so not traced here, is found in its module."""
    if identity not in traced:
        module = importlib.import_module(identity.partition(":")[0])
        kernels = [value for value in vars(module).values() if isinstance(value, triton.runtime.KernelInterface)]
        autotuners = (layer for kernel in kernels for layer in layers(kernel) if isinstance(layer, Autotuner))
        traced.update({identity_of(each): each for each in autotuners})
    if identity not in traced:
        name = identity.partition("@")[0]
        raise Unavailable(f"a graph was compiled with a version of {name} that is not loaded: compile it again")
    return traced[identity]


class _Site:
    """Holds one launch of a generated program: its kernel, and its grid for each config as a function of the sizes."""

    def __init__(self, text: str) -> None:
        described = json.loads(text)
        self.text = text
        self.kernel: str = described["kernel"]
        self.positional: list[str] = described["positional"]  # the arguments that were not passed by keyword
        self.mutated: list[str] = described["mutated"]
        self._grid_depends_on: list[str] = described["grid_depends_on"]  # parameters of the config
        # The grids are expressions that Inductor has printed, as it would have into the same program.
        parameters = ", ".join(described["sizes"])
        self._grids = {config: f"lambda {parameters}: {grid}" for config, grid in described["grids"].items()}

    def grid_name(self, values: Mapping[str, Any]) -> str | None:
        """None for a config whose grid was not traced."""
        name = name_of_grid(values, self._grid_depends_on)
        return name if name in self._grids else None

    @functools.cached_property
    def grids(self) -> dict[str, Callable[..., Any]]:
        import torch

        return {config: eval(code, {"math": math, "torch": torch}) for config, code in self._grids.items()}


_site = functools.cache(_Site)


def name_of_grid(values: Mapping[str, Any], depends_on: Sequence[str]) -> str:
    return canonical({name: values[name] for name in depends_on if name in values})


def traced_grid(site: str, sizes: Sequence[int], values: Mapping[str, Any]) -> Any:
    name = _site(site).grid_name(values)
    if name is None:
        raise ValueError("torch.compile has traced no grid for this config")
    return _site(site).grids[name](*sizes)


class _CompiledCall(AutotunerCall):
    """A launch whose grid is known only for the configs that were traced."""

    site: _Site

    def run(self, config: Config) -> Any:
        if interception.observer is None and self.site.grid_name(config) is None:
            interception.cannot_serve(f"{self.kernel} can't run {config} under torch.compile, which has no grid for it")
            return self.untuned()
        return super().run(config)

    def untuned(self) -> Any:
        """As Inductor would, benchmarks the traced configs once for all shapes, and puts back what they overwrite."""
        own, copies = self.owner, attachment_of(self.owner).copies
        if self.site.text not in copies:
            configs = [each for each in self._prune(()) if self.site.grid_name(each.all_kwargs()) is not None]
            tuner = Autotuner(
                own.fn,
                own.arg_names,
                configs,
                key=[],
                reset_to_zero=own.reset_to_zero,
                restore_value=self.site.mutated,
                do_bench=own._do_bench,
            )
            vars(tuner)[ATTRIBUTE] = Attachment(is_copy=True)
            copies[self.site.text] = tuner
        return copies[self.site.text].run(*self.args, **self.kwargs)

    def runner(self, config: Config) -> Callable[[Any], Any]:
        return lambda call: call.run(config)


def dtype(name: str) -> Any:
    return triton.language.dtype(name)


def launch(site: str, sizes: Sequence[int], arguments: dict[str, Any]) -> None:
    """``site`` is JSON, and ``sizes`` are the values of the symbols that it lists."""
    described = _site(site)
    autotuner = _autotuner(described.kernel)
    args = tuple(map(arguments.pop, described.positional))  # A pruner gets these apart from the keyword arguments.
    kwargs = dict(arguments, grid=functools.partial(traced_grid, site, sizes), warmup=False)
    call = _CompiledCall(autotuner, args, kwargs, launch=type(autotuner).run)
    call.site = described
    interception.route(call, attachment_of(autotuner).override)
