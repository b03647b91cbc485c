"""Describes TileLang's compiles for a recording, and repeats them with no device, for ``tunefleet warm``."""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

import tilelang
import tilelang.backend.target
import tilelang.cuda.target
from tilelang.contrib import nvcc
from tilelang.jit.kernel import JITKernel

from tunefleet.backends.base import Launch, LaunchWatcher
from tunefleet.backends.tilelang import pickling

_jit: Any = importlib.import_module("tilelang.jit")  # A plain import would give a function of that name.


def watch(watcher: LaunchWatcher) -> None:
    compile_or_load = _jit.cached

    @functools.wraps(compile_or_load)
    def cached(func: Any, **options: Any) -> Any:
        kernel = compile_or_load(func=func, **options)
        if folder := getattr(kernel, "_tilelang_cache_path", None):
            watcher(os.path.basename(folder), lambda call: _describe(func, options, kernel.target))
        return kernel

    _jit.cached = cached


def _describe(function: Any, options: dict[str, Any], target: Any) -> Launch:
    """A target of ``auto`` stays so, and becomes whichever device is being warmed for."""
    is_cpu = target.kind.name in ("c", "llvm")
    return Launch(
        backend="tilelang",
        title=str(function.attrs["global_symbol"]),
        arch="cpu" if is_cpu else str(target.attrs.get("arch") or target.attrs.get("mcpu")).removesuffix("a"),
        code=pickle.dumps(function),
        arguments=pickle.dumps(options),
        made_from=_being_compiled(),
    )


def _being_compiled() -> Any:
    """The user's function whose kernel is being compiled, or else the module that has called ``tilelang.compile``."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package == "tilelang" and isinstance(jit := frame.f_locals.get("self"), _jit.JITImpl):
            return getattr(jit.func, "orig_func", None)
        if package not in ("tilelang", "tunefleet", *sys.stdlib_module_names):
            return sys.modules.get(module)
    return None


def compile_launch(launch: Launch) -> None:
    function = pickling.restore_layouts(pickle.loads(launch.code))
    if function is None:
        raise ValueError(f"TileLang {tilelang.__version__} can't take a kernel's layouts from another process")
    _jit.cached(func=function, **pickle.loads(launch.arguments))


def pretend_device(arch: str) -> None:
    if not arch.startswith("sm_"):
        return
    capability = divmod(int(arch.removeprefix("sm_")), 10)
    full_arch = f"sm_{nvcc.get_target_arch(capability)}"
    tilelang.cuda.target._detect_torch_cuda_arch = lambda: full_arch
    tilelang.backend.target.auto_detect_target = lambda: tilelang.tvm.target.Target({"kind": "cuda", "arch": full_arch})
    launch = JITKernel.__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _blank_outputs(self) if self.target.kind.name == "cuda" else launch(self, *args, **kwargs)

    JITKernel.__call__ = call


def compile_only(arch: str, compiled: Callable[[Any], None]) -> None:
    """As ``pretend_device``. ``compiled`` is given each GPU kernel that is launched, or that a factory returns."""
    pretend_device(arch)
    launch, make = JITKernel.__call__, _jit.JITImpl.__call__

    def reported(kernel: Any) -> Any:
        if isinstance(kernel, JITKernel) and kernel.target.kind.name == "cuda":
            compiled(kernel)
        return kernel

    JITKernel.__call__ = lambda self, *args, **kwargs: launch(reported(self), *args, **kwargs)
    _jit.JITImpl.__call__ = lambda self, *args, **kwargs: reported(make(self, *args, **kwargs))


def _blank_outputs(kernel: Any) -> Any:
    """So that the host code around a kernel can go on to its next. A size that is not fixed is taken as one."""
    import torch

    parameters = [kernel.params[index] for index in kernel.out_idx or ()]
    shapes = ([getattr(size, "value", size if type(size) is int else 1) for size in each.shape] for each in parameters)
    outputs = [torch.zeros(shape, dtype=each.torch_dtype()) for shape, each in zip(shapes, parameters, strict=True)]
    return outputs[0] if len(outputs) == 1 else outputs
