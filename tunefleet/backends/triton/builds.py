"""Triton's compiles: noticing a cache miss, doing the compile in another process, and moving the result."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
import triton.compiler
from triton.runtime import cache
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from tunefleet.backends import cache_files, interception
from tunefleet.backends.base import KERNEL_FRAME, Binary, Build, BuildResult, CompileFailure, LaunchReached, Observer
from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.triton import launchers
from tunefleet.model import Resources, Status

_NEEDS_DEVICE = "Triton kernels need a GPU or an NPU, and the times of its interpreter mean nothing"

_stock_compile = triton.compiler.compile
_stock_run = JITFunction.run
_pickled: dict[str, bytes] = {}  # each kernel by its hash, since all its configs share it
_unpickle = functools.lru_cache(maxsize=64)(pickle.loads)


def warm_up() -> None:
    """Does, while torch loads, what every process would otherwise do before its first compile."""
    if os.path.exists("/dev/nvidiactl"):
        # This builds a C module into the cache. It needs a process of its own: one that has used CUDA can't fork.
        subprocess.Popen([sys.executable, "-P", "-c", "from triton.backends.nvidia.driver import CudaUtils as U; U()"])
    with contextlib.suppress(AttributeError):
        cache.triton_key()  # This hashes all of Triton's files, and remembers the result.


def observe() -> None:
    """Reports this process's compiles and launches to ``interception.observer``."""
    triton.compiler.compile = _observed_compile
    JITFunction.run = _observed_run
    when_imported("triton.runtime.interpreter", _observe_interpreter)


def _observe_interpreter() -> None:
    """A program that is being recorded keeps the interpreter as it is."""
    if interception.observer is not None and triton.knobs.runtime.interpret:
        from tunefleet.backends.triton import interpreter

        interpreter.install()


def _observed_run(self: Any, *args: Any, **kwargs: Any) -> Any:
    observer = interception.observer
    if observer is None or kwargs.get("warmup"):
        return _stock_run(self, *args, **kwargs)
    observer.require_accelerator(_NEEDS_DEVICE)
    if observer.stop_at_launch:
        _stock_run(self, *args, **{**kwargs, "warmup": True})
        raise LaunchReached
    kernel = _stock_run(self, *args, **kwargs)
    if kernel is not None:
        observer.launched(
            Binary(
                resources=functools.partial(resources, kernel),
                sources=functools.partial(_sources, kernel),
                uses_tensor_cores=functools.partial(_uses_tensor_cores, kernel),
            )
        )
    return kernel


def _folder(key: str) -> Path:
    return Path(cache.get_cache_manager(key).cache_dir)


@functools.lru_cache(maxsize=4096)
def resources(kernel: Any) -> Resources:
    return Resources(
        registers=getattr(kernel, "n_regs", None),
        spills=getattr(kernel, "n_spills", None),
        shared_bytes=getattr(kernel.metadata, "shared", None),
        compile_s=cache_files.read_note(_folder(kernel.hash)).compile_s,
    )


def _sources(kernel: Any) -> dict[str, str]:
    return {f"{kernel.name}.{stage}": text for stage, text in kernel.asm.items() if isinstance(text, str)}


@functools.lru_cache(maxsize=4096)
def _uses_tensor_cores(kernel: Any) -> bool:
    assembly = kernel.asm.get("ptx") or kernel.asm.get("amdgcn") or ""
    return re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma|v_wmma", assembly) is not None


def _cache_key(source: Any, target: Any, options: dict[str, Any]) -> str:
    """The key under which Triton will cache this compile."""
    environment = triton.compiler.compiler.get_cache_invalidating_env_vars()
    backend = triton.compiler.make_backend(target)
    key = cache.get_cache_key(source, backend, backend.parse_options(dict(options)), environment)
    return hashlib.sha256(key.encode()).hexdigest()


def _is_cached(key: str, source: Any) -> bool:
    name = f"{source.name[:150]}.json"
    return name in (cache.get_cache_manager(key).get_group(name) or {})


def _observed_compile(source: Any, target: Any = None, options: Any = None, **more: Any) -> Any:
    observer = interception.observer
    if more or target is None or options is None:
        return _stock_compile(source, target=target, options=options, **more)
    launchers.start(source, target)
    if observer is None:  # A program under `record --tune`, which the whole job is waiting for.
        kernel = _stock_compile(source, target=target, options=options)
    else:
        kernel = _compile_for(observer, source, target, options)
    launchers.wait(source)
    return kernel


