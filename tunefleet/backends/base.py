"""What tunefleet needs of a compiler, and the records that pass between the two."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tunefleet.backends.kernel_call import KernelCall, Wrap
from tunefleet.model import Config, Resources, Status

# On a compiler's exception, a backend may set this attribute to the `traceback.FrameSummary` of the line at fault.
KERNEL_FRAME = "tunefleet_kernel_frame"


@dataclass(frozen=True)
class Build:
    """One compile, complete enough to be done on a host that has neither the device nor the user's code."""

    id: str  # its key in the compiler's cache
    backend: str
    payload: bytes


# A build's cache folder, or its failure, or None if only the device's own process can compile it.
BuildResult = Path | Exception | None


@dataclass(frozen=True)
class Binary:
    """A compiled kernel that was launched. Its details are fetched only when they are wanted."""

    resources: Callable[[], Resources]
    sources: Callable[[], dict[str, str]]  # generated source and IR, by file name
    uses_tensor_cores: Callable[[], bool]  # If so, its float32 products are no more precise than TF32.


@dataclass(frozen=True)
class Launch:
    """What a program has had compiled, complete enough to be compiled again on the same version of the compiler."""

    backend: str
    title: str  # for messages
    arch: str  # that it was compiled for
    code: bytes  # Launches of one kernel share this.
    arguments: bytes  # without the tensors' values
    takes_config: bool = False  # It is the launch of the call that it was made in, and can take another config.
    fixed_configs: list[str] | None = None  # the texts of those that it may take, if no code of the user's prunes them
    made_from: Any = None  # the kernel, function or module. A recording keeps only the names of its source files.


# Hears the name of a binary that has been launched. Its function describes the launch, given the call that made it.
LaunchWatcher = Callable[[str, Callable[[KernelCall | None], Launch]], None]


class CompileFailure(Exception):
    """The compiler refused a config, or found that it can't fit the device."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class LaunchReached(BaseException):
    """Ends a call that was made only to learn what it compiles. Not an ``Exception``, which user code might catch."""


class NotRunnable(BaseException):
    """``check`` has met a kernel that only a GPU can run. It is no fault of the config, and no ``Exception``."""


class Observer(Protocol):
    """A worker's child, as the backends see it. They tell it of every compile and launch in its process."""

    max_shared_bytes: int | None

    @property
    def stop_at_launch(self) -> bool:
        """Whether to compile as usual, but raise ``LaunchReached`` instead of launching."""

    def compile(self, build: Callable[[], Build | None], here: Callable[[], Any]) -> Any:
        """Called on a cache miss. Returns ``here()``, or raises in order to have ``build()`` compiled elsewhere."""

    def require_accelerator(self, advice: str) -> None:
        """Called before a kernel that needs a GPU or an NPU. Raises, with the advice, if there is none."""

    def refuse_timing(self, reason: str) -> None:
        """Called before a kernel is interpreted. Raises if the process is there to take times."""

    def launched(self, binary: Binary) -> None: ...

    def note(self, message: str) -> None:
        """Passes a message on to the user."""


class Backend(Protocol):
    """One compiler. Its attributes, ``cache_folder`` and ``tool_versions`` do not import the compiler."""

    name: str  # of its top-level module
    title: str  # for messages
    packages: tuple[str, ...]  # the distributions that can provide it
    tools: tuple[str, ...]  # the names that `tool_versions` may give
    checked_when_serving: tuple[str, ...]  # those of them whose upgrade makes a table stale
    preload: tuple[str, ...]  # what the fork server imports for a workload that uses it
    import_first: bool  # It loads quickly, and has warm-up work that can go on while torch loads.
    group_size: int  # how many builds it can compile together
    interpreter_variables: Mapping[str, str]  # These make it run kernels on the CPU. Empty if it can't.
    withheld_variables: tuple[str, ...]  # These would spoil a trial, so children do not inherit them.

    def cache_folder(self) -> str: ...

    def tool_versions(self) -> dict[str, str | None]:
        """The versions of the programs that it runs, by name."""

    def route_calls(self) -> None:
        """From now on, calls of its autotuned kernels go through ``interception.route``."""

    def route_compiled_calls(self) -> None:
        """The same for the calls that ``torch.compile`` traces. This does not import the compiler."""

    def on_new_server(self, old: Any) -> None:
        """``interception.server`` has changed, so whatever has the old one's configs built in is to be dropped."""

    def override(self, kernel: Any, wrap: Wrap) -> bool:
        """Has ``wrap`` applied to each call of the kernel. False if the kernel is not one of this compiler's."""

    def owns(self, value: Any) -> bool:
        """Whether an object is one of its kernels, or something like one that can't be pickled as it is."""

    def bare_call(self, value: Any) -> KernelCall | None:
        """A call with no arguments, which knows its kernel's names and code. None unless the object has configs."""

    def take_apart(self, value: Any) -> tuple[str, dict[str, Any]]:
        """Such an object's kind and parts, for a recording. They leave out its caches and whatever it has compiled."""

    def put_together(self, kind: str, parts: Mapping[str, Any]) -> Any:
        """The inverse of ``take_apart``. It must take what any earlier release has recorded."""

    def prepare_replay(self, device: str) -> None:
        """Does what a program must do before it launches kernels, and a recording does not show."""

    def warm_up(self) -> None:
        """Does once, in the fork server, what each child would otherwise do before its first compile."""

    def observe(self) -> None:
        """From now on, its compiles and launches are reported to ``interception.observer``."""

    def compile_builds(self, builds: Sequence[Build], done: Callable[[Build, BuildResult], None]) -> None:
        """Compiles into this host's cache, and reports each result as soon as it is known."""

    def install(self, build_id: str, files: dict[str, bytes]) -> None:
        """Puts files that were compiled on another host into this host's cache."""

    def compile_only(self, arch: str, compiled: Callable[[Resources], None]) -> None:
        """From now on, a launch in this process compiles for ``arch``, says what it would use, and runs nothing."""

    def watch_launches(self, watcher: LaunchWatcher) -> None:
        """From now on, the watcher hears of each binary that is used, whether or not its kernel has a config."""

    def pretend_device(self, arch: str) -> None:
        """From now on, a launch here fills the cache with all that it needs on ``arch``, and runs nothing."""

    def compile_launch(self, launch: Launch, recorded: Config | None, config: Config | None) -> None:
        """Compiles a launch that was made with ``recorded`` as it would be with ``config``, or with None as it was."""
