"""A log of the keys that were served but not tuned, with counts, for a later sweep to tune.

The file has one JSON object on a line. Any number of processes may share it.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import warnings
from typing import Any

from tunefleet import lock_files
from tunefleet.model import Key, canonical

MAX_KEYS = 5000  # in memory, and in the file
# Keys that have been tuned keep their counts, so a full file saves this share for keys that are being missed now.
_RECENT_SHARE = 0.2
_FLUSH_DELAY_S = 2.0


class MissLog:
    """Holds the counts that are not yet in the file.

    Any serving thread adds to them, which costs a dict update. A short-lived writer thread moves them to the file.
    """

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # The parent writes what it has counted.

    def _reset(self) -> None:
        self._counts: dict[str, int] = {}
        self._lock = threading.Lock()
        self._writer: threading.Thread | None = None

    @staticmethod
    def name(kernel: str, key: Key, device: str, arch: str) -> str:
        """The text that identifies a miss, to pass to ``count``."""
        return canonical(dict(kernel=kernel, key=key, device=device, arch=arch))

    def count(self, name: str) -> None:
        with self._lock:
            if name in self._counts or len(self._counts) < MAX_KEYS:
                self._counts[name] = self._counts.get(name, 0) + 1
            if self._writer is None:
                # Not a daemon, so the program waits for the last write before it exits.
                self._writer = threading.Thread(target=self._write_soon, name="tunefleet-misses", daemon=False)
                with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                    self._writer.start()

    def _write_soon(self) -> None:
        threading.main_thread().join(_FLUSH_DELAY_S)  # This returns early when the program ends.
        self.flush()

    def flush(self) -> None:
        with self._lock:
            counts = self._counts
            self._counts = {}
            self._writer = None
        try:
            if counts:
                self._merge(counts)
        except OSError as error:
            warnings.warn(f"tunefleet can't write {self._path}: {error.strerror}", stacklevel=1)

    def _merge(self, counts: dict[str, int]) -> None:
        """Adds counts to those in the file, and replaces it in one step so that a reader never sees half of it."""
        recent = set(counts)
        with lock_files.holding(f"{self._path}.lock"):
            for miss in read_misses(self._path):
                count = miss.pop("count")
                name = canonical(miss)
                counts[name] = counts.get(name, 0) + count
            kept = _to_keep(counts, recent)
            with open(f"{self._path}.part", "w", encoding="utf-8") as file:
                file.writelines(json.dumps({**json.loads(name), "count": count}) + "\n" for name, count in kept)
            os.replace(f"{self._path}.part", self._path)


def _to_keep(counts: dict[str, int], recent: set[str]) -> list[tuple[str, int]]:
    """As many as the file may have, the commonest first."""
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    safe = MAX_KEYS - int(_RECENT_SHARE * MAX_KEYS)
    dropped = set(sorted(ranked[safe:], key=lambda item: item[0] not in recent)[MAX_KEYS - safe :])
    return [item for item in ranked if item not in dropped]


def read_misses(path: str) -> list[dict[str, Any]]:
    """The misses in a log, or none if there is no file. Lines that are not misses are skipped."""
    misses = []
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                miss = json.loads(line)
                if isinstance(miss["kernel"], str) and isinstance(miss["key"], dict) and type(miss["count"]) is int:
                    misses.append(miss)
    return misses
