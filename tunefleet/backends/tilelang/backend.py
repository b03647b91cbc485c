"""TileLang as a ``Backend``. The modules that do the work import TileLang, so each is loaded on first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tunefleet.backends.base import Build, BuildResult, Launch, LaunchWatcher
from tunefleet.backends.kernel_call import KernelCall, Wrap
from tunefleet.model import Config, Resources


class TileLangBackend:
    name = "tilelang"
    title = "TileLang"
    packages: tuple[str, ...] = ("tilelang",)
    tools: tuple[str, ...] = ("nvcc", "c++")
    checked_when_serving: tuple[str, ...] = ("tilelang",)
    preload: tuple[str, ...] = ("torch", "tilelang")
    import_first = False
    group_size = 8  # Compiles for CUDA share a run of nvcc.
    interpreter_variables: Mapping[str, str] = MappingProxyType({})
    withheld_variables: tuple[str, ...] = ()

    def cache_folder(self) -> str:
        return os.environ.get("TILELANG_CACHE_DIR") or "~/.tilelang/cache"

    def tool_versions(self) -> dict[str, str | None]:
        from tunefleet.backends.tilelang import tools

        return tools.versions()

    def route_calls(self) -> None:
        from tunefleet.backends.tilelang import calls

        calls.install()

    def route_compiled_calls(self) -> None:
        """``torch.compile`` traces no TileLang kernel."""

    def on_new_server(self, old: Any) -> None:
        """Each call asks the server afresh."""

    def override(self, kernel: Any, wrap: Wrap) -> bool:
        from tunefleet.backends.tilelang import calls

        calls.install()
        return calls.override(kernel, wrap)

    def owns(self, value: Any) -> bool:
        from tunefleet.backends.tilelang import parts

        return isinstance(value, parts.KINDS)

    def bare_call(self, value: Any) -> KernelCall | None:
        from tunefleet.backends.tilelang import calls

        return calls.bare_call(value)

    def take_apart(self, value: Any) -> tuple[str, dict[str, Any]]:
        from tunefleet.backends.tilelang import parts

        return parts.take_apart(value)

    def put_together(self, kind: str, parts: Mapping[str, Any]) -> Any:
        from tunefleet.backends.tilelang.parts import put_together

        return put_together(kind, parts)

    def prepare_replay(self, device: str) -> None:
        """It needs nothing."""

    def warm_up(self) -> None:
        """Only loads the module that every child will need."""
        from tunefleet.backends.tilelang import builds  # noqa: F401

    def observe(self) -> None:
        from tunefleet.backends.tilelang import builds

        builds.observe()

    def compile_builds(self, builds: Sequence[Build], done: Callable[[Build, BuildResult], None]) -> None:
        from tunefleet.backends.tilelang.builds import compile_builds

        compile_builds(builds, done)

    def install(self, build_id: str, files: dict[str, bytes]) -> None:
        from tunefleet.backends.tilelang import builds

        builds.install(build_id, files)

    def compile_only(self, arch: str, compiled: Callable[[Resources], None]) -> None:
        from tunefleet.backends.tilelang import builds, launches

        launches.compile_only(arch, lambda kernel: compiled(builds.resources(kernel)))

    def watch_launches(self, watcher: LaunchWatcher) -> None:
        from tunefleet.backends.tilelang import launches

        launches.watch(watcher)

    def pretend_device(self, arch: str) -> None:
        from tunefleet.backends.tilelang import launches

        launches.pretend_device(arch)

    def compile_launch(self, launch: Launch, recorded: Config | None, config: Config | None) -> None:
        from tunefleet.backends.tilelang import launches

        launches.compile_launch(launch)
