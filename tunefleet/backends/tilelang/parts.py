"""Takes TileLang's kernels apart for a recording, and makes working kernels of the parts on any supported version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tilelang
import tilelang.language as T
from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.jit import JITImpl
from tilelang.language.eager.builder import Macro

KINDS = (AutoTuneImpl, JITImpl, Macro)

_JIT_OPTIONS = ("out_idx", "target", "target_host", "execution_backend", "pass_configs", "compile_flags")


def take_apart(kernel: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(kernel, Macro):
        return "macro", dict(function=kernel.orig_func)
    if isinstance(kernel, JITImpl):
        return "jit", dict(function=kernel.func.orig_func, **{name: getattr(kernel, name) for name in _JIT_OPTIONS})
    # The autotuner's other options serve only TileLang's benchmarks.
    return "autotuner", dict(jit=kernel.jit_impl, configs=kernel.configs, do_not_specialize=kernel.do_not_specialize)


def put_together(kind: str, parts: Mapping[str, Any]) -> Any:
    if kind == "macro":
        return T.macro(parts["function"])
    if kind == "jit":
        return tilelang.jit(**{name: parts[name] for name in _JIT_OPTIONS})(parts["function"])
    return tilelang.autotune(configs=parts["configs"], do_not_specialize=parts["do_not_specialize"])(parts["jit"])
