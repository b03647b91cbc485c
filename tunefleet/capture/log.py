"""One process's part of a recording: the shapes that it has called, and how often."""

from __future__ import annotations

import json
import mmap
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunefleet.recording.contents import COUNT


class ProcessLog:
    """Holds the process's counts, which are mapped from their file. So they are right however the process ends.

    The recorder calls it under its lock. Every method may raise ``OSError``.
    """

    def __init__(self, recording: Path) -> None:
        self._stem = recording / "processes" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        self._slots = 0  # in the file
        self._used = 0
        self._last_chunk = memoryview(b"").cast("q")

    def add_shape(self, line: Mapping[str, Any]) -> memoryview:
        """Returns its counter, which has one item."""
        if self._used == self._slots:
            self._grow()
        self.add_line({**line, "slot": self._used})
        start = self._used - (self._slots - len(self._last_chunk))
        self._used += 1
        return self._last_chunk[start : start + 1]

    def add_line(self, line: Mapping[str, Any], suffix: str = "jsonl") -> None:
        self._stem.parent.mkdir(exist_ok=True)
        with open(f"{self._stem}.{suffix}", "a", encoding="ascii") as log:
            log.write(json.dumps(line, separators=(",", ":")) + "\n")

    def _grow(self) -> None:
        """The file doubles. Its zeros are written now, because a full disk would kill a process that maps a hole."""
        offset = self._slots * COUNT.size
        size = max(offset, mmap.ALLOCATIONGRANULARITY)
        self._stem.parent.mkdir(exist_ok=True)
        with open(f"{self._stem}.counts", "a+b") as counts:
            counts.write(bytes(size))
            counts.flush()
            self._last_chunk = memoryview(mmap.mmap(counts.fileno(), size, offset=offset)).cast("q")
        self._slots += len(self._last_chunk)
