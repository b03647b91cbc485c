"""What ``tunefleet check`` asks of a child, and what the child answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tunefleet.model import Case, Config, Outcome, Target
from tunefleet.search_spaces.space import Space
from tunefleet.workers.protocol import KernelKey


@dataclass(frozen=True)
class Mode:
    """How a child treats kernels. It keeps the mode of its first task."""

    target: Target | None = None  # an absent GPU, whose spaces apply; None for the child's own device
    compile_only: bool = False  # Kernels compile for that GPU and don't run.
    as_cuda: bool = False  # The user's code is told that its tensors are on that GPU.


@dataclass(frozen=True)
class Check:
    """Checks some configs of one kernel. With no kernel, it lists the case's kernels and checks a config of each."""

    case: Case
    mode: Mode
    kernel_key: KernelKey | None = None
    configs: tuple[Config, ...] = ()
    broken: Mapping[KernelKey, frozenset[Config]] = field(default_factory=dict)  # No other kernel runs beside these.


@dataclass(frozen=True)
class Found:
    """A kernel that the case calls."""

    kernel_key: KernelKey
    space: Space
    first: Config
    is_drawn: bool  # `space` has only a random few of the allowed configs.


@dataclass(frozen=True)
class Skipped:
    """The case calls a kernel that can't be checked."""

    message: str


@dataclass(frozen=True)
class Trying:
    """What to blame if the child dies before its next ``Checked``."""

    kernel_key: KernelKey
    config: Config


@dataclass(frozen=True)
class Checked:
    """How one config did."""

    kernel_key: KernelKey
    config: Config
    outcome: Outcome | None  # None: it could not be tried here
    why_not: str = ""
    verified: bool = True  # It was compared with a reference, if it was run.
    interpreted: bool = False


@dataclass(frozen=True)
class Stopped:
    """The case can't be taken to its end here, so some of its kernels may not have been found."""

    reason: str
