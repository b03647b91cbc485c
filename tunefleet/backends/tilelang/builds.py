"""TileLang's compiles: noticing a cache miss, doing the compile in another process, and moving the result."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib
import os
import pickle
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import tilelang
import tilelang.cache
from tilelang import tvm
from tilelang.cache.kernel_cache import KernelCache
from tilelang.contrib import nvcc
from tilelang.contrib.cc import get_cplus_compiler
from tilelang.jit.kernel import JITKernel
from tilelang.transform.pass_config import normalize_pass_configs

from tunefleet.backends import cache_files, interception
from tunefleet.backends.base import Binary, Build, BuildResult, CompileFailure, LaunchReached
from tunefleet.backends.tilelang import host_library, nvcc_groups, pickling, slim_headers
from tunefleet.model import Resources, Status

_ASSEMBLERS = 2
_NEEDS_DEVICE = 'to run a TileLang kernel on a CPU, compile it with target="c"'

# A plain import would give a function here: TileLang's packages export functions named like these modules.
_jit = importlib.import_module("tilelang.jit")
_lower = importlib.import_module("tilelang.engine.lower")
_cc = importlib.import_module("tvm.contrib.cc")

# TileLang's own functions, which `observe` replaces.
_cached = _jit.cached
_call = JITKernel.__call__
_compile_cuda = nvcc.compile_cuda
_codegen = _lower.device_codegen
_link = _cc._linux_compile


class _NvccRequest(NamedTuple):
    code: str
    arch: tuple[str, ...]
    options: tuple[str, ...]


_Assembled = tuple[bytearray, Resources]


@dataclass
class _Member:
    """One compile of a group. It runs on a thread of its own, so that it can wait at nvcc for the others.

    That thread fills it in. Only ``assembled``, and the share of the group's time, come from ``compile_builds``.
    """

    max_shared: int | None
    arrived: threading.Event = field(default_factory=threading.Event)  # It has reached nvcc, or has ended.
    request: _NvccRequest | None = None
    # What ptxas makes of its part of the group's PTX. None: it is to go alone.
    assembled: concurrent.futures.Future[_Assembled | None] = field(default_factory=concurrent.futures.Future)
    lowered: bool = False  # It has got through TileLang's own passes.
    dynamic_shared: int | None = None
    used: Resources = field(default_factory=Resources)
    compile_s: float = 0.0  # its own work and its share of the group's, without the wait


_current = threading.local()  # `.member` is the compile that this thread is doing


def observe() -> None:
    """Reports this process's compiles and launches to ``interception.observer``."""
    _jit.cached = _observed_cached  # type: ignore[attr-defined]
    JITKernel.__call__ = _observed_call
    nvcc.compile_cuda = _grouped_compile_cuda
    _lower.device_codegen = _checked_codegen  # type: ignore[attr-defined]
    _cc._linux_compile = functools.partial(host_library.link, _link)  # type: ignore[attr-defined]


def _observed_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    if interception.observer is not None:
        if interception.observer.stop_at_launch:
            raise LaunchReached
        if self.target.kind.name == "cuda":
            interception.observer.require_accelerator(_NEEDS_DEVICE)
        interception.observer.launched(
            Binary(
                resources=functools.partial(resources, self),
                sources=functools.partial(_sources, self),
                uses_tensor_cores=functools.partial(_uses_tensor_cores, self),
            )
        )
    return _call(self, *args, **kwargs)


def resources(kernel: Any) -> Resources:
    folder = getattr(kernel, "_tilelang_cache_path", None)
    return cache_files.read_note(Path(folder)) if folder else Resources()


def _sources(kernel: Any) -> dict[str, str]:
    name = str(kernel.prim_func.attrs["global_symbol"])
    suffix = "cu" if kernel.target.kind.name == "cuda" else "cpp"
    return {f"{name}.tir.py": kernel.prim_func.script(), f"{name}.{suffix}": kernel.get_kernel_source()}


def _uses_tensor_cores(kernel: Any) -> bool:
    return re.search(r"tl::\w*(gemm|mma)|mma\.sync|mfma|wmma", kernel.get_kernel_source()) is not None


def _folder(key: str) -> Path:
    # The first name is that of TileLang 0.1.16, and the second of 0.1.15.
    root = getattr(KernelCache, "_get_write_cache_root", None) or KernelCache._get_cache_root
    return Path(root(), key)


def _locate(function: Any, options: dict[str, Any]) -> tuple[Any, str]:
    """TileLang's record of the target and backend that these options resolve to, and the compile's cache key."""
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
    observer = interception.observer
    if observer is None:
        return _cached(func=func, **options)
    if options.get("target") in (None, "auto", "cuda"):
        observer.require_accelerator(_NEEDS_DEVICE)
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
        member.assembled.set_result(None)  # There is no group to wait for.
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
    """Takes the place of TileLang's call of nvcc. It waits for its part of the group's result."""
    member: _Member | None = getattr(_current, "member", None)
    if member is None or form != "cubin" or not isinstance(arch, list) or not isinstance(options, list):
        return _compile_cuda(code, form, arch, options, **more)
    request = _NvccRequest(str(code), tuple(arch), tuple(options))
    assembled = None
    if not member.arrived.is_set():
        member.request = request
        waiting_since = time.perf_counter()
        member.arrived.set()
        assembled = member.assembled.result()
        member.compile_s -= time.perf_counter() - waiting_since
    binary, member.used = assembled or _assemble(_to_ptx(request.code, arch, options), request)
    return binary


