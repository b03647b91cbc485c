"""Is a failure the config's fault, the workload's, or the worker's? Every such decision is made here.

The answer decides what happens next:

- A config's fault is stored as a failed trial, and the search goes on.
- A workload's fault ends the tuning of its case, and nothing is stored against any config.
- A worker's fault (its host, its compilers or its device) stores nothing. The work is tried again, and a worker that
  keeps failing is taken out of the job.

The evidence comes from three places, which are the three parts of this file: an exception in the child, the child's
failures and death as its supervisor sees them, and the pattern of failures that the scheduler sees across workers.
"""

from __future__ import annotations

import enum
import errno
import os
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefleet.backends.base import KERNEL_FRAME, CompileFailure
from tunefleet.errors import BadInput, TunefleetError, Unavailable
from tunefleet.model import Outcome, Status
from tunefleet.runtime.fingerprint import is_installed
from tunefleet.workers.protocol import Stage


class Culprit(enum.Enum):
    CONFIG = enum.auto()
    WORKLOAD = enum.auto()
    WORKER = enum.auto()


# An exception in the child

_MACHINE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE)
_DISK_FAULT = re.compile(
    r"No space left on device|Disk quota exceeded|Read-only file system|Stale file handle|Too many open files"
)
_MISSING_TOOL = re.compile(
    r"Failed to find C compiler|requires a C\+\+ compiler|Cannot find ptxas|libcuda\.so cannot|Python\.h: No such file"
    r"|CUDA_HOME\W+(environment variable )?(is )?not (set|found)"
    r"|Cannot find cuda path|No such file or directory: '[^']*(nvcc|ptxas|g\+\+|gcc|clang)[^']*'"
    r"|ASCEND_HOME_PATH|BISHENG_HOME|driver version is insufficient|CUDA-capable device\(s\) is/are busy"
)
# The numbers in these patterns are error codes of Ascend's runtime.
_DEVICE_BROKEN = re.compile(
    r"uncorrectable (ECC|NVLink)|fallen off the bus|UCE ERROR|MULTI BIT ECC|error code is (507033|507899)\b"
)
_CONTEXT_LOST = re.compile(
    r"illegal (memory access|instruction)|misaligned address|device-side assert|unspecified launch failure"
    r"|ILLEGAL_(ADDRESS|INSTRUCTION)|error code is 5070(14|15|17|18|34|35|46)|The process exits for this inner error"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|error code is 207001\b", re.IGNORECASE)
_TOO_LARGE = re.compile(
    r"out of resource|too much shared|allowed dynamic shared memory|too many resources requested|OUT_OF_RESOURCES"
    r"|Insufficient registers|Register allocation failed|overflow, requires|Z3 loop scheduling failed|coreDim"
    r"|grid should be less than 65536"
)
_COMPILER_ERRORS = {"CompilationError", "MLIRCompilationError", "PTXASError"}
# As nvcc, ptxas, g++ and MLIR write them. A line that ends at the colon, as "Compilation error:" does, is a heading.
_ERROR_LINE = re.compile(r"^.{0,500}?\b(?:error|fatal)(?: #\S+)? *: *\S.*(?:\n +\S.*)?", re.MULTILINE)
_ERROR_LINES_KEPT = 5
_LINES_OF_A_MESSAGE = 4  # A longer text may be a compiler's output.
_OUR_FOLDER = re.escape(str(Path(__file__).parents[1]))
_NOT_USERS_CODE = re.compile(
    rf"^<|^{_OUR_FOLDER}/(?!kernels/)|^{re.escape(os.path.dirname(os.__file__))}/(?!site-packages)|/(torch|triton|tilelang|tvm_ffi)/"
)
_HEADLINE_CHARACTERS = 800
_LONGEST_CHAIN = 8
_MESSAGE_CHARACTERS = 2000
_READ_CHARACTERS = 200_000  # of an error's text: half from its start, and half from its end


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, its cause, that one's cause and so on."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__


def text_of(error: object) -> str:
    """``str(error)``, cut to a bounded length. It never raises."""
    try:
        text = str(error)
    except Exception:
        return "(its message can't be shown)"
    if len(text) <= _READ_CHARACTERS:
        return text
    return f"{text[: _READ_CHARACTERS // 2]}\n...\n{text[-_READ_CHARACTERS // 2 :]}"


def _text(error: BaseException) -> str:
    return "\n".join(f"{type(link).__name__}: {text_of(link)}" for link in _chain(error))


def device_broken(error: BaseException) -> bool:
    """Whether the error reports a fault of the hardware, which a new process would meet too."""
    return bool(_DEVICE_BROKEN.search(_text(error)))


def machine_fault(error: BaseException) -> bool:
    """Whether the error reads like the worker's: a broken device, a full disk or a missing compiler.

    A config can raise such an error too. So one from a config's run is only suspected, until the host fails a test of
    its own or the scheduler sees other configs fail alike.
    """
    has_errno = any(isinstance(link, OSError) and link.errno in _MACHINE_ERRNOS for link in _chain(error))
    return has_errno or bool(_DISK_FAULT.search(_text(error))) or _tool_or_device_fault(error)


def _tool_or_device_fault(error: BaseException) -> bool:
    return device_broken(error) or bool(_MISSING_TOOL.search(_text(error)))


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "tunefleet"


def _is_signal(error: BaseException) -> bool:
    """Whether this is no failure, but how tunefleet stops the user's code half-way, as on a miss of the build cache."""
    return not isinstance(error, Exception) and _is_ours(type(error).__module__)


def _raised_by_us(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not frames or _is_ours(frames[-1].f_globals.get("__name__"))


def may_be_workers(error: BaseException) -> bool:
    """Whether an error from a config's run is only stored once other configs have shown that the worker is sound."""
    return isinstance(error, Unavailable) or machine_fault(error)


def surely_not_configs(error: BaseException, disks_are_sound: Callable[[], bool]) -> bool:
    """Whether an error from a config's run says nothing about the config."""
    if _is_signal(error) or (isinstance(error, Unavailable) and _raised_by_us(error)):
        return True
    return machine_fault(error) and not disks_are_sound()


def is_set_ups_mistake(error: BaseException, disks_are_sound: Callable[[], bool]) -> bool:
    """Whether an error from a workload's import, builder or reference is that code's own.

    Such code may fill a disk that only it uses, so an error about a disk is the worker's only if the worker's fail.
    """
    if _is_signal(error) or (isinstance(error, TunefleetError) and not isinstance(error, BadInput)):
        return False
    if isinstance(error, KeyboardInterrupt):  # `repro` runs this code in the user's terminal.
        return False
    if _tool_or_device_fault(error):
        return False
    return not machine_fault(error) or disks_are_sound()


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(_text(error)))


def host_could_cause(error: BaseException) -> bool:
    """For code that is not a config's run, such as a compile or a check, being short of memory is the host's fault."""
    return machine_fault(error) or out_of_memory(error)


def status_of(error: BaseException, compiling: bool) -> Status:
    """The status of a trial whose config raised this error."""
    if isinstance(error, CompileFailure):
        return error.status
    text = _text(error)
    class_names = {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}
    if _CONTEXT_LOST.search(text):
        return Status.CRASHED
    if "OutOfResources" in class_names or out_of_memory(error) or _TOO_LARGE.search(text):
        return Status.OUT_OF_RESOURCES
    if compiling or class_names & _COMPILER_ERRORS:
        return Status.COMPILE_ERROR
    return Status.ERROR


def _users_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The last line of the user's own on the way to an error, or else the last of a library that is no compiler."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not _NOT_USERS_CODE.search(frame.filename)]
    own = [frame for frame in theirs if not is_installed(frame.filename)]
    return next(reversed(own or theirs), None)


def _errors_first(text: str) -> str:
    """A compiler's output, from its errors on. Each keeps the line of source that follows it."""
    errors = dict.fromkeys(found[0].strip() for found in _ERROR_LINE.finditer(text))
    return "\n".join([*errors][:_ERROR_LINES_KEPT]) or text


def message_of(error: BaseException) -> str:
    """The cause on the first line, then the user's line that led to it, and then what fits of the rest."""
    *_, root = _chain(error)
    short_message = vars(root).get("error_message")  # Triton keeps the cause there, without the source around it.
    text = text_of(short_message or root).strip()
    if text.count("\n") > _LINES_OF_A_MESSAGE:
        text = _errors_first(text)
    if not isinstance(root, CompileFailure):
        text = f"{type(root).__name__}: {text}" if text else type(root).__name__
    in_kernel = vars(error).get(KERNEL_FRAME)
    headline, _, rest = text.partition("\n")
    parts = [headline[:_HEADLINE_CHARACTERS], rest[:_HEADLINE_CHARACTERS]]
    if not isinstance(root, CompileFailure) and (frame := in_kernel or _users_frame(root) or _users_frame(error)):
        parts.insert(1, f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}')
    if root is not error or short_message:
        parts.append(text_of(error))
    return "\n".join(filter(None, parts))[:_MESSAGE_CHARACTERS]


# The child, as its supervisor sees it

# The stages in which only the workload's own set-up runs, and how messages name them.
WORKLOAD_STAGES = {"import": "importing the workload", "inputs": "building the inputs", "reference": "the reference"}


@dataclass(frozen=True)
class Death:
    """How a child ended in the middle of a task."""

    stage: Stage  # the last one that it announced
    cause: str
    late: bool = False  # It was killed for running past its deadline.
    external: bool = False  # Something else may have killed it, such as the system when short of memory.


def is_configs_stage(name: str) -> bool:
    """Whether a death in this stage counts against the config that is being tried."""
    return name not in WORKLOAD_STAGES and name != "queue"


def for_death(death: Death) -> Culprit:
    if death.stage.config is not None:
        return Culprit.CONFIG
    if death.stage.name in WORKLOAD_STAGES and not death.external:
        return Culprit.WORKLOAD
    return Culprit.WORKER


def came_before_any_kernel(death: Death) -> bool:
    return death.stage.name == "start" or death.stage.name in WORKLOAD_STAGES


def build_surely_caused(death: Death, *, builds: int, fresh_child: bool) -> bool:
    """Whether a compile worker's death needs no second try. A crash may come from an earlier build; a timeout can't."""
    return builds == 1 and not death.external and (fresh_child or death.late)


def outcome_of(death: Death) -> Outcome:
    """What is stored for a config that killed its child."""
    if death.late:
        return Outcome(Status.TIMEOUT, death.cause)
    if death.stage.name == "compile":
        return Outcome(Status.COMPILE_ERROR, death.cause)
    return Outcome(Status.CRASHED, death.cause)


TRIALS_REPLAYED = 8  # of those before a failure, to see whether they cause it
REPEATS_TO_CLEAR = 16  # checks that a config must pass alone, once it has been wrong after others


class ChildState(enum.IntEnum):
    """How far a child can be trusted. A config can leave a library's cached workspace dirty for those after it."""

    FRESH = enum.auto()  # No config has run in it.
    USED = enum.auto()
    SPOILT = enum.auto()  # A config has failed while running in it. No final is held in such a child.


def _kernel_ran(status: Status) -> bool:
    return status not in (Status.COMPILE_ERROR, Status.OUT_OF_RESOURCES)


def state_after(failure: Status) -> ChildState:
    return ChildState.SPOILT if _kernel_ran(failure) else ChildState.USED


def earlier_config_could_cause(failure: Status, child_was: ChildState, *, ended: bool) -> bool:
    """Whether a failure must be confirmed in a fresh child. ``ended``: it cost the child its life, device or memory."""
    return child_was is not ChildState.FRESH and (ended or _kernel_ran(failure))


def may_be_a_race(failure: Status, child_was: ChildState) -> bool:
    """Whether passes in a fresh child clear a config only if the earlier trials are shown to make it fail.

    After another config's failure, that is explanation enough.
    """
    return failure is Status.WRONG and child_was is not ChildState.SPOILT


def device_could_cause(status: Status) -> bool:
    """Whether a bad device could give a sound config this status. A compile does not use the device."""
    return status not in (Status.OK, Status.COMPILE_ERROR)


def failed_health_check_convicts(known_good: int) -> bool:
    """Whether a device is at fault once a fresh child has failed all of this many known-good configs.

    With none, it has failed its own test. One config alone proves nothing: it may have a race, and have passed by luck.
    """
    return known_good != 1


# Failures as the scheduler sees them

_WORKER_ERRORS_IN_A_ROW = 3
_DISAGREEMENTS = 2
_DEATHS_IN_SET_UP = 2
# How many distinct configs must raise the same host-like error, with no pass after them, for it to be the worker's.
_SHARING_AT_THE_END = 3
_SHARING_AT_ANY_TIME = 8
_PARTICULARS = re.compile(r"'[^']*'|\S*/\S+|\d+")  # quoted names, paths and numbers


def needs_second_opinion(status: Status, *, known_good: int, devices: int) -> bool:
    """Whether a failed trial should run on another device before it is stored.

    With two known-good configs, the supervisor's health check has already shown that the device is sound.
    """
    return device_could_cause(status) and known_good < 2 and devices > 1


def device_is_unreliable(disagreements: int) -> bool:
    """``disagreements``: how many configs have failed on this device and then passed on another."""
    return disagreements >= _DISAGREEMENTS


def overturns_stored_pass(status: Status) -> bool:
    """Whether this failure replaces a pass from an earlier job. A busy host or card can cause the two that don't."""
    return status not in (Status.TIMEOUT, Status.OUT_OF_RESOURCES)


def workload_is_broken(deaths: int) -> bool:
    """``deaths``: how many children a workload has killed while it was being imported or set up."""
    return deaths >= _DEATHS_IN_SET_UP


def for_worker_errors(
    streak: Sequence[str | None], *, fatal: bool, other_victims: Collection[str], devices: int, workloads: int
) -> Culprit | None:
    """Who is behind a worker's errors. None means that it is too early to say.

    Args:
        streak: for each error since the worker last finished a task cleanly, the workload that it was running.
        fatal: the latest error says that the worker can't go on.
        other_victims: the other workers that were dropped while running the latest error's workload.
        devices: how many devices the target has left, this one included.
        workloads: how many workloads the job has.
    """
    if fatal:
        return Culprit.WORKER
    if len(streak) < _WORKER_ERRORS_IN_A_ROW:
        return None
    if is_one_workloads_streak(streak, workloads) and workload_is_likelier(other_victims, devices=devices):
        return Culprit.WORKLOAD
    return Culprit.WORKER


def workload_is_likelier(other_victims: Collection[str], *, devices: int) -> bool:
    """Once one workload of several has stopped a second worker, or would stop the last, it is the likelier cause."""
    return bool(other_victims) or devices == 1


def cause_of(message: str) -> str:
    """The same text for errors that differ only in their particulars, such as the name of a temporary file."""
    return _PARTICULARS.sub("", message.partition("\n")[0])


def too_many_share_a_cause(configs: int) -> bool:
    """Whether this many configs in a row that raise one host-like error convict the worker, with more still to run."""
    return configs >= _SHARING_AT_ANY_TIME


def for_shared_cause(configs: int, *, others_fared_differently: bool) -> Culprit:
    """Who is behind a host-like error that this many configs raised last, when their study has nothing else to run."""
    if configs < _SHARING_AT_THE_END and others_fared_differently:
        return Culprit.CONFIG
    return Culprit.WORKER


def is_one_workloads_streak(streak: Sequence[str | None], workloads: int) -> bool:
    """Whether, in a job of several workloads, all of these errors came while the same one was running."""
    return workloads > 1 and streak[-1] is not None and len(set(streak)) == 1
