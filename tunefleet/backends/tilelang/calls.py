"""TileLang's autotuned kernels as calls whose config tunefleet can choose.

They come in two styles. A factory takes sizes and returns a compiled kernel, which the caller then launches. An eager
kernel takes tensors and launches at once.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tilelang
from tilelang.autotuner.tuner import AutoTuneImpl, _normalize_value

from tunefleet.backends import interception
from tunefleet.backends.attachment import attachment_of
from tunefleet.backends.kernel_call import KernelCall, OwnReference, Wrap
from tunefleet.model import Config, Target, canonical

_TESTED_VERSIONS = ("0.1.15", "0.1.16")
_RETURN_KERNEL = "__return_kernel"  # the keyword by which TileLang's `.compile(...)` asks for a kernel and no launch
_stock_call = AutoTuneImpl.__call__


class AutotuneCall(KernelCall):
    """Holds the arguments of one call of a ``@tilelang.autotune`` kernel."""

    def __init__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._wants_kernel = kwargs.pop(_RETURN_KERNEL, False)
        self.owner = owner
        self.args = args
        self.kwargs = kwargs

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

    def _tuned_names(self) -> frozenset[str]:
        attachment = attachment_of(self.owner)
        if attachment.tuned_names is None:
            attachment.tuned_names = frozenset(name for config in self.space(None) for name in config)
        return attachment.tuned_names

    def caller_chose_config(self) -> bool:
        """TileLang tunes nothing if the caller passes any of the tuned parameters."""
        positional = list(self.owner.jit_impl.signature.parameters)[: len(self.args)]
        return not self._tuned_names().isdisjoint([*positional, *self.kwargs])

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        left_out = self._tuned_names() | set(self.owner.do_not_specialize or ())
        return {name: value for name, value in self.arguments().items() if name not in left_out}, None

    def _arguments_for_configs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """TileLang gives a ``configs`` function its own cache key, in which a tensor is a tuple that describes it."""
        args, kwargs = self.args, self.kwargs
        if left_out := self.owner.do_not_specialize:
            args = ()
            kwargs = {name: value for name, value in self.arguments().items() if name not in left_out}
        return _normalize_value(args, sort_dict_items=True), dict(_normalize_value(kwargs, sort_dict_items=True))

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        configs = self.owner.configs
        if callable(configs):
            args, kwargs = self._arguments_for_configs()
            configs = configs(*args, **kwargs)
        return [*map(Config, configs), *more]

    def _is_factory(self) -> bool:
        return bool(self.owner.jit_impl.mode == "lazy" or not self.owner.jit_impl.func.tensor_args)

    def _jit_with(self, pass_configs: Mapping[str, Any]) -> Any:
        """A copy of the kernel's ``@tilelang.jit`` that also has these compiler options."""
        jit = self.owner.jit_impl
        copies = attachment_of(self.owner).copies
        text = canonical(pass_configs)
        if text not in copies:
            copies[text] = dataclasses.replace(jit, pass_configs={**(jit.pass_configs or {}), **pass_configs})
        return copies[text]

    def run(self, config: Config) -> Any:
        parameters = dict(config)
        pass_configs = parameters.pop("pass_configs", None)
        jit = self._jit_with(pass_configs) if pass_configs else self.owner.jit_impl
        if self._wants_kernel and not self._is_factory():
            return jit.compile(*self.args, **self.kwargs, **parameters)
        return jit(*self.args, **self.kwargs, **parameters)

    def untuned(self) -> Any:
        kwargs = {**self.kwargs, _RETURN_KERNEL: True} if self._wants_kernel else self.kwargs
        return _stock_call(self.owner, *self.args, **kwargs)

    @property
    def entry(self) -> str:
        return "compile" if self._wants_kernel else "__call__"

    def can_stop_at_launch(self, config: Config) -> bool:
        return True

    @property
    def returns_kernel(self) -> bool:
        return self._is_factory() or self._wants_kernel

    def watching_launches(self, kernel: Any, launch: Callable[..., Any]) -> Any:
        watched = copy.copy(kernel)
        watched.torch_function = functools.partial(launch, kernel.torch_function)
        return watched

    def affects_other_code(self) -> bool:
        return self.returns_kernel  # The launch then comes after this call has returned.

    def reference(self) -> OwnReference | None:
        owner = self.owner
        if owner.ref_prog is None:
            return None

        def run() -> Any:
            if self.returns_kernel:
                return owner.ref_prog
            tensor_names = owner.jit_impl.func.tensor_args
            return owner.ref_prog(*(value for name, value in self.arguments().items() if name in tensor_names))

        # TileLang's default tolerances ignore the scale of the values, so ours apply unless the author chose others.
        if (owner.rtol, owner.atol) == (AutoTuneImpl.rtol, AutoTuneImpl.atol):
            return OwnReference(owner.ref_prog, run, rtol=None, atol=None)
        return OwnReference(owner.ref_prog, run, rtol=owner.rtol, atol=owner.atol)


def _routed_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    call = AutotuneCall(self, args, kwargs)
    try:
        is_chosen = call.caller_chose_config()
    except Exception:  # Its configs can't be listed. Whoever gets the call meets the same fault, and reports it.
        is_chosen = False
    if is_chosen:
        return call.untuned()
    return interception.route(call, attachment_of(self).override)


@functools.cache
def install() -> None:
    interception.check_version("TileLang", tilelang.__version__, _TESTED_VERSIONS)
    AutoTuneImpl.__call__ = _routed_call


def bare_call(kernel: Any) -> KernelCall | None:
    if not isinstance(kernel, AutoTuneImpl):
        return None
    call, wrap = AutotuneCall(kernel, (), {}), attachment_of(kernel).override
    return call if wrap is None else wrap(call)


def override(kernel: Any, wrap: Wrap) -> bool:
    """False if this is not an autotuned TileLang kernel."""
    if not isinstance(kernel, AutoTuneImpl):
        return False
    attachment_of(kernel).override = wrap
    return True
