"""Takes Triton's kernels apart for a recording, and makes working kernels of the parts on any supported version."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import triton
from triton.runtime import jit
from triton.runtime.autotuner import Autotuner

from tunefleet.backends.triton import pruning

KINDS = (jit.KernelInterface, getattr(jit, "JITCallable", jit.JITFunction))

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
# What an autotuner gains as it runs.
_RUN_STATE = ("best_config", "bench_time", "configs_timings", "do_bench", "nargs", "restore_copies")


def _own_attributes(kernel: Any) -> dict[str, Any]:
    """An override has put a ``run`` among them."""
    return {name: value for name, value in vars(kernel).items() if name != "run" and not name.startswith("_tunefleet")}


def take_apart(kernel: Any) -> tuple[str, dict[str, Any]]:
    kind = type(kernel)
    if isinstance(kernel, Autotuner):
        return "autotuner", _autotuner_parts(kernel)
    if kind.__name__ == "InterpretedFunction":
        return "jit", dict(function=kernel.fn, **{name: kernel.kwargs.get(name) for name in _JIT_OPTIONS})
    if isinstance(kernel, jit.JITFunction):
        subclass = {} if kind is jit.JITFunction else {"cls": kind}
        return "jit", dict(function=kernel.fn, **{name: getattr(kernel, name) for name in _JIT_OPTIONS}, **subclass)
    if not isinstance(kernel, jit.KernelInterface):  # such as a `constexpr_function`
        return "callable", dict(cls=kind, function=kernel.fn)
    return "wrapper", dict(cls=kind, attributes=_own_attributes(kernel))


def _autotuner_parts(autotuner: Any) -> dict[str, Any]:
    """Its own hooks and its timer serve only Triton's benchmarks, so they are left out."""
    parts = dict(
        cls=type(autotuner),
        fn=autotuner.fn,
        arg_names=autotuner.arg_names,
        configs=pruning.unpruned_configs(autotuner),
        key=autotuner.keys,
        prune_configs_by=dict(
            perf_model=autotuner.perf_model,
            top_k=autotuner.configs_top_k,
            early_config_prune=autotuner.early_config_prune,
        ),
    )
    stock = {*vars(_autotuner(**parts, added={})), *_RUN_STATE}
    return dict(parts, added={name: value for name, value in _own_attributes(autotuner).items() if name not in stock})


def _autotuner(cls: Any, added: Mapping[str, Any], **arguments: Any) -> Any:
    """``added`` are the attributes of a subclass, whose own constructor may take anything."""
    autotuner = object.__new__(cls)
    Autotuner.__init__(autotuner, reset_to_zero=None, restore_value=None, **arguments)
    vars(autotuner).update(added)
    return autotuner


def put_together(kind: str, parts: Mapping[str, Any]) -> Any:
    if kind == "autotuner":
        return _autotuner(**parts)
    if kind == "wrapper":
        wrapper = object.__new__(parts["cls"])
        vars(wrapper).update(parts["attributes"])
        return wrapper
    parts["function"].__globals__.setdefault("tl", triton.language)  # The interpreter wants it in sight.
    make = parts.get("cls", triton.jit)
    options = {
        name: parts[name] for name in _JIT_OPTIONS if name in parts and name in inspect.signature(make).parameters
    }
    return make(parts["function"], **options)


def set_allocator(device: str) -> None:
    """A kernel that makes its own TMA descriptors asks the program's allocator for their memory."""
    if hasattr(triton, "set_allocator"):
        import torch

        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
