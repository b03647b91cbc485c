"""Speeds up importing libraries that have no ``.pyc`` files, as in an image built with uv or PYTHONDONTWRITEBYTECODE.

Python then compiles thousands of files one by one, in every process. Here, helpers on the spare cores compile the files
around each one that is imported. All results go to a temporary file, which the fork server and its children share.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import hashlib
import importlib.machinery
import marshal
import os
import struct
import tempfile
import types
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tunefleet.runtime.fingerprint import is_installed

_HEADER = struct.Struct("16sII")  # of a record: its key, and its code's length and checksum
_MOST_HELPERS = 8
_MOST_SUBFOLDERS = 100  # A folder with more is a catalogue, such as of models, of which a program imports a few.

_Loader = importlib.machinery.SourceFileLoader
_stock_source_to_code = _Loader.source_to_code


def _key(path: str, source: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path) + b"\0" + source).digest()[:16]


class _Records:
    """Compiled modules, in a file with no name. Every process that inherits it may append to it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self._places: dict[bytes, tuple[int, int, int]] = {}  # by key: the code's offset, length and checksum
        self._read_to = 0

    def add(self, key: bytes, code: types.CodeType) -> None:
        data = marshal.dumps(code)
        with contextlib.suppress(OSError):  # A full disk only costs time.
            self._file.write(_HEADER.pack(key, len(data), zlib.crc32(data)) + data)

    def has(self, key: bytes) -> bool:
        descriptor, offset = self._file.fileno(), self._read_to
        while len(header := os.pread(descriptor, _HEADER.size, offset)) == _HEADER.size:
            found, length, checksum = _HEADER.unpack(header)
            self._places[found] = (offset + _HEADER.size, length, checksum)
            offset += _HEADER.size + length
        self._read_to = offset
        return key in self._places

    def get(self, key: bytes) -> types.CodeType | None:
        if not self.has(key):
            return None
        offset, length, checksum = self._places[key]
        data = os.pread(self._file.fileno(), length, offset)
        return marshal.loads(data) if zlib.crc32(data) == checksum else None  # It may be half written.


def _files_around(folder: Path) -> Iterator[Path]:
    yield from sorted(folder.glob("*.py"))
    packages = sorted(path.parent for path in folder.glob("*/__init__.py"))
    if len(packages) <= _MOST_SUBFOLDERS:
        for package in packages:
            yield from sorted(package.glob("*.py"))


def _help(records: _Records, requests: int, number: int, helpers: int) -> NoReturn:
    """A helper's process. Each hears of every folder, and takes its own share of the files, the latest folder first."""
    try:
        os.nice(19)
        warnings.simplefilter("ignore")
        waiting: collections.deque[Path] = collections.deque()
        while True:
            os.set_blocking(requests, not waiting)
            with contextlib.suppress(BlockingIOError):
                if not (message := os.read(requests, 1 << 16)):
                    break
                for folder in os.fsdecode(message).split("\0")[:-1]:
                    files = list(_files_around(Path(folder)))
                    waiting.extendleft(reversed([f for f in files if zlib.crc32(bytes(f)) % helpers == number]))
            if waiting:
                _compile_file(records, str(waiting.popleft()))
    finally:
        os._exit(0)


def _compile_file(records: _Records, path: str) -> None:
    with contextlib.suppress(Exception):  # If the file is ever imported, that reports what is wrong with it.
        source = Path(path).read_bytes()
        key = _key(path, source)
        if not records.has(key):
            records.add(key, compile(source, path, "exec", dont_inherit=True))


def _start_helpers(records: _Records, count: int) -> list[int]:
    """Returns the pipes on which they hear of folders."""
    pipes: list[int] = []
    for number in range(count):
        helpers_end, our_end = os.pipe()
        pipes.append(our_end)
        if os.fork() == 0:
            for pipe in pipes:
                os.close(pipe)
            _help(records, helpers_end, number, count)
        os.close(helpers_end)
        os.set_blocking(our_end, False)
    return pipes


def _lacks_bytecode(library: str) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(library)
    return spec is not None and spec.cached is not None and not os.path.exists(spec.cached)


def share(libraries: Sequence[str], spare_cores: int) -> None:
    """Call it before ``libraries`` are imported, and before any thread starts. It does nothing if they have pycs."""
    if not any(map(_lacks_bytecode, libraries)):
        return
    records = _Records()
    pipes = _start_helpers(records, min(spare_cores, _MOST_HELPERS))
    folders_seen: set[str] = set()

    def source_to_code(loader: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
        if type(loader) is not _Loader or not isinstance(data, bytes) or more or options or not is_installed(path):
            return _stock_source_to_code(loader, data, path, *more, **options)
        folder = os.path.dirname(path)
        if folder not in folders_seen:
            folders_seen.add(folder)
            for pipe in pipes:
                with contextlib.suppress(OSError):  # The helper is behind, or has gone.
                    os.write(pipe, os.fsencode(folder) + b"\0")
        key = _key(path, data)
        code = records.get(key)
        if code is None:
            code = _stock_source_to_code(loader, data, path)
            records.add(key, code)
        return code

    _Loader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
