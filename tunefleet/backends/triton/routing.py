"""Patches Triton's autotuner, and each subclass of it, so that their launches go through ``interception.route``."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from tunefleet.backends import interception
from tunefleet.backends.attachment import ATTRIBUTE, attachment_of
from tunefleet.backends.dynamo import hide_from_dynamo
from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.kernel_call import KernelCall, Wrap
from tunefleet.backends.triton import caching_wrappers
from tunefleet.backends.triton.calls import AutotunerCall, LaunchCall, key_values
from tunefleet.backends.triton.pruning import own_configs

_TESTED_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


def _defines_outermost_run(kind: type, autotuner: Any) -> bool:
    """A subclass's ``run`` calls ``super().run``, which is patched too. Only the first of the two routes the call."""
    actual = type(autotuner)
    return actual is kind or next(base for base in actual.__mro__ if "run" in vars(base)) is kind


def _has_one_config(autotuner: Any) -> bool:
    """There is then nothing to serve, but still a kernel to check. One that generates its configs is left to itself."""
    return len(own_configs(autotuner)) == 1 and not vars(autotuner).get("auto_gen_config")


def _patch_run(kind: type) -> None:
    launch = vars(kind).get("run")
    if launch is None:
        return
    is_stock = kind is Autotuner

    # An operation of small kernels is bound by the host's time, so the first two branches avoid every spare call.
    @functools.wraps(launch)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self)
        attachment = attributes.get(ATTRIBUTE) or attachment_of(self)

        if attachment.is_copy:
            if is_stock and self.configs is attachment.pinned_configs:
                # With one config and no hook, this is all that Triton's own method would do.
                return self.fn.run(*args, **kwargs, **attachment.pinned_arguments)
            return launch(self, *args, **kwargs)

        server = attachment.shortcuts_server
        has_shortcuts = attachment.shortcuts and server is interception.server and interception.interceptor is None
        if has_shortcuts and (type(self) is kind or _defines_outermost_run(kind, self)):
            try:
                marks = server.marks(args, kwargs, False, kwargs.get("grid"))
                tuner, miss = attachment.shortcuts[key_values(self, args, kwargs), marks]
            except Exception:  # A call of a new kind, or one that has no token. The server deals with both.
                pass
            else:
                if miss is not None:
                    server.misses.count(miss)
                if tuner is None:
                    return launch(self, *args, **kwargs)
                chosen = attributes["best_config"] = tuner.best_config
                if chosen.pre_hook is not None:  # Triton keeps the hook's arguments on the tuner, which threads share.
                    return launch(copy.copy(tuner), *args, **kwargs)
                if is_stock:
                    return tuner.fn.run(*args, **kwargs, **vars(tuner)[ATTRIBUTE].pinned_arguments)
                return launch(tuner, *args, **kwargs)

        has_choice = len(own_configs(self)) > 1 or attachment.override is not None
        is_routed = has_choice or (interception.interceptor is not None and _has_one_config(self))
        if not is_routed or kwargs.get("warmup") or not _defines_outermost_run(kind, self):
            return launch(self, *args, **kwargs)
        return interception.route(AutotunerCall(self, args, kwargs, launch=launch), attachment.override)

    kind.run = run  # type: ignore[attr-defined]
    if is_stock:  # A launch that Dynamo can't trace comes here, and all the classes' patches share one code object.
        when_imported("torch._dynamo", functools.partial(hide_from_dynamo, run))


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _get_best_config(autotuner: Any) -> Any:
    if "best_config" not in vars(autotuner):
        raise AttributeError("best_config")
    attachment_of(autotuner).best_config_was_read = True
    return vars(autotuner)["best_config"]


def _set_best_config(autotuner: Any, config: Any) -> None:
    vars(autotuner)["best_config"] = config


def _patch_new_wrapper(kind: Any, **options: Any) -> None:
    super(KernelInterface, kind).__init_subclass__(**options)
    caching_wrappers.patch(kind)


@functools.cache
def install() -> None:
    interception.check_version("Triton", triton.__version__, _TESTED_VERSIONS)
    for kind in _with_subclasses(Autotuner):
        _patch_run(kind)
    Autotuner.__init_subclass__ = classmethod(_patch_run)
    for kind in _with_subclasses(KernelInterface):
        caching_wrappers.patch(kind)
    KernelInterface.__init_subclass__ = classmethod(_patch_new_wrapper)
    if interception.observer is not None:
        # Some libraries launch a second kernel with the first one's winner. The tuner must know when one does.
        Autotuner.best_config = property(_get_best_config, _set_best_config)


def bare_call(kernel: Any) -> KernelCall | None:
    if not isinstance(kernel, KernelInterface) or attachment_of(kernel).is_copy:
        return None
    wrap = attachment_of(kernel).override
    if isinstance(kernel, Autotuner):
        call = AutotunerCall(kernel, (), {}, launch=type(kernel).run)
        return call if wrap is None else wrap(call)
    return None if wrap is None else wrap(LaunchCall(kernel, (), {}, launch=type(kernel).run))


def override(kernel: Any, wrap: Wrap) -> bool:
    """False if this is not a Triton kernel."""
    if not isinstance(kernel, KernelInterface):
        return False
    # Go down through wrappers such as `heuristics`, to the autotuner or else to the jitted function.
    while not isinstance(kernel, Autotuner) and not inspect.isfunction(kernel.fn):
        kernel = kernel.fn
    attachment = attachment_of(kernel)
    attachment.override = wrap
    attachment.shortcuts = {}
    if not isinstance(kernel, Autotuner):

        def run(*args: Any, **kwargs: Any) -> Any:
            call = LaunchCall(kernel, args, kwargs, launch=type(kernel).run)
            if kwargs.get("warmup"):
                return call.untuned()
            return interception.route(call, wrap)

        kernel.run = run
    return True
