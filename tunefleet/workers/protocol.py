"""What the driver asks of workers, and what they answer. Only plain data crosses: never a tensor or user code."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunefleet.backends.base import Build
from tunefleet.model import Basis, Case, Config, Fields, Key, Outcome, Target, Timing
from tunefleet.recording.folder import Folder
from tunefleet.search_spaces.space import Space
from tunefleet.workers.sources import Sources

if TYPE_CHECKING:
    from tunefleet.runtime.catalog import Identity


@dataclass(frozen=True)
class Setup:
    """The settings that every worker of a job gets once, when it starts."""

    sources: Sources = field(default_factory=Sources)
    timeout_s: float = 60.0
    timer: str = "events"
    verbose: bool = False
    compile_timeout_s: float = 0.0  # A compile gets this or `timeout_s`, whichever is longer.


@dataclass(frozen=True)
class KernelKey:
    """A kernel at one key: the unit that has a winner."""

    kernel: str
    key: Key


TIMED_CALLS = 4  # the most calls of one kernel at one key that are timed, within one run of a workload


class Scope(enum.Enum):
    """What a trial times. It always checks the result of the workload's whole function."""

    DIRECT = enum.auto()  # the workload's function, which is itself the one kernel
    OPERATION = enum.auto()  # the workload's function, because the kernel's config affects code outside its calls
    CALLS = enum.auto()  # only the kernel's own calls within the workload's function


class Reference(enum.Enum):
    """Where the right result of a case comes from."""

    WORKLOAD = enum.auto()  # the workload's `reference`
    KERNELS = enum.auto()  # the workload's function, with each kernel replaced by a reference that it brings
    PINS = enum.auto()  # the workload's function with the pinned configs, so winners are not verified


class TrialMode(enum.Enum):
    """How much of a trial to run."""

    FULL = enum.auto()  # compile, check and time
    REVALIDATE = enum.auto()  # compile and check a config that passed in an earlier job; its final will time it


@dataclass(frozen=True)
class Replay:
    """How a case that is a recording's sample is rebuilt."""

    scaled_down: bool = False  # Its large floats are made small, because its output is otherwise not finite.


@dataclass(frozen=True)
class PinnedCase:
    """A case, with a working config for each of its kernels. A trial changes one of them and keeps the others."""

    case: Case
    pins: Mapping[KernelKey, Config] = field(default_factory=dict)
    scope: Scope = Scope.DIRECT
    reference: Reference = Reference.WORKLOAD
    tolerance: tuple[float | None, float | None] = (None, None)  # the rtol and atol of the kernels' own references
    sources: Sources | None = None  # for an earlier job's case, if this job's `Setup` lacks its workload
    replay: Replay | None = None

    @property
    def direct(self) -> bool:
        return self.scope is Scope.DIRECT

    @property
    def is_one_call(self) -> bool:
        """Whether the kernel's call is all that there is to the case, so that there is no operation to confirm."""
        return self.direct or self.replay is not None

    @property
    def times_other_kernels(self) -> bool:
        """Whether a kernel's time includes those of the case's other kernels, which run with their pins."""
        return self.scope is Scope.OPERATION and self.replay is None and len(self.pins) > 1


@dataclass(frozen=True)
class Artifact:
    """A compiled kernel, packed for a worker that does not share the cache in which it was built."""

    build: str
    backend: str
    data: bytes


# Tasks, from the driver to a worker


@dataclass(frozen=True)
class Inspect:
    """Imports a workload. The reply is its ``Signature``."""

    case: Case  # with no parameters
    kernels: bool = False  # Also list its kernels, which takes a read of all the code that it reaches.


@dataclass(frozen=True)
class Discover:
    """Finds a case's kernels, keys and spaces. The reply is ``Discovered``."""

    case: Case
    prefetch: int = 0  # Ask at once for the compiles of any space that is no larger than this.
    skip: int = 0  # how many of each kernel's first configs to pass over when looking for one that runs
    sources: Sources | None = None  # as in `PinnedCase`, to which it is passed on


