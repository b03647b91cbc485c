"""Launches an autotuned kernel from code that ``torch.compile`` has generated. ``inductor`` writes that code.

The config is chosen at each launch, as it is without ``torch.compile``. So one graph serves every shape and table.
Inductor's caches and recordings name ``launch`` and ``traced_grid``, so their names and arguments must not change.
"""

from __future__ import annotations

import functools
import gc
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from tunefleet.backends import interception
from tunefleet.backends.attachment import ATTRIBUTE, Attachment, attachment_of
from tunefleet.backends.triton.calls import AutotunerCall
from tunefleet.errors import Unavailable
from tunefleet.model import Config, canonical
from tunefleet.naming.kernels import plain_name, suffixed_name

traced: dict[str, Any] = {}  # the autotuners that this process has traced, by `name_of`


def name_of(autotuner: Any) -> str:
    return suffixed_name(autotuner, autotuner.base_fn)


class _Site:
    """Holds one launch of a generated program: its kernel, and its grid for each config as a function of the sizes."""

    def __init__(self, text: str) -> None:
        described = json.loads(text)
        self._kernel = described["kernel"]
        self._mutated = described["mutated"]
        self.tuned_names: list[str] = described["tuned_names"]
        # The grids are expressions that Inductor has printed, as it would have into the same program.
        parameters = ", ".join(described["sizes"])
        self._grids = {config: f"lambda {parameters}: {grid}" for config, grid in described["grids"].items()}
        self._only_grid = next(iter(self._grids)) if len(set(self._grids.values())) == 1 else None

    def grid_name(self, values: Mapping[str, Any]) -> str | None:
        """None for a config whose grid was not traced."""
        name = self._only_grid or canonical({name: values[name] for name in self.tuned_names if name in values})
        return name if name in self._grids else None

    @functools.cached_property
    def grids(self) -> dict[str, Callable[..., Any]]:
        import torch

        return {config: eval(code, {"math": math, "torch": torch}) for config, code in self._grids.items()}

    @functools.cached_property
    def autotuner(self) -> Any:
        """A graph from Inductor's caches may not have been traced in this process, and its configs may be new."""
        if self._kernel in traced:
            return traced[self._kernel]
        own = [each for each in gc.get_objects() if issubclass(type(each), Autotuner) and _is_a_librarys(each)]
        for part in (str, plain_name, lambda name: plain_name(name).partition(":")[2]):
            if found := [each for each in own if part(name_of(each)) == part(self._kernel)]:
                return found[0]
        raise Unavailable(f"a compiled graph launches {self._kernel}, which is not loaded: clear Inductor's cache")

    @functools.cached_property
    def as_inductor_would(self) -> Any:
        """An autotuner that benchmarks the traced configs once for all shapes, and puts back what they overwrite."""
        own = self.autotuner
        configs = [config for config in own.configs if self.grid_name(config.kwargs) is not None]
        pruning = dict(perf_model=own.perf_model, top_k=own.configs_top_k, early_config_prune=own.early_config_prune)
        tuner = Autotuner(
            own.fn,
            own.arg_names,
            configs,
            key=[],
            reset_to_zero=own.reset_to_zero,
            restore_value=self._mutated,
            prune_configs_by=pruning,
            do_bench=own._do_bench,
        )
        vars(tuner)[ATTRIBUTE] = Attachment(is_copy=True)
        return tuner


def _is_a_librarys(autotuner: Any) -> bool:
    attachment = attachment_of(autotuner)
    return not attachment.is_copy and attachment.traced_from is None


_site = functools.cache(_Site)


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
            warnings.warn(f"tunefleet: {self.kernel} can't run {config} under torch.compile", stacklevel=1)
            return self.untuned()
        return super().run(config)

    def untuned(self) -> Any:
        return self.site.as_inductor_would.run(*self.args, **self.kwargs)

    def runner(self, config: Config) -> Callable[[Any], Any]:
        return lambda call: call.run(config)


def dtype(name: str) -> Any:
    return triton.language.dtype(name)


def launch(site: str, sizes: Sequence[int], arguments: dict[str, Any]) -> None:
    """``site`` is JSON, and ``sizes`` are the values of the symbols that it lists."""
    autotuner = _site(site).autotuner
    kwargs = dict(arguments, grid=functools.partial(traced_grid, site, sizes), warmup=False)
    call = _CompiledCall(autotuner, (), kwargs, launch=type(autotuner).run)
    call.site = _site(site)
    interception.route(call, attachment_of(autotuner).override)