def _assemble(ptx: str, request: _NvccRequest) -> _Assembled:
    command = [nvcc.get_nvcc_compiler(), f"-ccbin={get_cplus_compiler()}", "-O3", "-lineinfo"]
    return nvcc_groups.assemble(ptx, [*command, *request.arch, *request.options])


def _to_ptx(code: str, arch: Sequence[str], options: Sequence[str]) -> str:
    def run_nvcc(source: str, flags: Sequence[str]) -> str:
        return bytes(_compile_cuda(source, "ptx", list(arch), list(flags))).decode()

    return slim_headers.to_ptx(code, options, run_nvcc)


def _compile_member(member: _Member, function: Any, options: dict[str, Any]) -> Any:
    """Compiles on this thread, and notes in the cache what the kernel uses and how long it took."""
    _current.member = member
    started = time.perf_counter()
    try:
        kernel = _cached(func=function, **options)
    finally:
        _current.member = None
        member.arrived.set()
    member.compile_s += time.perf_counter() - started
    folder = getattr(kernel, "_tilelang_cache_path", None)
    if folder and cache_files.read_note(Path(folder)).compile_s is None:
        used = member.used
        shared = None if member.dynamic_shared is None else member.dynamic_shared + (used.shared_bytes or 0)
        cache_files.write_note(Path(folder), dataclasses.replace(used, shared_bytes=shared, compile_s=member.compile_s))
    return kernel


def _unpack(build: Build) -> tuple[Any, dict[str, Any], int | None] | None:
    """A build's function, options and shared-memory limit. None if they would not give the same kernel here."""
    try:
        function, options, max_shared = pickle.loads(build.payload)
        function = pickling.restore_layouts(function)
        if function is not None and _locate(function, options)[1] == build.id:
            return function, options, max_shared
    except Exception:
        pass
    return None


def _result_of(future: concurrent.futures.Future[Any]) -> BuildResult:
    try:
        folder = Path(future.result()._tilelang_cache_path)
    except Exception as error:
        return error
    return folder if folder.is_dir() else None


def compile_builds(builds: Sequence[Build], done: Callable[[Build, BuildResult], None]) -> None:
    """One thread is in TileLang at a time: each member is lowered up to nvcc, nvcc runs once, and each is finished."""
    groups: dict[Any, list[tuple[Build, _Member, concurrent.futures.Future[Any]]]] = {}
    with concurrent.futures.ThreadPoolExecutor(len(builds)) as threads:
        for build in builds:
            unpacked = _unpack(build)
            if unpacked is None:
                done(build, None)
                continue
            function, options, max_shared = unpacked
            member = _Member(max_shared)
            future = threads.submit(_compile_member, member, function, options)
            member.arrived.wait()
            if member.request is not None:
                # Sources can share a run of nvcc only if they have the same headers and flags.
                headers = nvcc_groups.preamble(member.request.code) or build.id
                group = groups.setdefault((headers, member.request.arch, member.request.options), [])
                group.append((build, member, future))
            elif future.exception() and not member.lowered:
                # This is a pickled copy of the function, and the copy may be what is at fault. Lowering fails
                # quickly, so the device's process can afford to try the original.
                done(build, None)
            else:
                done(build, _result_of(future))
        for group in groups.values():
            members = [member for _, member, _ in group]
            # ptxas can take ten times as long on one config as on the next, so the others don't wait behind it.
            with concurrent.futures.ThreadPoolExecutor(_ASSEMBLERS) as assemblers:
                parts = zip(group, _shared_ptx(members), strict=True)
                started = {assemblers.submit(_assemble_part, entry[1], ptx): entry for entry, ptx in parts}
                for assembling in concurrent.futures.as_completed(started):
                    build, member, future = started[assembling]
                    member.assembled.set_result(assembling.result())
                    done(build, _result_of(future))


def _assemble_part(member: _Member, ptx: str | None) -> _Assembled | None:
    """None on any failure. The group may be the cause, so the member then compiles alone."""
    if ptx is None or member.request is None:
        return None
    started = time.perf_counter()
    try:
        return _assemble(ptx, member.request)
    except Exception:
        return None
    finally:
        member.compile_s += time.perf_counter() - started


def _shared_ptx(members: list[_Member]) -> Sequence[str | None]:
    """Each member's PTX, from one run of nvcc. If that fails, all get None: compiling alone shows whose error it is."""
    requests = [member.request for member in members if member.request]
    if len(requests) < 2:
        return [None] * len(members)
    _, arch, options = requests[0]
    started = time.perf_counter()
    try:
        parts = nvcc_groups.compile_together(
            [request.code for request in requests], lambda code: _to_ptx(code, arch, options)
        )
    except Exception:
        return [None] * len(members)
    for member in members:
        member.compile_s += (time.perf_counter() - started) / len(members)
    return parts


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