@dataclass(frozen=True)
class Measure:
    """Runs a trial of each config. Each gets a ``Measured`` or a ``CompileNeeded``."""

    pinned_case: PinnedCase
    kernel_key: KernelKey
    configs: tuple[Config, ...]
    best_us: float | None = None  # A config that is far slower than this gets few samples.
    known_good: tuple[Config, ...] = ()  # These have passed, so a device that fails them is at fault.
    compile_here: bool = False  # Compile in the device's own process, instead of replying `CompileNeeded`.
    artifacts: tuple[Artifact, ...] = ()
    mode: TrialMode = TrialMode.FULL


@dataclass(frozen=True)
class Final:
    """Picks a winner. Each finalist that fails gets a ``Measured``, and the last reply is ``Decided``."""

    pinned_cases: tuple[PinnedCase, ...]
    kernel_key: KernelKey
    finalists: tuple[Config, ...]
    incumbent: Config | None = None  # It stays the winner unless another is faster by `margin`.
    margin: float = 0.01
    default: Config | None = None  # It is always timed, and wins if it is the fastest, even if it is not a finalist.
    elsewhere: Mapping[Config, tuple[float, ...]] = field(default_factory=dict)  # slowdowns on earlier jobs' cases
    calls: Mapping[Case, float] = field(default_factory=dict)  # of recorded cases, which weigh by them
    peers: tuple[Config, ...] = ()  # other valid configs, which show how the function is meant to behave
    alarms_us: Mapping[Case, float] = field(default_factory=dict)  # A winner slower than this is timed again.
    with_baseline: bool = True
    allow_threads: bool = False  # Go on even if a config leaves a thread running.
    artifacts: tuple[Artifact, ...] = ()

    @property
    def configs(self) -> list[Config]:
        """All that it times: the finalists, and then the default if it is not among them."""
        if self.default is None or self.default in self.finalists:
            return list(self.finalists)
        return [*self.finalists, self.default]


@dataclass(frozen=True)
class Confirm:
    """Checks and times a whole operation with the winners of all its kernels. The reply is ``Confirmed``."""

    pinned_case: PinnedCase
    winners: Mapping[KernelKey, Config]
    defaults: Mapping[KernelKey, Config]
    alarm_us: float = math.inf  # An operation slower than this is timed again.


@dataclass(frozen=True)
class Compile:
    """Compiles builds of one backend. Each gets a ``Built``."""

    builds: tuple[Build, ...]
    ship: bool = False  # Send the binaries back, because some device does not share this worker's cache.


@dataclass(frozen=True)
class RecordedLaunch:
    launch: str  # its id in the recording
    recorded: Config | None  # the config that it was made with


@dataclass(frozen=True)
class Tables:
    """What a child needs in order to choose configs as the served program will."""

    path: str  # of one table that has them all
    exact_only: bool
    # By name, the kernels as the program had them. One that is rebuilt, or imported with no GPU, may look otherwise.
    identities: Mapping[str, Identity]


@dataclass(frozen=True)
class ReplayedCall:
    """A sample whose kernels depend on its config in ways that only running its host code shows."""

    kernel: str
    shape: str
    sources: Sources
    tables: Tables
    only_asks: bool = False  # Nothing is run or compiled, and the reply is `Answered` unless that fails.


@dataclass(frozen=True)
class Warm:
    """Compiles part of a recording for a device that need not be there. The reply is ``Warmed``."""

    folder: Folder
    target: Target
    what: RecordedLaunch | ReplayedCall
    config: Config | None  # None: a launch as it was recorded, and a call as it would be served


@dataclass(frozen=True)
class TableVersion:
    """What one section of a table was tuned for."""

    fingerprint: str
    target: Target
    factory: str  # as in `KernelInfo`


@dataclass(frozen=True)
class Mention:
    """A file of the project that names a kernel, and so may make it or override it."""

    module: str
    path: str
    root: str  # the folder from which it is imported
    has_override: bool


@dataclass(frozen=True)
class TableKernel:
    """A kernel of a table, and where to look for it."""

    name: str
    module: str  # empty for a kernel that was given a name
    word: str  # what stands for it in source: the name of its function or its factory, or its given name
    path: str | None  # of its module, if that is the project's
    mentions: tuple[Mention, ...]
    versions: tuple[TableVersion, ...]
    namesakes: frozenset[str]  # the table's kernels that have the same plain name


