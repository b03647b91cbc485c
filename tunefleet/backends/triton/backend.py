"""Triton as a ``Backend``. The modules that do the work import Triton, so each is loaded on first use."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tunefleet.backends.base import Build, BuildResult, Launch, LaunchWatcher
from tunefleet.backends.kernel_call import KernelCall, Wrap
from tunefleet.model import Config, Resources


class TritonBackend:
    name = "triton"
    title = "Triton"
    packages: tuple[str, ...] = ("triton", "triton-ascend", "triton-rocm", "pytorch-triton-rocm")
    tools: tuple[str, ...] = ()
    checked_when_serving: tuple[str, ...] = ("triton", "triton-ascend")
    preload: tuple[str, ...] = ("triton", "torch")
    import_first = True
    group_size = 1
    interpreter_variables: Mapping[str, str] = MappingProxyType({"TRITON_INTERPRET": "1"})
    withheld_variables: tuple[str, ...] = ("TRITON_INTERPRET", "TRITON_COMPILE_ONLY")

    def cache_folder(self) -> str:
        return os.environ.get("TRITON_CACHE_DIR") or f"{os.environ.get('TRITON_HOME', '~')}/.triton/cache"

    def tool_versions(self) -> dict[str, str | None]:
        return {}  # Triton's package includes its assembler.

    def route_calls(self) -> None:
        from tunefleet.backends.triton import routing

        routing.install()

    def route_compiled_calls(self) -> None:
        from tunefleet.backends.triton import inductor

        inductor.install()

    def on_new_server(self, old: Any) -> None:
        from tunefleet.backends.triton import inductor

        inductor.on_new_server(old)

    def override(self, kernel: Any, wrap: Wrap) -> bool:
        from tunefleet.backends.triton import routing

        routing.install()
        return routing.override(kernel, wrap)

    def owns(self, value: Any) -> bool:
        from tunefleet.backends.triton import parts

        return isinstance(value, parts.KINDS)

    def bare_call(self, value: Any) -> KernelCall | None:
        from tunefleet.backends.triton import routing

        return routing.bare_call(value)

    def take_apart(self, value: Any) -> tuple[str, dict[str, Any]]:
        from tunefleet.backends.triton import parts

        return parts.take_apart(value)

    def put_together(self, kind: str, parts: Mapping[str, Any]) -> Any:
        from tunefleet.backends.triton.parts import put_together

        return put_together(kind, parts)

    def prepare_replay(self, device: str) -> None:
        from tunefleet.backends.triton import parts

        parts.set_allocator(device)

    def warm_up(self) -> None:
        from tunefleet.backends.triton import builds

        builds.warm_up()

    def observe(self) -> None:
        from tunefleet.backends.triton import builds

        builds.observe()

    def compile_builds(self, builds: Sequence[Build], done: Callable[[Build, BuildResult], None]) -> None:
        from tunefleet.backends.triton.builds import compile_build

        for build in builds:
            done(build, compile_build(build))

    def install(self, build_id: str, files: dict[str, bytes]) -> None:
        from tunefleet.backends.triton import builds

        builds.install(build_id, files)

    def compile_only(self, arch: str, compiled: Callable[[Resources], None]) -> None:
        from tunefleet.backends.triton import absent_device, builds

        def report(binary: Any) -> None:
            used = absent_device.registers_and_spills(binary)
            compiled(dataclasses.replace(builds.resources(binary), registers=used.registers, spills=used.spills))

        absent_device.compile_only(arch, report)

    def watch_launches(self, watcher: LaunchWatcher) -> None:
        from tunefleet.backends.triton import launches

        launches.watch(watcher)

    def pretend_device(self, arch: str) -> None:
        from tunefleet.backends.triton import absent_device, launches

        absent_device.compile_only(arch, launches.build_host_modules)

    def compile_launch(self, launch: Launch, recorded: Config | None, config: Config | None) -> None:
        from tunefleet.backends.triton import launches

        launches.compile_launch(launch, recorded, config)
