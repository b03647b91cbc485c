"""What the driver asks of workers, and what they answer. Only plain data crosses: never a tensor or user code."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunefleet.backends.hooks import Build
from tunefleet.model import Basis, Case, Config, Fields, Key, Outcome, Target, Timing
from tunefleet.search_spaces.space import Space
from tunefleet.workers.sources import Sources


@dataclass(frozen=True)
class Setup:
    """What holds for a whole job."""

    sources: Sources = field(default_factory=Sources)
    timeout_s: float = 60.0
    timer: str = "events"
    verbose: bool = False
    compile_timeout_s: float = 0.0  # where it is longer


@dataclass(frozen=True)
class Site:
    """A kernel at one key: the unit that has a winner."""

    kernel: str
    key: Key


@dataclass(frozen=True)
class Scene:
    """A case, with the configs that its kernels run while one of them is being varied."""

    case: Case
    pins: Mapping[Site, Config] = field(default_factory=dict)
    direct: bool = True  # the workload's function is the one kernel
    time_whole: bool = True  # time the workload's function, and not only the kernel's calls
    own_references: bool = False  # the workload has no reference, but each of its kernels has
    tolerance: tuple[float | None, float | None] = (None, None)  # their rtol and atol


@dataclass(frozen=True)
class Artifact:
    build: str
    backend: str
    data: bytes


# Tasks


@dataclass(frozen=True)
class Inspect:
    """Asks for a workload's signature."""

    case: Case  # with no parameters
    kernels: bool = False  # Finding them reads all the code that it reaches.


@dataclass(frozen=True)
class Describe:
    case: Case
    prefetch: int = 0  # ask at once for the compiles of any space that is no larger than this
    skip: int = 0  # how many of each kernel's first configs to pass over when looking for one that runs


@dataclass(frozen=True)
class Measure:
    scene: Scene
    site: Site
    configs: tuple[Config, ...]
    best_us: float | None = None
    witnesses: tuple[Config, ...] = ()  # known to be good, so a device that fails them is at fault
    compile_here: bool = False
    artifacts: tuple[Artifact, ...] = ()
    again: bool = (
        False  # the configs passed in an earlier job: compile and validate them, and leave timing to the final
    )


@dataclass(frozen=True)
class Final:
    scenes: tuple[Scene, ...]
    site: Site
    finalists: tuple[Config, ...]
    incumbent: Config | None = None
    margin: float = 0.01
    default: Config | None = None  # timed for comparison, whether or not it is a finalist
    elsewhere: Mapping[Config, tuple[float, ...]] = field(default_factory=dict)  # slowdowns on the key's other cases
    peers: tuple[Config, ...] = ()  # other valid configs, which show how the function is meant to behave
    alarms_us: Mapping[Case, float] = field(default_factory=dict)  # a winner slower than this is timed again
    with_baseline: bool = True
    artifacts: tuple[Artifact, ...] = ()


@dataclass(frozen=True)
class Confirm:
    """Checks and times a whole operation with the winners of all its kernels."""

    scene: Scene
    winners: Mapping[Site, Config]
    defaults: Mapping[Site, Config]


@dataclass(frozen=True)
class Compile:
    builds: tuple[Build, ...]
    ship: bool = False


@dataclass(frozen=True)
class Check:
    case: Case
    arch: str | None = None  # compile for this architecture, and launch nothing


Task = Check | Inspect | Describe | Measure | Final | Confirm | Compile


def workload_of(task: Task | None) -> str | None:
    if isinstance(task, Measure | Confirm | Final):
        return (task.scenes[0] if isinstance(task, Final) else task.scene).case.workload
    return None if task is None or isinstance(task, Compile) else task.case.workload


# Replies


@dataclass(frozen=True)
class Hello:
    """A worker is ready. One without a target only compiles."""

    host: str
    cache: str  # equal for workers that share compile caches
    toolchain: Fields
    cpu: str
    target: Target | None = None
    device_id: str = ""