@dataclass(frozen=True)
class Verify:
    """Imports some modules, with no device and no supervisor. Each kernel then gets a ``Verdict``, in order."""

    imports: tuple[str, ...]
    kernels: tuple[TableKernel, ...]


Task = Inspect | Discover | Measure | Final | Confirm | Compile | Warm


def workload_of(task: Task | None) -> str | None:
    """The address of the workload whose code a task runs, if it runs any."""
    if task is None or isinstance(task, Compile | Warm):
        return None
    if isinstance(task, Final):
        return task.pinned_cases[0].case.workload
    if isinstance(task, Measure | Confirm):
        return task.pinned_case.case.workload
    return task.case.workload


# Replies, from a worker to the driver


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
    """The parameters of a workload's input builder."""

    workload: str
    parameters: tuple[str, ...]
    required: frozenset[str]
    fractional: frozenset[str]  # the parameters that are declared as floats
    open_ended: bool  # It takes any other parameter too.
    kernels: frozenset[str]  # the kernels that its function is seen to reach
    grid: Mapping[str, list[Any]] = field(default_factory=dict)

    def cases(self, params: Mapping[str, Any]) -> list[Case]:
        """``params``, combined with each point of the workload's own grid along the axes that it leaves out."""
        axes = {name: values for name, values in self.grid.items() if name not in params}
        points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
        return [Case(self.workload, Fields(params, **point)) for point in points]


@dataclass(frozen=True)
class KernelInfo:
    """One kernel, as one case calls it."""

    kernel_key: KernelKey
    fingerprint: str
    space: Space  # less what `where` refuses, as far as that is known
    default: Config | None
    hints: tuple[Config, ...] = ()
    scope: Scope = Scope.DIRECT
    factory: str = ""  # the fingerprint of the function that made it, if one did
    # These three tell which of another tool's files are meant for it.
    is_tunable: bool = False
    function_names: tuple[str, ...] = ()  # its function's, and for a tunable the global names that its code uses
    call_key: tuple[str, ...] = ()  # the key as Triton's autotuner would list it
    declared: Space | None = None  # the space before `where`, if that is too large to list
    calls: int = 1  # in one run of the case
    is_drawn: bool = False  # `space` has only a random few of the allowed configs.


@dataclass(frozen=True)
class Discovered:
    """All that the driver needs to plan a case's trials."""

    pinned_case: PinnedCase
    kernels: tuple[KernelInfo, ...]
    basis: Basis
    flops: float | None = None
    bytes: float | None = None
    skipped: Mapping[KernelKey, str] = field(default_factory=dict)  # why, for each kernel that can't be tuned
    caveats: tuple[str, ...] = ()  # how a recorded call is tuned otherwise than it was recorded

    def pinned_for(self, kernel: KernelInfo) -> PinnedCase:
        """The case as the trials of one of its kernels run it."""
        return dataclasses.replace(self.pinned_case, scope=kernel.scope)


@dataclass(frozen=True)
class CompileNeeded:
    """A config can't run until a kernel is compiled."""

    kernel: str
    config: Config
    build: Build
    group_size: int = 1  # how many builds its backend can compile together
    wanted: bool = True  # False: it is asked for ahead of time, and no trial waits for it yet
    more: int = 0  # how many more requests of that kind are about to follow


@dataclass(frozen=True)
class Measured:
    """The result of one trial."""

    case: Case
    config: Config
    outcome: Outcome | None  # None: `where` refuses the config
    local_compiles: int = 0  # cache misses that the device's own process had to compile
    # The config raised this in a fresh child too, but it reads like a fault of the host, such as a missing compiler.
    # Only the scheduler can tell which it is, by how other configs fare.
    may_be_workers_fault: bool = False


@dataclass(frozen=True)
class Round:
    """The times of one case in a final, or in a confirmation."""

    timings: Mapping[Any, Timing]  # by config in a final
    baseline: Timing | None = None
    controls_us: tuple[float, ...] = ()  # of fixed work, which shows how fast the device was running
    disturbances: tuple[str, ...] = ()  # such as throttling, or another process on the device


@dataclass(frozen=True)
class Decided:
    """The result of a final."""

    winner: Config | None  # None: every finalist failed
    rounds: tuple[Round, ...] = ()  # one for each case
    flags: tuple[str, ...] = ()
    device_s: float = 0.0
    card: str = ""  # the physical device
    candidates: tuple[Config, ...] = ()  # the configs that might have won, the winner among them
    may_lean_on_others: bool = False  # The winner failed once the caches that other configs had filled were emptied.


