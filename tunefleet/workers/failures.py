"""Sorts exceptions into a config's statuses and the machine's faults."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator

from tunefleet.backends.hooks import CompileFailure
from tunefleet.model import Status

_MESSAGE_CHARACTERS = 2000
_MACHINE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE)
_MACHINE = re.compile(
    r"No space left on device|Disk quota exceeded|Read-only file system|Stale file handle|Too many open files"
    r"|Failed to find C compiler|requires a C\+\+ compiler|Cannot find ptxas|libcuda\.so cannot|Python\.h: No such file"
    r"|CUDA_HOME\W+(environment variable )?(is )?not (set|found)"
    r"|Cannot find cuda path|No such file or directory: '[^']*(nvcc|ptxas|g\+\+|gcc|clang)[^']*'"
    r"|ASCEND_HOME_PATH|BISHENG_HOME|driver version is insufficient|CUDA-capable device\(s\) is/are busy"
)
_DEVICE_BROKEN = re.compile(
    r"uncorrectable (ECC|NVLink)|fallen off the bus|UCE ERROR|MULTI BIT ECC|\b(507033|507899)\b"
)
_CONTEXT_LOST = re.compile(
    r"illegal (memory access|instruction)|misaligned address|device-side assert|unspecified launch failure"
    r"|ILLEGAL_(ADDRESS|INSTRUCTION)|error code is 5070(14|15|17|18|34|35|46)|The process exits for this inner error"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|\b207001\b", re.IGNORECASE)
_TOO_LARGE = re.compile(
    r"out of resource|too much shared|allowed dynamic shared memory|too many resources requested|OUT_OF_RESOURCES"
    r"|Insufficient registers|Register allocation failed|overflow, requires|Z3 loop scheduling failed|coreDim"
    r"|grid should be less than 65536"
)
_COMPILER_ERRORS = {"CompilationError", "MLIRCompilationError", "PTXASError"}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__


def _text(error: BaseException) -> str:
    return "\n".join(f"{type(link).__name__}: {link}" for link in _chain(error))


def device_broken(error: BaseException) -> bool:
    return bool(_DEVICE_BROKEN.search(_text(error)))


def machine_fault(error: BaseException) -> bool:
    by_number = any(isinstance(link, OSError) and link.errno in _MACHINE_ERRNOS for link in _chain(error))
    return by_number or device_broken(error) or bool(_MACHINE.search(_text(error)))


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(_text(error)))


def status_of(error: BaseException, compiling: bool) -> Status:
    if isinstance(error, CompileFailure):
        return error.status
    text = _text(error)
    kinds = {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}
    if _CONTEXT_LOST.search(text):
        return Status.CRASHED
    if "OutOfResources" in kinds or out_of_memory(error) or _TOO_LARGE.search(text):
        return Status.OUT_OF_RESOURCES
    return Status.COMPILE_ERROR if compiling or kinds & _COMPILER_ERRORS else Status.ERROR


def message_of(error: BaseException) -> str:
    """The cause on the first line, and then what fits of the rest. Compilers put theirs after pages of source."""
    *_, root = _chain(error)
    text = str(getattr(root, "error_message", None) or root).strip()
    diagnosis = re.search(r"^.*\b(error|fatal)\s*:.*$", text, re.MULTILINE) if text.count("\n") > 8 else None
    if diagnosis:
        text = text[diagnosis.start() :]
    if not isinstance(root, CompileFailure):
        text = f"{type(root).__name__}: {text}" if text else type(root).__name__
    if root is not error or getattr(root, "error_message", None):
        text += f"\n{error}"
    return text[:_MESSAGE_CHARACTERS]
