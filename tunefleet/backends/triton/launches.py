"""Describes Triton's launches for a recording, and compiles them again with no device, for ``tunefleet warm``."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import pickle
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from tunefleet.backends.attachment import attachment_of
from tunefleet.backends.base import Launch, LaunchWatcher
from tunefleet.backends.dynamo import hide_from_dynamo
from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.backends.triton import pruning
from tunefleet.model import Config
from tunefleet.naming.summaries import layers

# A linker drops a library of which nothing is used, so the stand-in has one function that every module calls.
_STAND_IN_DRIVER = b"int cuGetErrorString(void) { return 0; }"


# For each watching `run` method, its twin that takes the arguments as a tuple and a dict.
_packed_runs: dict[Any, Callable[..., Any]] = {}


def packed_run(kernel: Any) -> Callable[..., Any] | None:
    """A watched kernel's ``run``, as ``run(kernel, args, kwargs)``. It saves unpacking some thirty arguments twice."""
    return _packed_runs.get(getattr(kernel.run, "__func__", None))


def watch(watcher: LaunchWatcher) -> None:
    launch = JITFunction.run

    def run_packed(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        binary = launch(self, *args, **kwargs)
        if (name := getattr(binary, "hash", None)) is not None:
            watcher(
                name,
                lambda call: _describe(self, binary, dict(zip(self.arg_names, args, strict=False), **kwargs), call),
            )
        return binary

    @functools.wraps(launch)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run_packed(self, args, kwargs)

    _packed_runs[run] = run_packed
    JITFunction.run = run
    for function in (run, run_packed):
        when_imported("torch._dynamo", functools.partial(hide_from_dynamo, function))


def _describe(kernel: Any, binary: Any, arguments: dict[str, Any], call: KernelCall | None) -> Launch:
    from tunefleet.backends.triton import pickling

    chain = [] if call is None else list(layers(call.owner))
    takes_config = any(layer is kernel for layer in chain)
    heuristics, listed, fixed_configs = [], {}, None
    if takes_config and isinstance(chain[0], Autotuner):
        heuristics = [layer.values for layer in chain if isinstance(layer, Heuristics)]
        pruned = (config for each in attachment_of(chain[0]).pruned.values() for config in each.configs.values())
        configs = (*pruning.unpruned_configs(chain[0]), *pruned)
        listed = {Config(each.all_kwargs()).text: (each.all_kwargs(), each.pre_hook) for each in configs}
        if not (pruning.has_pruner(chain[0]) or chain[0].perf_model or attachment_of(chain[0]).override):
            fixed_configs = list(listed)
    variables = triton.compiler.compiler.get_cache_invalidating_env_vars()
    target = binary.metadata.target
    return Launch(
        backend="triton",
        title=kernel.fn.__name__,
        arch=f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch),
        code=pickling.dumps((kernel, heuristics, listed, variables)),
        arguments=pickling.dumps({name: value for name, value in arguments.items() if name not in ("grid", "warmup")}),
        takes_config=takes_config,
        fixed_configs=fixed_configs,
        made_from=kernel,
    )


def compile_launch(launch: Launch, recorded: Config | None, config: Config | None) -> None:
    """Does what the autotuner and the heuristics under it would do with ``config`` in place of ``recorded``."""
    kernel, heuristics, listed, variables = pickle.loads(launch.code)
    arguments = pickle.loads(launch.arguments)
    if config is not None:
        _, first_hook = next(iter(listed.values()), (None, None))
        values, hook = listed.get(config.text, (config, first_hook))
        arguments = {name: value for name, value in arguments.items() if name not in (recorded or ())} | dict(values)
        if hook is not None:
            hook(arguments)
        for name, heuristic in (pair for each in heuristics for pair in each.items()):
            arguments[name] = heuristic(arguments)
    kernel.device_caches = collections.defaultdict(kernel.create_binder)
    with _environment(variables):
        kernel.run(**arguments, grid=None, warmup=True)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Any:
    """A library may set some of Triton's variables when it is imported, and they are part of the cache's key."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def build_host_modules(binary: Any) -> None:
    """Triton has a C compiler build its own helper, and up to version 3.6 a launcher for each signature."""
    if binary.metadata.target.backend != "cuda":
        return
    from triton.backends.nvidia import driver

    _build_helper()
    if hasattr(driver, "make_launcher"):
        with contextlib.suppress(ImportError):  # It is in the cache by then, and only loading it needs the driver.
            driver.CudaLauncher(binary.src, binary.metadata)


@functools.cache
def _build_helper() -> Any:
    """With no NVIDIA driver here, the modules are linked against a stand-in. Returns its folder, to keep it alive."""
    from triton.backends.nvidia import driver

    folder = None
    try:
        driver.libcuda_dirs()
    except (AssertionError, OSError):
        folder = tempfile.TemporaryDirectory()
        command = [os.environ.get("CC", "cc"), "-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "-xc", "-"]
        subprocess.run(command, input=_STAND_IN_DRIVER, cwd=folder.name, check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    with contextlib.suppress(ImportError):
        driver.CudaUtils()
    return folder