@dataclass(frozen=True)
class Confirmed:
    """How a whole operation did with all its winners, and its times with them, with its defaults and as a baseline."""

    failure: str | None
    tuned: Timing | None = None
    default: Timing | None = None
    baseline: Timing | None = None
    defaults_are_faster: bool = False  # beyond noise, and the operation is right with them
    controls_us: tuple[float, ...] = ()  # these two as in a `Round`
    disturbances: tuple[str, ...] = ()
    card: str = ""  # the physical device


@dataclass(frozen=True)
class Built:
    """The result of one compile."""

    build: str
    failure: Outcome | None = None
    usable: bool = True  # False: only the device's own process can compile it
    artifact: bytes | None = None


@dataclass(frozen=True)
class Warmed:
    message: str = ""  # why it failed, if it did


@dataclass(frozen=True)
class Verdict:
    """How a table's kernel fits the code."""

    kernel: str
    causes: tuple[str | None, ...] = ()  # for each of its versions, why that does not fit; None if it does
    problem: str | None = None  # why it could not be judged
    remark: str = ""
    is_left_over: bool = False  # Its factory now makes other kernels, all of which the table has.


@dataclass(frozen=True)
class Answered:
    """The config that the tables would serve a recorded call."""

    config: Config | None
    why_none: str = ""


@dataclass(frozen=True)
class WorkloadError:
    """A case can't be tuned, whatever the config."""

    case: Case
    message: str
    exit_code: int = 2  # 1: the budget ended first; 2: the workload is wrong; 3: it needs what this worker lacks
    deadly: bool = False  # It killed the child.
    kind: str | None = None  # of the finding, if the case is sound and its key is to have no winner


@dataclass(frozen=True)
class WorkerError:
    """The worker failed, not a config. What the task left unanswered may be tried again."""

    message: str
    fatal: bool = False  # Take this worker out of the job.


@dataclass(frozen=True)
class Note:
    """Something to tell the user."""

    message: str


@dataclass(frozen=True)
class Queued(Note):
    """The task is waiting for its device's lock. It is said again each second."""

    waited_s: float = 0.0


@dataclass(frozen=True)
class Done:
    """The last reply to every task."""


Reply = (
    Hello
    | Signature
    | Discovered
    | CompileNeeded
    | Measured
    | Decided
    | Confirmed
    | Built
    | Warmed
    | WorkloadError
    | WorkerError
    | Note
    | Done
)


# From a program that is being recorded, beside `CompileNeeded`


@dataclass(frozen=True)
class KernelSeen:
    """The recording now has this kernel's definition."""

    kernel: str
    libraries: tuple[str, ...]  # the heavy ones that the program has imported


# Between a supervisor and its child


@dataclass(frozen=True)
class Identify:
    """Opens the device. The reply is ``Identified``."""


@dataclass(frozen=True)
class Identified:
    hello: Hello
    devices: int  # how many accelerators the host has


@dataclass(frozen=True)
class HealthCheck:
    """Asks for ``Healthy`` if any of some known-good configs still passes. With none, the device tests itself."""

    pinned_case: PinnedCase
    kernel_key: KernelKey
    known_good: tuple[Config, ...]


@dataclass(frozen=True)
class Healthy:
    """The health check passed."""


@dataclass(frozen=True)
class FinalistFailed:
    """Ends a final. Another finalist may be the cause, so the supervisor looks into it."""

    reply: Measured


@dataclass(frozen=True)
class LeftThreadRunning:
    """Ends a final, whose times would be skewed."""

    config: Config


@dataclass(frozen=True)
class Wait:
    """Another child is about to use the device, so this one is to hold no more than this share of its memory."""

    memory_share: float


@dataclass(frozen=True)
class Stage:
    """What the child is doing now. It restarts the deadline, and says what to blame if the child dies."""

    name: str
    config: Config | None = None
    case: Case | None = None


@dataclass(frozen=True)
class Finished:
    """The child has ended its task."""

    needs_restart: bool = False  # It has lost its device, leaked too much memory, or left a thread running.