@dataclass(frozen=True)
class Signature:
    workload: str
    parameters: tuple[str, ...]
    required: frozenset[str]
    fractional: frozenset[str]  # the parameters that are declared as floats
    open_ended: bool  # it takes any other parameter too
    kernels: frozenset[str]  # those that its function is seen to reach
    grid: Mapping[str, list[Any]] = field(default_factory=dict)

    def cases(self, params: Mapping[str, Any]) -> list[Case]:
        """One for each value of whatever the workload's own grid has and ``params`` leaves out."""
        axes = {name: values for name, values in self.grid.items() if name not in params}
        points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
        return [Case(self.workload, Fields(params, **point)) for point in points]


@dataclass(frozen=True)
class SiteInfo:
    site: Site
    fingerprint: str
    space: Space
    default: Config | None
    hints: tuple[Config, ...] = ()
    time_whole: bool = True


@dataclass(frozen=True)
class Described:
    scene: Scene
    sites: tuple[SiteInfo, ...]
    basis: Basis
    flops: float | None = None
    bytes: float | None = None


@dataclass(frozen=True)
class Needs:
    """A config can't run until a kernel is compiled."""

    kernel: str
    config: Config
    build: Build
    group_size: int = 1
    wanted: bool = True  # False: no trial waits for it yet
    more: int = 0  # how many like it are about to follow


@dataclass(frozen=True)
class Measured:
    case: Case
    config: Config
    outcome: Outcome | None  # None: `where` refuses the config
    local_compiles: int = 0


@dataclass(frozen=True)
class Round:
    """The times of one case in a final."""

    timings: Mapping[Config, Timing]
    baseline: Timing | None = None
    controls_us: tuple[float, ...] = ()
    disturbances: tuple[str, ...] = ()


@dataclass(frozen=True)
class Decided:
    winner: Config | None
    rounds: tuple[Round, ...] = ()
    flags: tuple[str, ...] = ()
    device_s: float = 0.0
    card: str = ""


@dataclass(frozen=True)
class Confirmed:
    failure: str | None
    tuned: Timing | None = None
    default: Timing | None = None
    baseline: Timing | None = None


@dataclass(frozen=True)
class Checked:
    site: Site
    configs: int
    config: Config
    outcome: Outcome
    verified: bool


@dataclass(frozen=True)
class Built:
    build: str
    failure: Outcome | None = None
    usable: bool = True  # False: only the device's own process can compile it
    artifact: bytes | None = None


@dataclass(frozen=True)
class Mistake:
    """A case can't be tuned, whatever the config."""

    case: Case
    message: str
    exit_code: int = 2
    deadly: bool = False  # it took the child with it


@dataclass(frozen=True)
class Fault:
    """The machine failed, not a config. What the task left unanswered may be tried again."""

    message: str
    fatal: bool = False  # take this worker out of the job


@dataclass(frozen=True)
class Note:
    """Something to tell the user."""

    message: str


@dataclass(frozen=True)
class Done:
    """The last reply to every task."""


Reply = (
    Hello
    | Signature
    | Described
    | Needs
    | Measured
    | Decided
    | Confirmed
    | Checked
    | Built
    | Mistake
    | Fault
    | Note
    | Done
)


# Between a supervisor and its child


@dataclass(frozen=True)
class Identify:
    pass


@dataclass(frozen=True)
class Identified:
    hello: Hello
    devices: int


@dataclass(frozen=True)
class Vouch:
    """Asks whether any of some known-good configs still passes, or with none, the device's own test."""

    scene: Scene
    site: Site
    witnesses: tuple[Config, ...]


@dataclass(frozen=True)
class Vouched:
    pass


@dataclass(frozen=True)
class Stage:
    """Starts a deadline, and says what to blame if the child dies."""

    name: str
    config: Config | None = None
    case: Case | None = None


@dataclass(frozen=True)
class Finished:
    worn: bool = False  # the child should be replaced
