"""TileLang's compiles: noticing a cache miss, doing the compile in another process, and moving the result."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import os
import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tilelang
import tilelang.cache
from tilelang import tvm
from tilelang.cache.kernel_cache import KernelCache
from tilelang.contrib import nvcc
from tilelang.contrib.cc import get_cplus_compiler
from tilelang.jit.kernel import JITKernel
from tilelang.transform.pass_config import normalize_pass_configs

from tunefleet.backends import cache_files, hooks
from tunefleet.backends.hooks import Binary, Build, CompileFailure
from tunefleet.backends.tilelang import nvcc_groups, pickling
from tunefleet.model import Resources, Status

GROUP_SIZE = 8  # Compiles for CUDA share a run of nvcc.

# The package has a function of the same name in each of these places.
_jit = importlib.import_module("tilelang.jit")
_lower = importlib.import_module("tilelang.engine.lower")
_cached, _call, _compile_cuda, _codegen = _jit.cached, JITKernel.__call__, nvcc.compile_cuda, _lower.device_codegen


@dataclass
class _Member:
    """One compile, on a thread of its own so that it can wait at nvcc for the rest of its group."""

    max_shared: int | None
    arrived: threading.Event = field(default_factory=threading.Event)
    request: tuple[str, tuple[str, ...], tuple[str, ...]] | None = None
    ptx: concurrent.futures.Future[str | None] = field(default_factory=concurrent.futures.Future)
    lowered: bool = False
    dynamic_shared: int | None = None
    used: Resources = field(default_factory=Resources)
    busy_s: float = 0.0


_current = threading.local()


def warm_up() -> None:
    """Nothing is worth doing before a fork."""


def observe() -> None:
    """Routes this process's compiles and launches through ``hooks.observer``."""
    _jit.cached = _observed_cached  # type: ignore[attr-defined]
    JITKernel.__call__ = _observed_call
    nvcc.compile_cuda = _grouped_compile_cuda
    _lower.device_codegen = _checked_codegen  # type: ignore[attr-defined]


def _observed_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    if hooks.observer is not None:
        if hooks.observer.planning:
            raise hooks.Planned
        hooks.observer.launched(Binary(functools.partial(_resources, self), functools.partial(_sources, self)))
    return _call(self, *args, **kwargs)


def _resources(kernel: Any) -> Resources:
    folder = getattr(kernel, "_tilelang_cache_path", None)
    return cache_files.read_note(Path(folder)) if folder else Resources()


def _sources(kernel: Any) -> dict[str, str]:
    name = str(kernel.prim_func.attrs["global_symbol"])
    suffix = "cu" if kernel.target.kind.name == "cuda" else "cpp"
    return {f"{name}.tir.py": kernel.prim_func.script(), f"{name}.{suffix}": kernel.get_kernel_source()}


def _folder(key: str) -> Path:
    root = getattr(KernelCache, "_get_write_cache_root", None) or KernelCache._get_cache_root  # 0.1.16, 0.1.15
    return Path(root(), key)


def _locate(function: Any, options: dict[str, Any]) -> tuple[Any, str]:
    """A compile's resolved backend, and its key in the cache."""
    wanted = (options.get(name) for name in ("target", "target_host", "execution_backend"))
    cache, context, _ = tilelang.cache._resolve_cache_dispatch(*wanted, False)
    pass_configs = normalize_pass_configs(options.get("pass_configs"))
    stamp = {"toolchain": context.toolchain_stamp(pass_configs)} if hasattr(context, "toolchain_stamp") else {}
    key = cache._generate_key(
        func=function,
        out_idx=options.get("out_idx"),
        execution_backend=context.execution_backend.name,
        args=(),
        target=context.target,
        target_host=context.target_host,
        pass_configs=pass_configs,
        compile_flags=options.get("compile_flags"),
        **stamp,
    )
    return context, key


def _observed_cached(func: Any, **options: Any) -> Any:
    observer = hooks.observer
    if observer is None:
        return _cached(func=func, **options)
    if options.get("target") in (None, "auto", "cuda"):
        observer.launching("tilelang")
    context, key = _locate(func, options)
    if _folder(key).is_dir():
        return _cached(func=func, **options)

    def request() -> Build | None:
        # A source rewriter that the user's process has registered would be missing elsewhere.
        rewriters = (f"tilelang_callback_{kind}_postproc" for kind in ("cuda", "hip", "c"))
        if not tilelang.env.is_cache_enabled() or any(tvm.get_global_func(name, True) for name in rewriters):
            return None
        resolved = dict(options, execution_backend=context.execution_backend.name)
        resolved.update(target=context.target, target_host=context.target_host)
        try:
            return Build(key, "tilelang", pickle.dumps((func, resolved, observer.max_shared_bytes)))
        except Exception:
            return None

    def here() -> Any:
        member = _Member(observer.max_shared_bytes)
        member.ptx.set_result(None)
        return _compile_member(member, func, options)

    return observer.compile(request, here)


