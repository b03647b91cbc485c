"""One process's part of a recording: the shapes that it has called, and how often."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tunefleet.recording.contents import COUNT


class CannotWrite(Exception):
    """The recording can't be written to. An ``OSError`` could also come from the user's code."""


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(error.strerror) from None


def _open_existing(path: str, flags: int) -> int:
    """If the recording has been moved, a new file would be one without its fellows."""
    return os.open(path, flags & ~os.O_CREAT)


class ProcessLog:
    """Holds the process's counts, which are mapped from their file. So they are right however the process ends.

    The recorder calls it under its lock. Every method may raise ``CannotWrite``.
    """

    def __init__(self, recording: Path) -> None:
        self._stem = recording / "processes" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        self._has_files = False
        self._slots = 0  # in the file
        self._used = 0
        self._last_chunk = memoryview(b"").cast("q")

    def _open(self, suffix: str) -> BinaryIO:
        if not self._has_files:
            self._stem.parent.mkdir(exist_ok=True)
            for each in ("counts", "jsonl", "launches"):
                Path(f"{self._stem}.{each}").touch()
            self._has_files = True
        return open(f"{self._stem}.{suffix}", "a+b", opener=_open_existing)

    def add_shape(self, line: Mapping[str, Any]) -> memoryview:
        """Returns its counter, which has one item."""
        if self._used == self._slots:
            self._grow()
        self.add_line({**line, "slot": self._used})
        start = self._used - (self._slots - len(self._last_chunk))
        self._used += 1
        return self._last_chunk[start : start + 1]

    def add_line(self, line: Mapping[str, Any], suffix: str = "jsonl") -> None:
        with writing(), self._open(suffix) as log:
            log.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")

    def _grow(self) -> None:
        """The file doubles. Its zeros are written now, because a full disk would kill a process that maps a hole."""
        offset = self._slots * COUNT.size
        size = max(offset, mmap.ALLOCATIONGRANULARITY)
        with writing(), self._open("counts") as counts:
            counts.write(bytes(size))
            counts.flush()
            self._last_chunk = memoryview(mmap.mmap(counts.fileno(), size, offset=offset)).cast("q")
        self._slots += len(self._last_chunk)
