"""TileLang's autotuned kernels, in factory and eager style, as calls whose config tunefleet can choose."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tilelang
from tilelang.autotuner.tuner import AutoTuneImpl

from tunefleet.backends import hooks
from tunefleet.model import Config, Target, canonical

_call = AutoTuneImpl.__call__
_RETURN_KERNEL = "__return_kernel"


class AutotuneCall(hooks.KernelCall):
    def __init__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._wants_kernel = kwargs.pop(_RETURN_KERNEL, False)
        self.owner, self.args, self.kwargs = owner, args, kwargs

    @property
    def function(self) -> Any:
        return self.owner.jit_impl.func.orig_func

    @property
    def code(self) -> tuple[Any, ...]:
        return (self.owner,)

    def arguments(self) -> dict[str, Any]:
        bound = self.owner.jit_impl.signature.bind_partial(*self.args, **self.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def _tuned_names(self) -> set[str]:
        state = vars(self.owner)
        if "_tunefleet_names" not in state:
            state["_tunefleet_names"] = {name for config in self.space(None) for name in config}
        return set(state["_tunefleet_names"])

    def is_pinned(self) -> bool:
        """TileLang tunes nothing if the caller passes any of the tuned parameters."""
        positional = list(self.owner.jit_impl.signature.parameters)[: len(self.args)]
        return bool(self._tuned_names() & {*positional, *self.kwargs})

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        left_out = self._tuned_names() | set(self.owner.do_not_specialize or ())
        return {name: value for name, value in self.arguments().items() if name not in left_out}, None

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        configs = self.owner.configs
        return [*map(Config, configs(*self.args, **self.kwargs) if callable(configs) else configs), *more]

    def _is_factory(self) -> bool:
        return bool(self.owner.jit_impl.mode == "lazy" or not self.owner.jit_impl.func.tensor_args)

    def run(self, config: Config) -> Any:
        jit, parameters = self.owner.jit_impl, dict(config)
        if pass_configs := parameters.pop("pass_configs", None):
            variants = vars(self.owner).setdefault("_tunefleet_variants", {})
            if canonical(pass_configs) not in variants:
                merged = {**(jit.pass_configs or {}), **pass_configs}
                variants[canonical(pass_configs)] = dataclasses.replace(jit, pass_configs=merged)
            jit = variants[canonical(pass_configs)]
        compile_only = self._wants_kernel and not self._is_factory()
        return (jit.compile if compile_only else jit)(*self.args, **self.kwargs, **parameters)

    def untuned(self) -> Any:
        return _call(self.owner, *self.args, **self.kwargs, **({_RETURN_KERNEL: True} if self._wants_kernel else {}))

    def steers_others(self) -> bool:
        return self._is_factory() or self._wants_kernel  # The kernel is launched after the call has returned.

    def reference(self) -> hooks.OwnReference | None:
        owner = self.owner
        if owner.ref_prog is None:
            return None

        def run() -> Any:
            if self.steers_others():
                return owner.ref_prog
            return owner.ref_prog(
                *(value for name, value in self.arguments().items() if name in owner.jit_impl.func.tensor_args)
            )

        # Where the kernel's author has left TileLang's defaults, ours apply: they are aware of scale.
        chosen = (owner.rtol, owner.atol) != (AutoTuneImpl.rtol, AutoTuneImpl.atol)
        return hooks.OwnReference(owner.ref_prog, run, *((owner.rtol, owner.atol) if chosen else (None, None)))


def _routed(self: Any, *args: Any, **kwargs: Any) -> Any:
    call = AutotuneCall(self, args, kwargs)
    return call.untuned() if call.is_pinned() else hooks.route(call, vars(self).get("_tunefleet_override"))


@functools.cache
def install() -> None:
    hooks.check_version("TileLang", tilelang.__version__, ("0.1.15", "0.1.16"))
    AutoTuneImpl.__call__ = _routed


def override(kernel: Any, wrap: Callable[[hooks.KernelCall], hooks.KernelCall]) -> bool:
    """False if this is not an autotuned TileLang kernel."""
    if isinstance(kernel, AutoTuneImpl):
        kernel._tunefleet_override = wrap
    return isinstance(kernel, AutoTuneImpl)
