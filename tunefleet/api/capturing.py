"""``tunefleet record``."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from tunefleet.api.programs import Program
from tunefleet.capture import environment
from tunefleet.errors import BadInput
from tunefleet.recording import folder

if TYPE_CHECKING:
    from tunefleet.scheduler.head_start import HeadStart
    from tunefleet.scheduler.options import Options

_POLL_S = 0.01
_IDLE_POLL_S = 1.0


@dataclass(frozen=True)
class Recorded:
    """How a command has ended."""

    code: int  # its exit code, which is negative for a signal
    was_told_to_end: bool  # `record` itself was sent SIGTERM or SIGHUP.
    head_start: HeadStart | None


@contextlib.contextmanager
def recording(
    command: Sequence[str],
    path: Path,
    *,
    with_values: bool,
    variables: Mapping[str, str | None],
    tune_with: Options | None,
    note: Callable[[str], None],
) -> Iterator[Recorded]:
    """Runs the command to its end. With ``tune_with``, compiles begin meanwhile, and go on until the block ends."""
    path = Path(os.path.abspath(path.expanduser()))
    variables = {
        **variables,
        environment.RECORDING: str(path) if _create(path, note) else None,
        environment.VALUES: "1" if with_values else None,
        environment.SPOOL: None,
        environment.CLOUDPICKLE: str(Path(cloudpickle.__file__).parents[1]),
    }
    with contextlib.ExitStack() as stack:
        head_start = None
        if tune_with is not None and tune_with.ray is None and variables[environment.RECORDING]:
            spool = stack.enter_context(tempfile.TemporaryDirectory(prefix="tunefleet-", ignore_cleanup_errors=True))
            variables[environment.SPOOL] = spool
            head_start = stack.enter_context(_head_start(Path(spool), path, tune_with))
        with Program(command, variables) as program:
            while (code := program.wait(_IDLE_POLL_S if head_start is None else _POLL_S)) is None:
                if head_start is not None:
                    head_start = _step(head_start, note)
        yield Recorded(code, program.was_told_to_end, head_start)


def _create(path: Path, note: Callable[[str], None]) -> bool:
    """False if the disk is full, which must not keep the program from running."""
    try:
        folder.create(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BadInput(f"can't write to {path}: {error.strerror}") from None
        note(f"tunefleet: nothing is recorded: can't write to {path}: {error.strerror}. The program runs as it is.")
        return False
    return True


@contextlib.contextmanager
def _head_start(spool: Path, path: Path, options: Options) -> Iterator[HeadStart]:
    from tunefleet.api.running import setup_for
    from tunefleet.scheduler.head_start import HeadStart
    from tunefleet.workers.replay import shipping
    from tunefleet.workers.sources import Sources

    sources = Sources()
    name = shipping.name_for(sources, str(path))
    sources.recordings[name] = folder.Folder(str(path))
    head_start = HeadStart(spool, name, setup_for(sources, options), options)
    try:
        yield head_start
    finally:
        if head_start.pool is not None:
            head_start.pool.close()


def _step(head_start: HeadStart, note: Callable[[str], None]) -> HeadStart | None:
    """None if it has failed. This process must outlive the program, which would be killed with it."""
    try:
        head_start.step()
    except Exception as error:
        note(f"tunefleet: nothing is compiled until the program has ended: {error}")
        if head_start.pool is not None:
            head_start.pool.close()
        return None
    return head_start
