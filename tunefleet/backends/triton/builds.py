"""Triton's compiles: noticing a cache miss, doing the compile in another process, and moving the result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import triton
import triton.compiler
from triton.runtime import cache
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from tunefleet.backends import cache_files, hooks
from tunefleet.backends.hooks import Binary, Build, CompileFailure
from tunefleet.model import Resources, Status

GROUP_SIZE = 1  # Compiles share no work.

_compile = triton.compiler.compile
_run = JITFunction.run
_pickled: dict[str, bytes] = {}
_unpickle = functools.lru_cache(maxsize=64)(pickle.loads)


def warm_up() -> None:
    """Does, while torch loads, what every process would otherwise do before its first compile."""
    if os.path.exists("/dev/nvidiactl"):
        # This builds a C module into the cache. Another process does it, because this one must stay clear of CUDA.
        subprocess.Popen([sys.executable, "-P", "-c", "from triton.backends.nvidia.driver import CudaUtils as U; U()"])
    with contextlib.suppress(AttributeError):
        cache.triton_key()


def observe() -> None:
    """Routes this process's compiles and launches through ``hooks.observer``."""
    triton.compiler.compile = _observed_compile
    JITFunction.run = _observed_run
    hooks.when_imported("triton.runtime.interpreter", _observe_interpreter)


def _observe_interpreter() -> None:
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hooks.observer is not None:
            hooks.observer.launching("interpreter")
        return interpret(self, *args, **kwargs)

    InterpretedFunction.run = run


def _observed_run(self: Any, *args: Any, **kwargs: Any) -> Any:
    observer = hooks.observer
    if observer is None or kwargs.get("warmup"):
        return _run(self, *args, **kwargs)
    observer.launching("triton")
    if observer.planning:
        _run(self, *args, **{**kwargs, "warmup": True})
        raise hooks.Planned
    kernel = _run(self, *args, **kwargs)
    if kernel is not None:
        observer.launched(Binary(functools.partial(resources, kernel), functools.partial(_sources, kernel)))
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


def _cache_key(source: Any, target: Any, options: dict[str, Any], environment: dict[str, str]) -> str:
    backend = triton.compiler.make_backend(target)
    key = cache.get_cache_key(source, backend, backend.parse_options(dict(options)), environment)
    return hashlib.sha256(key.encode()).hexdigest()


def _is_cached(key: str, source: Any) -> bool:
    name = f"{source.name[:150]}.json"
    return name in (cache.get_cache_manager(key).get_group(name) or {})


def _observed_compile(source: Any, target: Any = None, options: Any = None, **more: Any) -> Any:
    observer = hooks.observer
    if observer is None or more or target is None or options is None:
        return _compile(source, target=target, options=options, **more)
    here = functools.partial(_timed_compile, source, target, options, observer.max_shared_bytes)
    # A pipeline that the user's process has altered can't be repeated elsewhere. Nor has Triton 3.2 these parts.
    if not hasattr(cache, "get_cache_key") or getattr(triton.knobs.runtime, "add_stages_inspection_hook", None):
        return observer.compile(lambda: None, here)
    environment = triton.compiler.compiler.get_cache_invalidating_env_vars()
    key = _cache_key(source, target, options, environment)
    if _is_cached(key, source):
        return _compile(source, target=target, options=options)
    return observer.compile(lambda: _request(key, source, target, options, observer.max_shared_bytes), here)


def _request(key: str, source: Any, target: Any, options: dict[str, Any], max_shared: int | None) -> Build | None:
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


def _timed_compile(source: Any, target: Any, options: dict[str, Any], max_shared: int | None) -> Any:
    started = time.perf_counter()
    with _stopping_past(max_shared):
        kernel = _compile(source, target=target, options=options)
    folder = _folder(kernel.hash)
    if cache_files.read_note(folder).compile_s is None:
        cache_files.write_note(folder, Resources(compile_s=time.perf_counter() - started))
    return kernel


def compile_builds(builds: Sequence[Build], done: Callable[[Build, Path | Exception | None], None]) -> None:
    """Reports each build's cache folder, its failure, or None if only the device's process can tell."""
    for build in builds:
        done(build, _compile_build(build))


def _compile_build(build: Build) -> Path | Exception | None:
    try:
        function, call, max_shared = pickle.loads(build.payload)
        kind, signature, constants, attributes, target, options = pickle.loads(call)
        source = kind(_unpickle(function), signature, constants, attributes)
        environment = triton.compiler.compiler.get_cache_invalidating_env_vars()
        if _cache_key(source, target, options, environment) != build.id:
            return None
    except Exception:
        return None
    try:
        _timed_compile(source, target, options, max_shared)
    except OutOfResources as error:
        return CompileFailure(Status.OUT_OF_RESOURCES, str(error))
    except triton.compiler.CompilationError:
        # The front end runs the user's Python, of which this is a copy. It fails quickly, so let the original speak.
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
    manager.put_group(metadata, {name: path for name, path in paths.items() if name.startswith(stem)})


@dataclasses.dataclass
class _AbsentDevice:
    target: Any

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.target


def compile_only(arch: str, compiled: Callable[[Resources], None]) -> None:
    """From now on, a launch in this process compiles for ``arch`` and runs nothing."""
    from triton.backends.compiler import GPUTarget

    if arch.startswith("sm_"):
        target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    else:
        target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    triton.runtime.driver.set_active(_AbsentDevice(target))

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = _run(self, *args, **{**kwargs, "warmup": True})
        compiled(resources(kernel))
        return kernel

    JITFunction.run = run