def _compile_for(observer: Observer, source: Any, target: Any, options: dict[str, Any]) -> Any:
    here = functools.partial(_timed_compile, source, target, options, max_shared=observer.max_shared_bytes)
    # Two kinds of compile must be done here: in Triton 3.2 (which Triton-Ascend is built on), whose cache key can't
    # be asked for, and with a pipeline that the user's code has altered, which another process would not repeat.
    if not hasattr(cache, "get_cache_key") or getattr(triton.knobs.runtime, "add_stages_inspection_hook", None):
        return observer.compile(lambda: None, here)
    key = _cache_key(source, target, options)
    if _is_cached(key, source):
        return _stock_compile(source, target=target, options=options)
    max_shared = observer.max_shared_bytes
    return observer.compile(lambda: _request(key, source, target=target, options=options, max_shared=max_shared), here)


def _request(key: str, source: Any, *, target: Any, options: dict[str, Any], max_shared: int | None) -> Build | None:
    """The compile in a form that another process can do. None if some part of it can't be pickled."""
    from tunefleet.backends.triton import pickling

    options = dict(options)
    # The path of Triton's own libdevice differs between hosts. The compiling host fills in its own.
    root = str(Path(triton.__file__).parent)
    libraries = dict(options.get("extern_libs") or ())
    options["extern_libs"] = {name: path for name, path in libraries.items() if not path.startswith(root)}
    try:
        if source.fn.cache_key not in _pickled:
            _pickled[source.fn.cache_key] = pickling.dumps(source.fn)
        call = pickling.dumps((type(source), source.signature, source.constants, source.attrs, target, options))
    except Exception:
        return None
    return Build(key, "triton", pickle.dumps((_pickled[source.fn.cache_key], call, max_shared)))


@contextlib.contextmanager
def _stopping_past(max_shared: int | None) -> Iterator[None]:
    """Ends a compile as soon as shared memory is laid out and found too large, before LLVM and ptxas run."""
    llvm = getattr(triton._C.libtriton, "llvm", None)
    if max_shared is None or llvm is None:
        yield
        return
    to_module = llvm.to_module

    def checked(module: Any, *args: Any) -> Any:
        needed = module.get_int_attr("ttg.shared") or 0
        if needed > max_shared:
            raise OutOfResources(needed, max_shared, "shared memory")
        return to_module(module, *args)

    llvm.to_module = checked
    try:
        yield
    finally:
        llvm.to_module = to_module


def _line_at_fault(error: Any, function: Any) -> traceback.FrameSummary | None:
    """Triton counts lines from the kernel's ``def``. None for a kernel whose file is not here."""
    try:
        lines, first = inspect.getsourcelines(function)
        decorators = next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))
        number = first + decorators + error.node.lineno - 1
    except (OSError, TypeError, AttributeError, StopIteration):
        return None
    return traceback.FrameSummary(function.__code__.co_filename, number, function.__name__)


def _timed_compile(source: Any, target: Any, options: dict[str, Any], *, max_shared: int | None) -> Any:
    """Compiles, and notes in the cache how long that took."""
    started = time.perf_counter()
    try:
        with _stopping_past(max_shared):
            kernel = _stock_compile(source, target=target, options=options)
    except triton.compiler.CompilationError as error:
        setattr(error, KERNEL_FRAME, _line_at_fault(error, source.fn.fn))
        raise
    folder = _folder(kernel.hash)
    if cache_files.read_note(folder).compile_s is None:
        cache_files.write_note(folder, Resources(compile_s=time.perf_counter() - started))
    return kernel


def compile_build(build: Build) -> BuildResult:
    try:
        function, call, max_shared = pickle.loads(build.payload)
        kind, signature, constants, attributes, target, options = pickle.loads(call)
        source = kind(_unpickle(function), signature, constants, attributes)
        if _cache_key(source, target, options) != build.id:
            return None  # The device's process would not find what this one builds.
    except Exception:
        return None
    try:
        _timed_compile(source, target, options, max_shared=max_shared)
    except OutOfResources as error:
        return CompileFailure(Status.OUT_OF_RESOURCES, str(error))
    except triton.compiler.CompilationError:
        # The front end ran a pickled copy of the user's Python, and the copy may be what is at fault. Such errors come
        # quickly, so the device's process can afford to try the original.
        return None
    except Exception as error:
        return error
    return _folder(build.id)


def install(build_id: str, files: dict[str, bytes]) -> None:
    """Puts files compiled on another host into this host's cache."""
    manager = cache.get_cache_manager(build_id)
    paths = {name: manager.put(data, name) for name, data in files.items()}
    metadata = next(name for name in paths if name.endswith(".json"))
    stem = metadata.removesuffix("json")
    # Triton counts a kernel as cached only if a group file lists its parts, by this host's paths.
    manager.put_group(metadata, {name: path for name, path in paths.items() if name.startswith(stem)})