def _checked_codegen(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Ends a compile as soon as shared memory is laid out and found too large, before nvcc runs."""
    member: _Member | None = getattr(_current, "member", None)
    if member is not None:
        member.lowered = True
        sizes = [function.attrs.get("dyn_shared_memory_buf") for function in module.functions.values()]
        with contextlib.suppress(TypeError, ValueError):  # A size may be symbolic.
            member.dynamic_shared = max(int(size) for size in sizes if size is not None)
        if member.max_shared is not None and (member.dynamic_shared or 0) > member.max_shared:
            message = f"shared memory: needs {member.dynamic_shared} bytes, and the device has {member.max_shared}"
            raise CompileFailure(Status.OUT_OF_RESOURCES, message)
    return _codegen(module, *args, **kwargs)


def _grouped_compile_cuda(code: str, form: str = "ptx", arch: Any = None, options: Any = None, **more: Any) -> Any:
    member: _Member | None = getattr(_current, "member", None)
    if member is None or form != "cubin" or not isinstance(arch, list) or not isinstance(options, list):
        return _compile_cuda(code, form, arch, options, **more)
    ptx = None
    if not member.arrived.is_set():
        member.request = (str(code), tuple(arch), tuple(options))
        member.busy_s += time.perf_counter()
        member.arrived.set()
        ptx = member.ptx.result()
        member.busy_s -= time.perf_counter()
    command = [nvcc.get_nvcc_compiler(), f"-ccbin={get_cplus_compiler()}", "-O3", "-lineinfo", *arch, *options]
    if ptx is not None:
        with contextlib.suppress(RuntimeError):  # Only a compile of its own can convict a config.
            binary, member.used = nvcc_groups.assemble(ptx, command)
            return binary
    binary, member.used = nvcc_groups.assemble(_to_ptx(str(code), arch, options), command)
    return binary


def _to_ptx(code: str, arch: Sequence[str], options: Sequence[str]) -> str:
    return bytes(_compile_cuda(code, "ptx", list(arch), list(options))).decode()


def _compile_member(member: _Member, function: Any, options: dict[str, Any]) -> Any:
    _current.member = member
    member.busy_s -= time.perf_counter()
    try:
        kernel = _cached(func=function, **options)
    finally:
        _current.member = None
        member.arrived.set()
    member.busy_s += time.perf_counter()
    folder = getattr(kernel, "_tilelang_cache_path", None)
    if folder and cache_files.read_note(Path(folder)).compile_s is None:
        used = member.used
        shared = None if member.dynamic_shared is None else member.dynamic_shared + (used.shared_bytes or 0)
        cache_files.write_note(Path(folder), Resources(used.registers, used.spills, shared, member.busy_s))
    return kernel


def compile_builds(builds: Sequence[Build], done: Callable[[Build, Path | Exception | None], None]) -> None:
    """Reports each build's cache folder, its failure, or None if only the device's process can tell.

    One thread runs at a time: each member is lowered up to nvcc, nvcc runs once, and then each is finished.
    """

    def finish(build: Build, future: concurrent.futures.Future[Any]) -> None:
        try:
            folder = Path(future.result()._tilelang_cache_path)
        except Exception as error:
            return done(build, error)
        return done(build, folder if folder.is_dir() else None)

    groups: dict[Any, list[tuple[Build, _Member, concurrent.futures.Future[Any]]]] = {}
    with concurrent.futures.ThreadPoolExecutor(len(builds)) as threads:
        for build in builds:
            try:
                function, options, max_shared = pickle.loads(build.payload)
                function = pickling.at_home(function)
                faithful = function is not None and _locate(function, options)[1] == build.id
            except Exception:
                faithful = False
            if not faithful:
                done(build, None)
                continue
            member = _Member(max_shared)
            future = threads.submit(_compile_member, member, function, options)
            member.arrived.wait()
            if member.request is None and future.exception() and not member.lowered:
                done(build, None)  # This is a copy of the function, and lowering fails quickly: let the original speak.
            elif member.request is None:
                finish(build, future)
            else:
                code, *flags = member.request
                groups.setdefault((nvcc_groups.preamble(code) or build.id, *flags), []).append((build, member, future))
        for group in groups.values():
            for (build, member, future), ptx in zip(group, _shared_ptx([m for _, m, _ in group]), strict=True):
                member.ptx.set_result(ptx)
                finish(build, future)


def _shared_ptx(members: list[_Member]) -> Sequence[str | None]:
    """None for a member that must compile alone, so that one's error is never another's."""
    requests = [member.request for member in members if member.request]
    if len(requests) > 1:
        _, arch, options = requests[0]
        started = time.perf_counter()
        with contextlib.suppress(Exception):
            parts = nvcc_groups.compile_together([r[0] for r in requests], lambda code: _to_ptx(code, arch, options))
            for member in members:
                member.busy_s += (time.perf_counter() - started) / len(members)
            return parts
    return [None] * len(members)


def install(build_id: str, files: dict[str, bytes]) -> None:
    """Puts files compiled on another host into this host's cache."""
    KernelCache._create_dirs()
    staging = tempfile.mkdtemp(dir=KernelCache._get_staging_root())
    for name, data in files.items():
        Path(staging, name).write_bytes(data)
    try:
        os.rename(staging, _folder(build_id))
    except OSError:  # Another process was first.
        shutil.rmtree(staging, ignore_errors=True)
